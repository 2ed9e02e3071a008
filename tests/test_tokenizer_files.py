"""Version 2 of tokenizer.json, and the files that lie beside it."""

import json
from pathlib import Path

import pytest

from checkpoints import edited, save_tokenizer
from puppets import asked, encode, puppet
from support import INGLE, attempt, converse, output

RECORDED = json.loads(Path(__file__).with_name("recorded_tokenizers.json").read_text())
CONFIG, MAP, IDS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def ask(*requests):
    return converse("tokenizer_driver", requests)


@pytest.mark.parametrize("case", RECORDED["cases"])
def test_version_2(case):
    saved = case["saved"] | {"model": case["saved"]["model"] | RECORDED["models"][case["model"]]}
    assert saved["version"] == "2.0"
    load = {"parse": json.dumps(saved, sort_keys=True)}
    size, *rows = ask(load, *({"encode": text, "add_special": True} for text in RECORDED["texts"]))
    assert isinstance(size, int), size
    for text, row, ids in zip(RECORDED["texts"], rows, case["ids"], strict=True):
        assert row == ids, text
    _, *pieces = ask(load, *({"decode": ids} for ids in case["ids"][: len(case["decoded"])]))
    assert list(map("".join, pieces)) == case["decoded"]


def token(content, **flags):
    usual = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word", "special"], False)
    return usual | {"content": content} | flags


def write(folder, files):
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))


ADDITIONS = {
    "listed": {
        CONFIG: {"added_tokens_decoder": {1000: token("<a>", special=True), 300: token("<b>")}},
        MAP: {"pad_token": "<c>"},
        IDS: {"<d>": 260},
    },
    "flags": {
        CONFIG: {
            "added_tokens_decoder": {
                256: token("<|im_end|>", special=True, lstrip=True, rstrip=True),
                258: token("<a>", single_word=True),
                259: token("<b>"),
            },
            "eos_token": "<b>",
        }
    },
    "roles": {
        CONFIG: {
            "additional_special_tokens": ["<e>", "<a>"],
            "image_token": "<d>",
            "pad_token": {"__type": "AddedToken"} | token("<c>", lstrip=True, special=True),
            "eos_token": "<b>",
            "bos_token": "<a>",
            "unk_token": None,
            "add_bos_token": True,
            "add_eos_token": True,
        }
    },
    "extras": {
        CONFIG: {"extra_special_tokens": ["<b>", "<a>"], "additional_special_tokens": ["<c>"]}
    },
    "named-extras": {CONFIG: {"extra_special_tokens": {"x_token": "<b>", "y": "<a>"}}},
    "older": {
        CONFIG: {"eos_token": "<e>", "bos_token": "<b>"},
        MAP: {"eos_token": token("<d>", rstrip=True), "additional_special_tokens": ["<c>"]},
        IDS: {"<b>": 259, "<a>": 258, "<|im_end|>": 256},
    },
    "no-config": {IDS: {"<a>": 258, "<b>": 257}},
    "nul": {CONFIG: {"added_tokens_decoder": {258: token("<c>\0d")}}},
}


@pytest.mark.parametrize("files", ADDITIONS.values(), ids=ADDITIONS)
def test_added_tokens_are_those_of_transformers(tmp_path, files):
    from transformers import PreTrainedTokenizerFast

    save_tokenizer(tmp_path)
    (tmp_path / CONFIG).unlink()
    write(tmp_path, files)
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    text = "x<a>y <a> <b> <c> <d> <e> <|im_end|> <|im_start|>."
    ids = oracle.encode(text)
    size, found, pieces = ask(
        {"load": str(tmp_path / "tokenizer.json")},
        {"encode": text, "add_special": True},
        {"decode": ids, "skip_special": True},
    )
    assert size == len(oracle) > 258 and found == ids
    assert "".join(pieces) == oracle.decode(ids, skip_special_tokens=True)


def test_users_cannot_write_an_added_special_token_but_can_write_a_padding_character(tmp_path):
    save_tokenizer(tmp_path)
    load, text = {"load": str(tmp_path / "tokenizer.json")}, "Hi!<a>"
    _, plain = ask(load, {"encode": text})
    write(tmp_path, {CONFIG: {"pad_token": "!", "eos_token": "<a>"}})
    _, trusted, users = ask(load, {"encode": text}, {"encode": text, "origin": 2})
    assert trusted == [*plain[:3], 258] and users == plain


@pytest.mark.parametrize(
    "name",
    ["generation_config.json", "config.json", "modules.json", "chat_template.json", MAP, IDS],
)
def test_tokenize_does_without_a_damaged_file_that_it_does_not_need(tmp_path, name):
    edited(puppet({asked(): "Hello."}), tmp_path)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    write(tmp_path, {CONFIG: {"added_tokens_decoder": {}}})
    (tmp_path / name).write_text('{"temperature": ')
    assert json.loads(output(INGLE, "tokenize", "-m", tmp_path, stdin="Hi")) == encode("Hi")


def test_a_damaged_file_that_is_needed_is_named(tmp_path):
    edited(puppet({asked(): "Hello."}), tmp_path)
    (tmp_path / "generation_config.json").write_text("{")
    assert "generation_config.json" in attempt(INGLE, "run", "Hi", "-m", tmp_path).stderr
    (tmp_path / CONFIG).write_text("{")
    done = attempt(INGLE, "tokenize", "-m", tmp_path, stdin="Hi")
    assert done.returncode == 1 and CONFIG in done.stderr
