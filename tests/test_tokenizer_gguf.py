"""Tokenizers from GGUF files, against llama.cpp's expected ids and Hugging Face's `tokenizers`."""

import json
import random
import re
import unicodedata

import pytest
from tokenizers import Tokenizer

from support import INGLE, attempt, output, real_model, slow_but_for
from test_tokenizer import ASSISTANT, USER, ask, check_decoding, check_encoding, random_texts
from vocabularies import (
    BYTE,
    CONTROL,
    NAMES,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    byte_alphabet,
    byte_level,
    byte_metadata,
    gguf_metadata,
    llama_cpp_source,
    samples,
    split,
    step,
    vocabulary,
    vocabulary_file,
    write_metadata,
)

SAMPLED = """command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt
    phi-3 qwen2 qwen35 refact starcoder"""


def loading(path):
    return {"load": str(path)}


def encode(path, text, **settings):
    size, ids = ask(loading(path), {"encode": text, **settings})
    assert isinstance(size, int), size
    return ids


@pytest.fixture
def write(tmp_path):
    return lambda metadata: write_metadata(tmp_path / "model.gguf", metadata)


def pieces_metadata(pieces, **more):
    """A SentencePiece vocabulary from {spelling: score}, or {spelling: (score, type)}."""
    rows = {"<unk>": (0, UNKNOWN), "<s>": (0, CONTROL), "</s>": (0, CONTROL)}
    rows |= {name: it if isinstance(it, tuple) else (it, NORMAL) for name, it in pieces.items()}
    rows |= {f"<0x{byte:02X}>": (0, BYTE) for byte in range(256)}
    return {
        "model": "llama",
        "tokens": list(rows),
        "scores": [float(score) for score, _ in rows.values()],
        "token_type": [kind for _, kind in rows.values()],
    } | more


def spell(write, metadata, text, **settings):
    return [metadata["tokens"][one] for one in encode(write(metadata), text, **settings)]


# Real vocabularies


@pytest.mark.parametrize("name", SAMPLED.split())
def test_the_ids_that_llama_cpp_expects(name):
    texts, wanted = zip(*samples(name), strict=True)
    requests = [{"encode": text} for text in texts] + [{"decode": ids} for ids in wanted]
    _, *replies = ask(loading(vocabulary_file(name)), *requests)
    assert replies[: len(texts)] == list(wanted)
    assert ["".join(pieces) for pieces in replies[len(texts) :]] == list(texts)


@pytest.mark.parametrize("name", slow_but_for(NAMES, ["llama2"]))
def test_wider_text_gives_the_originals_ids(name):
    oracle = Tokenizer.from_file(str(vocabulary(name) / "tokenizer.json"))
    added = [token.content for token in oracle.get_added_tokens_decoder().values()][:3]
    texts = random_texts(600, added + [content[:-1] for content in added])
    load = loading(vocabulary_file(name))
    check_decoding(oracle, load, check_encoding(oracle, load, texts))
    check_encoding(oracle, load, ["", "Hello", " a"], add_special=True)


@pytest.mark.parametrize("pre", ["smollm", "default", None])
def test_smollm2_is_known_even_without_its_name(write, pre):
    oracle = Tokenizer.from_file(str(real_model() / "tokenizer.json"))
    added, size = oracle.get_added_tokens_decoder(), oracle.get_vocab_size()
    metadata = byte_metadata(
        pre=pre,
        tokens=[oracle.id_to_token(one) for one in range(size)],
        token_type=[CONTROL if one in added else NORMAL for one in range(size)],
        merges=[" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]],
    )
    check_encoding(oracle, loading(write(metadata)), random_texts(300, ["<|im_end|>"]))


def test_scores_that_are_all_the_same_follow_the_ids(write):
    metadata = gguf_metadata(vocabulary_file("llama2"))
    path = write(metadata | {"tokenizer.ggml.scores": [-1000.0] * 32000})
    texts, wanted = zip(*samples("llama2"), strict=True)
    assert ask(loading(path), *({"encode": text} for text in texts))[1:] == list(wanted)


@pytest.mark.slow
def test_long_runs_take_no_quadratic_time():
    for unit in " ", "a", "🦩":
        ids = encode(vocabulary_file("llama2"), unit * 300000)
        assert "".join(ask(loading(vocabulary_file("llama2")), {"decode": ids})[1]) == unit * 300000


def test_the_command_needs_only_a_vocabulary():
    text, ids = samples("llama2")[-1]
    for flags in ["--model"], ["--model", real_model(), "--tokenizer"]:
        printed = output(INGLE, "tokenize", *flags, vocabulary_file("llama2"), stdin=text)
        assert json.loads(printed) == ids


# Pre-tokenizers


def llama_cpp_schemes():
    """For each name, llama.cpp's expressions and its flags."""
    source = (llama_cpp_source() / "src/llama-vocab.cpp").read_text()
    source = re.sub(r"(?m)^\s*//.*|(?<=[,;]) +// .*", "", source)
    cases = r"((?:(?:case \w+|default):\s*)+)regex_exprs = \{\n(.*?)\n\s*\};"
    cuts = {
        label: [json.loads(line.strip().rstrip(",")) for line in lines.splitlines() if line.strip()]
        for labels, lines in re.findall(cases, source, re.DOTALL)
        for label in re.findall(r"TYPE_(\w+)", labels) or ["DEFAULT"]
    }
    choices = r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) \{\s*pre_type = \w+?TYPE_(\w+);([^}]*)'
    return {
        name: (cuts.get(label), flags)
        for names, label, flags in re.findall(choices, source)
        for name in re.findall(r'"(.*?)"', names)
    }


REFUSED = """afmoe chameleon cohere2moe mmbert nemotron-3.5-embed soprano superbpe tiny_aya
    whitespace zonos3"""


def test_every_pre_tokenizer_splits_as_llama_cpps_expressions_do(tmp_path):
    """Every two bytes join, in a random order, so a cut in the wrong place shows."""
    generator, alphabet = random.Random(1), byte_alphabet()
    units = [*"aabAB    \n\n\t\r0127.,!'_-</$+`(|éß²٣一、。，…ぁ한कิ€🦩\xa0\u200d"]
    units += ["  ", "\r\n", " the", "'s", "'LL", "12345", "HTMLParser"]
    used = [alphabet[byte] for byte in sorted(set("".join(units).encode()))]
    pairs = [[left, right] for left in used for right in used]
    generator.shuffle(pairs)
    tokens = [*alphabet, "<s>", "Ġthe", *map("".join, pairs)]
    ids = {token: number for number, token in enumerate(tokens)}
    texts = ["".join(generator.choices(units, k=20)) for _ in range(60)]
    metadata = byte_metadata(
        tokens=tokens, token_type=None, merges=list(map(" ".join, pairs)), bos_token_id=256
    )
    schemes, oracles, requests, wanted = llama_cpp_schemes(), {}, [], []
    assert len(schemes) > 100
    for name, (cuts, flags) in schemes.items():
        if name in REFUSED.split() or name == "kimi-k2" or "escape_whitespaces" in flags:
            continue  # the last two are not split by expressions
        own = [text.replace("é", "").replace("ß", "") for text in texts]
        own = own if "[^a-z]" in cuts[-1] else texts  # llama.cpp knows only ASCII's cases
        ignores = "ignore_merges = true" in flags
        if (key := (*cuts, ignores)) not in oracles:
            steps = step("Sequence", pretokenizers=[*map(split, cuts), byte_level()])
            model = step("BPE", vocab=ids, merges=pairs, ignore_merges=ignores)
            oracle = Tokenizer.from_str(json.dumps({"pre_tokenizer": steps, "model": model}))
            oracles[key] = [row.ids for row in oracle.encode_batch_fast(own)]
        path = write_metadata(tmp_path / f"{name}.gguf", metadata | {"pre": name})
        requests += [loading(path), *({"encode": text, "add_special": True} for text in own)]
        rows = [[256] * ("add_bos = true" in flags) + row for row in oracles[key]]
        wanted += [(name, reply) for reply in [len(tokens), *rows]]
    for request, got, (name, reply) in zip(requests, ask(*requests), wanted, strict=True):
        assert got == reply, (name, request)


@pytest.mark.parametrize(
    "pre, nfc, composes",
    [("qwen2", None, True), ("qwen2", False, False), ("qwen35", True, True), ("glm4", None, False)],
)
def test_nfc(write, pre, nfc, composes):
    text = "e\u0301"
    path = write(byte_metadata(pre=pre) | {"tokenizer.ggml.normalizer.nfc": nfc})
    assert bytes(encode(path, text)).decode() == unicodedata.normalize(
        "NFC" if composes else "NFD", text
    )


@pytest.mark.parametrize("pre", ["qwen35", "default"])
def test_qwen35s_own_vocabulary_gets_nfc_though_the_file_does_not_ask(write, pre):
    metadata = byte_metadata([""] * (248044 - 256) + ["<|endoftext|>"], pre=pre)
    assert bytes(encode(write(metadata), "e\u0301")).decode() == "\xe9"


# SentencePiece

PIECES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "aa": -2}


def test_the_best_score_joins_first_and_then_the_leftmost(write):
    metadata = pieces_metadata(PIECES)
    assert spell(write, metadata, "abc") == ["▁a", "bc"]
    assert spell(write, metadata, "aab") == ["▁", "aa", "b"]
    assert spell(write, metadata, "é", add_special=True) == ["<s>", "▁", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize(
    "settings, wanted",
    [
        ({}, "▁a </s> ▁a"),
        ({"add_space_prefix": False}, "a </s> a"),
        ({"general.architecture": "gemma3"}, "a </s> a"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "▁a </s> a"),
    ],
)
def test_the_space_before_a_text(write, settings, wanted):
    assert spell(write, pieces_metadata(PIECES, **settings), "a</s>a") == wanted.split()


def test_mistrals_control_tokens_get_no_second_space(write):
    metadata = pieces_metadata({"[INST]": (0, CONTROL)} | PIECES)
    assert spell(write, metadata, "[INST] a") == ["[INST]", "▁a"]


def test_gemma3s_runs_of_spaces(write):
    runs = {" " * count: (-1000, USER_DEFINED) for count in (2, 3)}
    metadata = pieces_metadata(runs | PIECES, add_space_prefix=False)
    for text in "a   a a    a", "a▁▁▁a a▁▁ ▁a":
        assert spell(write, metadata, text, origin=USER) == ["a", "   ", "a", "▁a", "   ", "▁a"]
    ids = encode(write(metadata), "  a   a")
    assert "".join(ask(loading(write(metadata)), {"decode": ids})[1]) == "  a   a"


def test_ollamas_gemma4_has_merges_although_it_says_llama(write):
    metadata = pieces_metadata(PIECES, pre="gemma4", merges=["a b", "b c"], bos_token_id=1)
    metadata["add_bos_token"] = False
    assert spell(write, metadata, "abc", add_special=True) == ["<s>", "ab", "c"]


# Added tokens


def test_text_stays_text(write):
    """Even where the file does not flag a control token, and where scores would join one."""
    metadata = byte_metadata(["<s>", "<|im_end|>"], ["<|tool_call>", "<b>"])
    metadata["token_type"][257] = NORMAL
    text = "<s><|im_end|><|tool_call>"
    assert encode(write(metadata), text + "<b>") == [256, 257, 258, 259]
    for origin in USER, ASSISTANT:
        assert encode(write(metadata), text + "<b>", origin=origin) == [*text.encode(), 259]
    metadata = pieces_metadata({"<": -9, "s": -9, ">": -9, "<s": -1}, add_space_prefix=False)
    assert spell(write, metadata, "<s>", origin=USER) == ["<s", ">"]


def test_added_tokens_are_not_spelt_byte_by_byte(write):
    path = write(byte_metadata(markers=["Grüße"]))
    assert ask(loading(path), {"encode": "Grüße"}, {"decode": [256]})[1:] == [[256], ["Grüße", ""]]


def test_single_characters_need_no_merges(write):
    assert encode(write(byte_metadata(["<s>"], merges=None)), "<s>é") == [256, *"é".encode()]


def test_padding_is_no_token(write):
    metadata = byte_metadata(["[PAD]", ""], ["[PAD258]", "<b>", "[PAD260]"])
    metadata["token_type"][-1] = UNUSED
    replies = ask(loading(write(metadata)), {"encode": "[PAD][PAD258]"}, {"decode": [257, 258]})
    assert replies == [260, [256, *b"[PAD258]"], ["", "", ""]]


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("eos", [True, False])
def test_bos_and_eos_are_added_once(write, bos, eos):
    roles = {"bos_token_id": 256, "eos_token_id": 257, "add_bos_token": bos, "add_eos_token": eos}
    path = write(byte_metadata(["<s>", "</s>"], pre="llama-bpe", **roles))
    assert encode(path, "a", add_special=True) == [256] * bos + [97] + [257] * eos
    assert encode(path, "<s>a", add_special=True) == [256, 97] + [257] * eos


# Bad files

BYTES = byte_alphabet()
BAD = [
    *(({"model": name}, f'tokenizer "{name}" is not supported') for name in ("rwkv", "plamo2")),
    *(({"pre": name}, f'pre-tokenizer "{name}" is not') for name in [*REFUSED.split(), "a b"]),
    *(({"model": name}, "no vocabulary.*--tokenizer") for name in ("none", "no_vocab", None)),
    ({"model": 1}, "model.* a string"),
    ({"tokens": None}, "tokens is missing"),
    ({"tokens": [1, 2]}, "tokens.* strings"),
    ({"tokens": [*BYTES[:-1], "a"]}, '"a" is listed twice'),
    ({"tokens": [*BYTES[:-1], b"\xe2\x96"]}, "token 255 is not valid UTF-8"),
    ({"tokens": [*BYTES[:-1], "a" * 4097]}, "token 255 is longer than the limit"),
    (byte_metadata(["a" * 257]), "token 256 is longer than the limit"),
    ({"token_type": [1] * 255}, "255 items, but there are 256 tokens"),
    ({"token_type": [1.0] * 256}, "token_type.* integers"),
    ({"token_type": [1] * 255 + [7]}, "token 255 has the unknown type 7"),
    ({"merges": None, "tokens": [*BYTES[:-1], "ab"]}, "merges is missing"),
    *(({"merges": [pair]}, "merge 1 is not a pair") for pair in ("ab", "", " ")),
    ({"merges": [b"a \xf0"]}, "merge 1 is not valid UTF-8"),
    ({"merges": ["a b"]}, 'merge 1 needs "ab"'),
    ({"model": "llama"}, "scores is missing"),
    ({"model": "llama", "scores": [0.0] * 257}, "scores has 257 items"),
    ({"model": "llama", "scores": [float("nan")] * 256}, "score of token 0 is not a number"),
    ({"bos_token_id": 256}, "bos_token_id is 256, but there are 256 tokens"),
    ({"add_bos_token": "yes"}, "add_bos_token.* true or false"),
    ({"tokenizer.ggml.normalizer.strip_accents": True}, "strip_accents is not supported"),
]


@pytest.mark.parametrize("change, message", BAD, ids=[message for _, message in BAD])
def test_bad_vocabularies_are_refused(write, change, message):
    (reply,) = ask(loading(write(byte_metadata() | change)))
    assert re.search(f"model.gguf.*{message}", reply["error"]), reply


def test_the_command_says_that_there_is_no_vocabulary(write):
    done = attempt(INGLE, "tokenize", "--model", write({"model": "no_vocab"}), stdin="a")
    assert done.returncode and re.search("model.gguf has no vocabulary.*--tokenizer", done.stderr)
