"""Puppets that follow a script in the ways of Qwen3.8 and of Gemma 4.

INGLE_QWEN_TEMPLATE and INGLE_GEMMA_TEMPLATE may name the published templates.
"""

import os
from pathlib import Path

import pytest

from puppets import puppet

HERE = Path(__file__).parent


class Qwen:
    template = os.environ.get("INGLE_QWEN_TEMPLATE", HERE / "templates/like_qwen38.jinja")
    markers = ["<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
    markers += ["<function=", "</function>", "<parameter=", "</parameter>", "</tool_response>"]

    def turns(self, tail, thought, text):
        cue = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
        reply = f"{thought}\n</think>\n\n{text}"
        return {f"{tail}{end}{cue}": reply for end in ("", "\n</tool_response>")}

    def call(self, name, **arguments):
        tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"

    def broken_call(self, name):
        return f"<tool_call>\n<function={name}>\n<parameter=command>\necho cut >>note"


class Gemma:
    template = os.environ.get("INGLE_GEMMA_TEMPLATE", HERE / "templates/like_gemma4.jinja")
    markers = ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
    markers += ["<|tool_response>", "<tool_response|>", '<|"|>', "<|think|>", "<|tool>", "<tool|>"]
    markers += ["call:", "thought"]

    def turns(self, tail, thought, text):
        text += "<|tool_response>" if text.endswith("<tool_call|>") else ""
        reply = f"<|channel>thought\n{thought}\n<channel|>{text}"
        return {
            f"{tail}<turn|>\n<|turn>model\n": reply,
            f"{tail}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>": text,
            f'{tail}<|"|>}}<tool_response|>': reply,
            f'{tail}\n<|"|>}}<tool_response|>': reply,
        }

    def call(self, name, **arguments):
        pairs = ",".join(f'{key}:<|"|>{value}<|"|>' for key, value in arguments.items())
        return f"<|tool_call>call:{name}{{{pairs}}}<tool_call|>"

    def broken_call(self, name):
        return f'<|tool_call>call:{name}{{command:<|"|>echo cut >>note'


every_family = pytest.mark.parametrize("family", [Qwen(), Gemma()], ids=["qwen", "gemma"])


def following(family, steps):
    """A model that thinks, and then replies, at each step: (the end of a message, the reply)."""
    replies = {}
    for number, (tail, text) in enumerate(steps):
        replies |= family.turns(tail, f"Step {number}.", text)
    template = Path(family.template).read_text()
    return puppet(replies, template, 131072, family.markers, sliding=True)
