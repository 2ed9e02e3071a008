"""A stand-in for a model, which writes whatever its masks allow, or tries to write a
given text."""

import json
from types import SimpleNamespace

import pytest
from jsonschema.validators import validator_for
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from call_formats import WRITERS, dumps
from conversations import OWN
from library import KINDS
from schemas import random_schema
from support import converse

SPECIAL = """
    </s> [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] <|python_tag|> <|channel|> <|message|>
    <|start|> <|end|> <|constrain|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>
    <|tool_call|> <|tool_call_begin|> <|tool_call_end|> <|tool_call_argument_begin|> <|call|>
""".split()  # noqa: SIM905
SKY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": ["string", "null"], "maxLength": 9},
        "tags": {"type": "array", "items": {"enum": ["a", True, {"k": 1}]}},
    },
    "required": ["city"],
    "additionalProperties": False,
}
GOOD = {"city": 'Zü"rich 🦩\n', "days": 3, "note": None, "tags": ["a", True, {"k": 1}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A vocabulary whose tokens reach across the edges of markers, strings and characters."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, max_token_length=9)
    texts = [write([("sky", GOOD), ("now", {})]) for _, write in WRITERS.values()]
    made.train_from_iterator([*texts, json.dumps(random_schema(0), indent=2)], trainer)
    made.add_special_tokens(SPECIAL)
    made.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<｜tool▁sep｜>"])
    made.add_tokens(['a","a"', '"a":1,"a"', "[1,1", "true,", ',"', '",'])
    path = tmp_path_factory.mktemp("grammar")
    made.save(str(path / "tokenizer.json"))
    (path / "config.json").write_text(json.dumps({"eos_token_id": made.token_to_id("</s>")}))
    return path


def loads(text):
    """Fails if an object has a key twice."""

    def once_each(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    return json.loads(text, object_pairs_hook=once_each)


def read(answer):
    def joined(kind):
        return "".join(text for one, text, _ in answer.get("parts", []) if KINDS[one] == kind)

    calls = []
    for kind, text, is_whole in answer.get("parts", []):
        if KINDS[kind] == "call":
            calls.append([text, ""])
        elif KINDS[kind] == "arguments":
            calls[-1][1] += text
        elif KINDS[kind] == "call_end":
            calls[-1] = (calls[-1][0], loads(calls[-1][1]) if is_whole else None)
    error = answer.get("error") and f"{answer['status']}: {answer['error']}"
    made = {"text": joined("text"), "reasoning": joined("reasoning"), "calls": calls}
    return SimpleNamespace(**made, ended=answer.get("ended"), error=error)


@pytest.fixture
def play(folder):
    def run(requests, parser="hermes", reasoning=None, may_fail=False, template=OWN["markers"]):
        load = {"load": str(folder), "template": str(template), "tool_parser": parser}
        load["reasoning_parser"] = reasoning or ("harmony" if parser == "harmony" else "none")
        as_text = ["json_schema", "tools"]
        lines = [{k: dumps(v) if k in as_text else v for k, v in r.items()} for r in requests]
        loaded, *answers = converse("grammar_driver", [load, *lines])
        assert loaded == {}
        answers = [read(answer) for answer in answers]
        errors = [answer.error for answer in answers if answer.error]
        assert may_fail or not errors, errors[0]
        return answers

    return run


@pytest.fixture
def accepted(play):
    def run(schema, texts, **more):
        answers = play([{"json_schema": schema, "reply": text} | more for text in texts])
        return [text for text, answer in zip(texts, answers, strict=True) if answer.ended]

    return run


def validator(schema):
    draft = validator_for(schema)
    return draft(schema, format_checker=draft.FORMAT_CHECKER)


def function(name, parameters=None, **more):
    described = {"name": name, "description": "A tool."} | more
    return {"type": "function", "function": described | {"parameters": parameters or {}}}
