"""Rendering conversations through the template driver."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from conversations import MORE, OWN
from support import converse

SPECIAL = ["<s>", "<|im_end|>", "<|im_start|>", "[INST]", "[/INST]"]
MARKERS = ["</s>", "<think>", "</think>", "<tool_call>", "<|user|>", "<|assistant|>", "<|tool|>"]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FIRST_ADDED = 256

every_template = pytest.mark.parametrize("path", [*OWN.values(), *MORE], ids=lambda path: path.stem)


def make_vocabulary():
    """A token for each byte, and added tokens of which only some are flagged as special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    made.add_tokens(MARKERS)
    made.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", FIRST_ADDED)]
    )
    return made


def make_folder(folder, vocabulary=None):
    (vocabulary or make_vocabulary()).save(str(folder / "tokenizer.json"))
    write(folder, {"config.json": {}, "tokenizer_config.json": TOKENS})
    return folder


def loading(folder, template, **parsers):
    """The template is a path, a source, or None for the folder's own."""
    if isinstance(template, str):
        write(folder, {"chosen.jinja": template})
        template = folder / "chosen.jinja"
    return {"load": str(folder), "template": template and str(template)} | parsers


def render(folder, template, *cases, **parsers):
    """Each case is a list of messages or the arguments of `request`."""
    requests = [request(**case) if isinstance(case, dict) else request(case) for case in cases]
    load = loading(folder, template, **parsers)
    loaded, *replies = converse("template_driver", [load, *requests])
    assert "error" not in loaded, loaded
    return replies


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())


def request(
    conversation,
    tools=None,
    add_generation_prompt=True,
    continue_final_message=False,
    think=None,
    effort=None,
    **variables,
):
    return {
        "messages": json.dumps(conversation),
        "tools": tools and json.dumps(tools),
        "variables": json.dumps(variables),
        "no_generation_prompt": not add_generation_prompt,
        "continue_final_message": continue_final_message,
        "thinking": think,
        "effort": effort,
    }


def in_order(text, *words):
    return re.search(".*".join(map(re.escape, words)), text, re.DOTALL) is not None
