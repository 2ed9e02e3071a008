"""Reads scripted replies through reply_driver: whole, cut at every byte, and a byte at a time."""

# ruff: noqa: SIM905

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from call_formats import WRITERS
from conversations import OWN, field, tool, turn
from support import converse

PROPERTIES = {
    "text": field("string", "A"),
    "count": field("integer", "B"),
    "ratio": field("number", "C"),
    "flag": field("boolean", "D"),
    "list": field("array", "E", items={"type": "string"}),
    "map": field("object", "F", properties={"deep": field("string", "G")}),
    "maybe": field("string", "H", nullable=True),
}
TOOLS = [tool("sky", "Looks up.", **PROPERTIES), tool("now", "Tells the time.")]
QUESTION = turn("user", "Well?")
CALLS = [
    (
        "sky",
        {
            "text": " Zü\"rich 🦩\n\t\\n 'a' <b>{[,]}</b> </parameter>x</tool_call>y\n",
            "count": -3,
            "ratio": 1e-7,
            "flag": False,
            "list": ["a", [1, None], {}],
            "map": {"deep": "é", "on": True},
            "maybe": None,
        },
    ),
    ("sky", {"text": "12", "maybe": "None of the short ones"}),
    ("now", {}),
]
SPECIAL = """
    <s> </s> [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] <|python_tag|> <|python_start|>
    <|python_end|> <|channel|> <|message|> <|start|> <|end|> <|call|> <|constrain|> <|channel>
    <channel|> <|tool_call> <tool_call|> <|"|> <|tool_call|> <|tool_call_begin|> <|tool_call_end|>
    <|tool_call_argument_begin|> <|tool_calls_section_begin|> <|tool_calls_section_end|>
""".split()
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<｜tool▁sep｜>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A vocabulary whose tokens reach across the edges of markers, strings and numbers."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, max_token_length=9)
    made.train_from_iterator([write(CALLS) for _, write in WRITERS.values()], trainer)
    made.add_special_tokens(SPECIAL)
    made.add_tokens(MARKERS)
    path = tmp_path_factory.mktemp("calls")
    made.save(str(path / "tokenizer.json"))
    (path / "config.json").write_text("{}")
    return path


@pytest.fixture
def read(folder):
    """The driver's answer for each reply. No cut may change it."""

    def parse(parser, *replies, template=OWN["markers"], reasoning=None, tools=TOOLS, **settings):
        load = {"load": str(folder), "template": str(template)}
        load |= {"tool_parser": parser, "reasoning_parser": reasoning}
        request = {"messages": json.dumps([QUESTION]), "tools": json.dumps(tools), "max_calls": -1}
        requests = [request | settings | {"reply": reply} for reply in replies]
        _, *answers = converse("reply_driver", [load, *requests])
        for reply, answer in zip(replies, answers, strict=True):
            assert answer.get("differ") == [], (reply, answer)
        return answers

    return parse


def joined(answer, kind):
    return "".join(text for one, text in answer["parts"] if one == kind)


def calls_in(answer):
    """The whole calls. The arguments of any other must not pass for JSON."""
    parts, calls = answer["parts"], []
    for at, (kind, name) in enumerate(parts):
        if kind != "call":
            continue
        (_, arguments), (end, _) = parts[at + 1 : at + 3]
        if end == "whole":
            calls.append((name, json.loads(arguments)))
        else:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
    return calls


def same(left, right):
    """Unlike ==, this tells 0 from False."""
    return json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)


def read_format(read, name, *replies, **settings):
    parser = WRITERS[name][0]
    return read(parser, *replies, reasoning="harmony" if parser == "harmony" else None, **settings)
