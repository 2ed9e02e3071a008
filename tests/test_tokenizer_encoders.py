"""WordPiece and Unigram, from tokenizer.json and from GGUF, against Hugging Face's `tokenizers`."""

import json
import random

import pytest
from tokenizers import Tokenizer

from test_tokenizer import USER, ask, check_decoding, check_encoding, random_texts
from text_models import text_model, xlm_metadata, xlm_parts
from vocabularies import added_token, llama_cpp_source, step

LANGUAGES = [
    "Der schnelle Fuchs springt über den Zaun.", "¿Dónde está? Ça va très bien.", "Tiếng Việt",
    "東京は日本の首都です。 한국어 문장", "Привет, мир! مرحبا नमस्ते สวัสดี", "don't ＡＢＣ ①ﬁ 👨‍👩‍👧",
]  # fmt: skip
RUNS = [random.Random(size).choice("a.-0あ") * size for size in range(1, 130, 3)]


def document(name):
    settings = json.loads((text_model(name) / "tokenizer.json").read_text())
    return settings | {"truncation": None, "padding": None}


def check(settings, *other_files, extras=()):
    oracle = Tokenizer.from_str(json.dumps(settings))
    load, texts = {"parse": json.dumps(settings)}, LANGUAGES + RUNS + random_texts(300, extras)
    rows = check_encoding(oracle, load, texts, add_special=True)
    for path in other_files:
        check_encoding(oracle, {"load": str(path)}, texts, add_special=True)
    if not other_files:
        check_decoding(oracle, load, rows[:100])


@pytest.mark.parametrize(
    "flags",
    [{}, {"lowercase": False}, {"strip_accents": False}, {"clean_text": False}]
    + [{"lowercase": False, "strip_accents": True, "handle_chinese_chars": False}],
)
def test_bert_s_normalizer(flags):
    settings = document("bert")
    settings["normalizer"] |= flags
    words = settings["model"]["vocab"]
    for letter in "ABCéß一\u0301\u200b\0":
        words |= {letter: len(words), "##" + letter: len(words) + 1}
    check(settings, extras=["[SEP]", "[CLS]", "##"])


def test_unigram_with_bytes_to_fall_back_on():
    settings = document("xlm-roberta")
    check(settings, extras=["<unk>", "<mask>", "the", "ck"])
    settings["model"]["vocab"] += [[f"<0x{byte:02X}>", -2.5e1] for byte in range(0xF0)]
    settings["model"]["byte_fallback"] = True
    check(
        settings
        | {"normalizer": step("Sequence", normalizers=[step("NFKD"), step("StripAccents")])}
    )


@pytest.mark.parametrize("name, marker", [("bert", "[SEP]"), ("xlm-roberta", "</s>")])
def test_a_user_s_text_never_becomes_a_special_token(name, marker):
    load = {"parse": json.dumps(document(name))}
    _, trusted, typed = ask(load, {"encode": marker}, {"encode": marker, "origin": USER})
    assert len(trusted) == 1 and trusted[0] not in typed


@pytest.mark.parametrize(
    "name, part, changes, cause",
    [
        ("bert", "model", {"unk_token": "?!"}, "lacks its unknown token"),
        ("bert", "model", {"type": "Unigram"}, "not what the type Unigram needs"),
        ("xlm-roberta", "model", {"unk_id": 9999}, "not in the vocabulary"),
        ("xlm-roberta", "model", {"vocab": [["a"]]}, "not a spelling and a score"),
        (
            "xlm-roberta",
            "normalizer",
            step("Precompiled", precompiled_charsmap="/////w=="),
            "damaged",
        ),
    ],
)
def test_damaged_files(name, part, changes, cause):
    settings = document(name)
    settings[part] |= changes
    assert cause in ask({"parse": json.dumps(settings)})[0]["error"]


def test_bert_s_vocabulary_in_a_gguf_file():
    path = llama_cpp_source() / "models/ggml-vocab-bert-bge.gguf"
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[: len(texts)]
    _, *rows = ask({"load": str(path)}, *({"encode": text, "add_special": True} for text in texts))
    assert len(rows) > 40 and rows == [[101, *map(int, line.split()), 102] for line in lines]


@pytest.mark.slow
def test_xlm_roberta_s_vocabulary_from_either_file():
    metadata = {key.removeprefix("tokenizer.ggml."): it for key, it in xlm_metadata().items()}
    words = metadata["tokens"]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    settings = xlm_parts(metadata["precompiled_charsmap"]) | {
        "model": {"unk_id": 3, "vocab": list(zip(words, metadata["scores"], strict=True))[:250002]},
        "added_tokens": [added_token(it, words.index(it), special=True) for it in specials],
        "post_processor": step("BertProcessing", cls=["<s>", 0], sep=["</s>", 2]),
    }
    check(settings, llama_cpp_source() / "models/ggml-vocab-nomic-bert-moe.gguf")
