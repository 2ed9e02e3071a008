"""The token with which a template ends the assistant's turn ends an answer, listed or not."""

import pytest

from conversations import MORE, OWN
from rendering import loading, make_folder, make_vocabulary, write
from support import converse

CONTROLS = """<turn|> <|turn> <|tool_response> <tool_call|> <|end|> <|return|> <|call|> <|start|>
    <|eot_id|> <|start_header_id|> <|end_of_text|> <|endoftext|> <|observation|> </tool_call>
    <｜end▁of▁sentence｜> <｜tool▁call▁end｜> <|tool_calls_section_end|> <|message|>"""


def turns(closer, opener="<|im_start|>", last=None):
    closer = f"{{{{ '{last or closer}' if loop.last else '{closer}' }}}}"
    thought = "{{ m.thinking ~ '<|end|><|start|>' if m.thinking }}"
    return f"{{% for m in messages %}}{opener}{thought}{{{{ m.content }}}}{closer}{{% endfor %}}"


@pytest.fixture
def ends(tmp_path):
    vocabulary = make_vocabulary()
    vocabulary.add_special_tokens(CONTROLS.split())
    vocabulary.add_tokens(["<end_of_turn>", "</answer>", "\n\n", "Human"])
    make_folder(tmp_path, vocabulary)

    def find(template):
        write(tmp_path, {"tokenizer_config.json": {}})
        if not isinstance(template, str):  # so that the file lists no end token
            template = template.read_text().replace("eos_token", "'</s>'")
        load = loading(tmp_path, template, tool_parser="none", reasoning_parser="none")
        return set(converse("template_driver", [load])[0]["ends"])

    return find


@pytest.mark.parametrize(
    "template, wanted",
    [
        (OWN["markers"], "<|im_end|>"),
        (OWN["plain"], "</s>"),
        (OWN["reasoner"], "</s>"),
        (OWN["like_gemma4"], "<turn|> <|tool_response>"),
        (OWN["like_qwen38"], "<|im_end|>"),
        (turns("<end_of_turn>\n"), "<end_of_turn>"),
        (turns("' ~ '</answer>' * (m.role != 'user') ~ '<|im_end|>"), "<|im_end|>"),
        (turns("<|im_end|>\n", last="<|im_end|>\n<|endoftext|>"), "<|im_end|>"),
        (turns("<|im_end|>") + "<|im_start|>", "<|im_end|>"),
        (turns("<|end|>", "<|start|>", last="<|return|>"), "<|return|>"),
        (turns("<|end|>", "<|start|>"), ""),
        (turns("", "<|{{ m.role }}|>"), "<|user|>"),
        (turns("\n\n", "Human: "), ""),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_the_end_of_a_turn_is_found(ends, template, wanted):
    assert ends(template) == set(wanted.split())


PUBLISHED = {
    "GLM-4": "<|user|>",
    "gemma-2": "<end_of_turn>",
    "gemma-4": "<turn|> <|tool_response>",
    "gpt-oss": "<|return|> <|call|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "meta-llama": "<|eot_id|>",
    "Phi-3": "<|end|>",
    "granite": "<|end_of_text|>",
    "istral": "</s>",
    "Qwen": "<|im_end|>",
    "Kimi": "<|im_end|>",
    "Hermes": "<|im_end|>",
    "SmolLM": "<|im_end|>",
}


@pytest.mark.parametrize(
    "path, wanted",
    [(path, end) for path in MORE for name, end in PUBLISHED.items() if name in path.stem],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_published_templates(ends, path, wanted):
    assert ends(path) == set(wanted.split())
