"""The tokenizer against Hugging Face's `tokenizers`."""

import collections
import functools
import itertools
import json
import random
import re

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers

from support import ROOT, converse, real_model
from vocabularies import (
    NAMES,
    added_token,
    byte_level,
    byte_level_parts,
    replace,
    samples,
    split,
    step,
    template,
    vocabulary,
)

ASSISTANT, USER = 1, 2
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
FRAGMENTS = [
    *"aabbcABC    \n\n\t\r0123456789.,!?'_-▁<>/",
    *["  ", "\r\n", " the", "The", "ing", "'s", "'LL", "'\u017f", "12345", "ab", "abc", "ba"],
    *"é\u0301\u0323\u0308\u0345İßΣ\u212a\ufb01²½Ⅷⓐ٣一、ぁカー한\u1100\u1161\u11a7\u11a8",
    *"\0\x1c\x7f\x85\xa0\xad\u180e\u200b\u200d\u2028\u3000\ufeff\ufffd\ufe0f",
    *"🦩👍🏽\U00011f04\U0002ebf0\U00010d50\U00010d40\U0001e4ec\U00010940\U0010ffff",
]
EVERY_CHARACTER = [
    chr(code)
    for code in itertools.chain(range(0xD800), range(0xF800, 0x34000), range(0xE0000, 0xE0200))
]


def ask(*requests):
    return converse("tokenizer_driver", requests)


def random_texts(count, extras=()):
    generator = random.Random(count)

    def fragment():
        kind = generator.random()
        if kind < 0.15 and extras:
            return generator.choice(extras)
        return generator.choice(EVERY_CHARACTER if kind > 0.9 else FRAGMENTS)

    sizes = [generator.choice([1, 2, 4, 8, 40]) for _ in range(count)]
    return ["", *("".join(fragment() for _ in range(size)) for size in sizes)]


def check_encoding(oracle, load, texts, add_special=False):
    size, *rows = ask(load, *({"encode": text, "add_special": add_special} for text in texts))
    assert isinstance(size, int), size
    wanted = [row.ids for row in oracle.encode_batch_fast(texts, add_special_tokens=add_special)]
    for text, got, ids in zip(texts, rows, wanted, strict=True):
        if got != ids:
            pytest.fail(f"{text[:200]!a} gave {str(got)[:400]}, not {ids[:80]}")
    return wanted


def check_decoding(oracle, load, rows):
    cases = list(itertools.product(rows, [False, True]))
    _, *replies = ask(load, *({"decode": ids, "skip_special": skip} for ids, skip in cases))
    # `tokenizers` goes by spelling, and so fails to skip a special token that is normalized.
    special = {one for one, token in oracle.get_added_tokens_decoder().items() if token.special}
    for (ids, skip), pieces in zip(cases, replies, strict=True):
        kept = [one for one in ids if not (skip and one in special)]
        assert "".join(pieces) == oracle.decode(kept, skip_special_tokens=False), ids


# Real vocabularies


Real = collections.namedtuple("Real", "name oracle load added")


@pytest.fixture(scope="module", params=[*NAMES, "smollm2"])
def real(request):
    folder = real_model() if request.param == "smollm2" else vocabulary(request.param)
    path = str(folder / "tokenizer.json")
    oracle = Tokenizer.from_file(path)
    return Real(request.param, oracle, {"load": path}, oracle.get_added_tokens_decoder())


def test_real_and_random_text(real):
    files = [ROOT / "LICENSE", ROOT / "include/ingle.h", ROOT / "tests/test_tokenizer.py"]
    added = [token.content for token in real.added.values()][:40]
    texts = [file.read_text() for file in files] + [text for text, _ in samples("qwen3")]
    texts += random_texts(1500, added + [content[:-1] for content in added])
    check_decoding(real.oracle, real.load, check_encoding(real.oracle, real.load, texts))
    check_encoding(real.oracle, real.load, random_texts(50), add_special=True)


@pytest.mark.slow
def test_long_runs(real):
    """Too long for PCRE2's usual stack, and for anything that takes quadratic time."""
    units = ["a", " ", "7", "\n ", "\u0301\u0323", "<", "一"]
    check_encoding(real.oracle, real.load, [unit * (30000 // len(unit)) + "x" for unit in units])
    texts = [unit * (1000000 // len(unit.encode())) for unit in units[:5]]
    _, *rows = ask(real.load, *({"encode": text} for text in texts))
    for text, ids in zip(texts, rows, strict=True):
        assert sorted(real.oracle.decode(ids)) == sorted(text)  # NFC reorders the marks


def test_every_token_decodes(real):
    size = real.oracle.get_vocab_size()
    assert ask(real.load) == [size]
    ids = list(range(size + 2))
    random.Random(1).shuffle(ids)
    space = real.oracle.encode("a b", add_special_tokens=False).ids[-1]  # parts stray bytes
    check_decoding(real.oracle, real.load, [[each for one in ids for each in (one, space)]])


def test_characters_stream_as_soon_as_they_are_whole(real):
    ids = real.oracle.encode("A 🦩ř鱻 and 𒀱\U0010fffe.", add_special_tokens=False).ids
    _, pieces = ask(real.load, {"decode": ids})
    stream = decoders.DecodeStream(skip_special_tokens=False)
    ours, theirs = "", ""
    for one, piece in zip(ids, pieces[:-1], strict=True):
        ours += piece
        if whole := stream.step(real.oracle, one):
            theirs += whole
            assert ours == theirs
    assert "" in pieces[:-1] and "\ufffd" not in ours and pieces[-1] == ""


def test_messages_cannot_hold_special_tokens(real):
    special = {number: token.content for number, token in real.added.items() if token.special}
    texts = random_texts(300, list(special.values())[:40])
    real.oracle.encode_special_tokens = True
    wanted = [row.ids for row in real.oracle.encode_batch_fast(texts, add_special_tokens=False)]
    real.oracle.encode_special_tokens = False
    for origin in ASSISTANT, USER:
        _, *rows = ask(real.load, *({"encode": text, "origin": origin} for text in texts))
        for got, ids in zip(rows, wanted, strict=True):
            assert not special.keys() & got
            assert got == ids or special.keys() & ids


# Each option, on small vocabularies


def small_model(tokens, words=(), **settings):
    """Merges every neighbouring pair in `words`, and then pairs of those, in a seeded order."""
    generator = random.Random(0)
    prefix, suffix = settings.get("continuing_subword_prefix"), settings.get("end_of_word_suffix")
    tokens = [*tokens, *(prefix + token for token in tokens if prefix)]
    tokens += [token + suffix for token in tokens if suffix]
    merges = []
    for word in words:
        parts = [word[0], *((prefix or "") + char for char in word[1:])]
        parts[-1] += (suffix or "") * generator.randrange(2)
        tokens += parts
        while len(parts) > 1:
            at = generator.randrange(len(parts) - 1)
            merges.append(parts[at : at + 2])
            parts[at : at + 2] = [parts[at] + parts[at + 1].removeprefix(prefix or "")]
            tokens.append(parts[at])
    generator.shuffle(merges)
    ids = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    return step("BPE", vocab=ids, merges=merges, **settings)


BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = [text for text in random_texts(300) if 1 < len(text) < 9] + ["aaaa", "abab", "▁▁", "▁a"]


@functools.cache
def revealing_model():
    """Its ids show every byte of the text, and, by a suffix, where each word ends."""
    suffix = "\1"
    return small_model([*BYTE_TOKENS, *"ab▁"], end_of_word_suffix=suffix, byte_fallback=True)


def check_parts(texts=None, add_special=False, decode=False, **parts):
    text = json.dumps({"model": revealing_model()} | parts)
    oracle, load = Tokenizer.from_str(text), {"parse": text}
    rows = check_encoding(oracle, load, texts or random_texts(300), add_special)
    if decode:
        check_decoding(oracle, load, rows)


def metaspace(scheme="always", split=True):
    return step("Metaspace", replacement="▁", prepend_scheme=scheme, split=split)


def name_of(value):
    return re.sub(r"\W+", "-", json.dumps(value).replace('"type"', ""))[:70].strip("-")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ignore_merges": True},
        {"unk_token": "<unk>"},
        {"unk_token": "<unk>", "fuse_unk": True},
        {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        {"unk_token": "<unk>", "byte_fallback": True, "dropout": 0.0},
        {"continuing_subword_prefix": "##", "unk_token": "<unk>"},
        {"end_of_word_suffix": "</w>"},
        {"continuing_subword_prefix": "@", "end_of_word_suffix": "$", "byte_fallback": True},
        {"continuing_subword_prefix": "", "end_of_word_suffix": "", "unk_token": None},
    ],
    ids=name_of,
)
def test_model(settings):
    model = small_model(["<unk>", "ba", *BYTE_TOKENS[:0xE0]], WORDS, **settings)
    texts = random_texts(500, WORDS) + WORDS + ["a" * size for size in range(12)]
    check_parts(texts, model=model, pre_tokenizer=split(r"\n"))


def test_any_layout_of_the_file():
    model = small_model(["\0", "🦩"], [word for word in WORDS if " " not in word])
    whole = {"added_tokens": [added_token("<s>")], "normalizer": step("NFD"), "model": model}
    oracle = Tokenizer.from_str(json.dumps(whole))
    joined = ["#version: 0.2", *(" ".join(pair) for pair in model["merges"])]
    untyped = {key: value for key, value in model.items() if key != "type"}
    for text in [
        json.dumps(whole | {"model": untyped | {"merges": joined}}, separators=(",", ":")),
        json.dumps(whole | {"extra": [{"model": "]}\\"}]}, sort_keys=True, ensure_ascii=False),
        "\ufeff" + json.dumps(whole, indent="\t").replace("\n", "\r\n").replace("/", "\\/") + "\n",
    ]:
        check_encoding(oracle, {"parse": text}, random_texts(200, [*WORDS, "<s>"]))


NORMALIZERS = [
    *(step(kind) for kind in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"]),
    step("Strip", strip_left=True, strip_right=False),
    step("Strip", strip_left=False, strip_right=True),
    step("Prepend", prepend="▁"),
    replace("a", ""),
    replace("  ", "▁"),
    step("Replace", pattern={"Regex": r" {2,}|\p{Mn}"}, content="b"),
    step("Sequence", normalizers=[]),
    step("Sequence", normalizers=[step("NFKD"), step("Lowercase"), step("NFC")]),
]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=name_of)
def test_normalizer(normalizer):
    check_parts(normalizer=normalizer)
    check_parts(normalizer=normalizer, pre_tokenizer=metaspace("first"))


def test_normal_forms_of_combining_sequences():
    generator = random.Random(2)
    letters = "aeoAωαιかカᄀ하ᅡᆧᆨোୋୌෝཱིྀུ̈́\u0300\u0301\u0308\u0313\u0323\u0327\u0338\u0345\u3099<ǖ\u1df6"
    letters += "\U00011935\U00011930\U000105d2\u0307\U00011131\U00011127"
    texts = ["".join(generator.choices(letters, k=6)) for _ in range(5000)]
    for form in "NFC", "NFKD":
        check_parts(texts, normalizer=step(form))


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(byte_level(*flags) for flags in itertools.product([False, True], repeat=2)),
        *(
            metaspace(*pair)
            for pair in itertools.product(["always", "first", "never"], [False, True])
        ),
        step("Metaspace", replacement="_", add_prefix_space=True),
        *(step("Digits", individual_digits=flag) for flag in [False, True]),
        *(step("Punctuation", behavior=behavior) for behavior in BEHAVIORS),
        *(step(kind) for kind in ["Punctuation", "Whitespace", "WhitespaceSplit"]),
        step("CharDelimiterSplit", delimiter="▁"),
        step("Sequence", pretokenizers=[step("WhitespaceSplit"), metaspace("first")]),
        step("Sequence", pretokenizers=[byte_level(True, True), metaspace("first")]),
        step(
            "Sequence", pretokenizers=[step("Punctuation"), byte_level(True, True), split(r"\d\d")]
        ),
    ],
    ids=name_of,
)
def test_pre_tokenizer(pre_tokenizer):
    tokens = [added_token("<s>"), added_token("ab", normalized=True)]
    check_parts(random_texts(300, ["<s>"]), pre_tokenizer=pre_tokenizer, added_tokens=tokens)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_split(behavior, invert):
    for pattern in {"String": " "}, {"String": "."}, {"String": ""}, {"Regex": r"a*|\d"}:
        check_parts(pre_tokenizer=split("", behavior, invert) | {"pattern": pattern})


CASED = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"


@pytest.mark.parametrize(
    "expression",
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?{CASED}(?i:'s|'ll)?| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*",  # gpt-oss
        r"[一-龥぀-ゟ゠-ヿ]+|[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+",  # DeepSeek
        r" ?[\p{P}\p{S}]+",  # DeepSeek too
        r"[\p{Han}]+|[\p{Lu}\p{Lo}\p{M}&&[^\p{Han}]]+",  # Kimi
        r" ?[^(\s|[.,!?…。，、।۔،])]+",  # BLOOM
        r"\d{1,3}(?=(?:\d{3})*\b)",  # Command
        r"'(?i:[sdmt]|ll)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|\s++$",  # tiktoken
        *[r"\w+", r"[\w.]+", r"\W", r"[\Wa]+", r"[^\W\d]+", r"\B.", r"\h+", r"\H\v?", r"\R"],
        *[r"^.", r"\s+$", r"\A.|.\z", r".\Z", r"(?m:a.)", r"a(?i)b|c", r"(a|b)+?c?"],
        *[r"a{,2}b", r"\d{2}?\.", r"(?:\d ?){1,2}+", r"a{b|{|}", r"(?<![ab])c|(?<=a)(?>b)"],
        *[r"[]a]", r"[^a-c&&[^b]]", r"[.a.]", r"[a[^\p{L}]]", r"\u00e9|\x{1F9A9}|\x41|\p{^L}"],
    ],
    ids=name_of,
)
def test_regular_expression(expression):
    check_parts(random_texts(600), pre_tokenizer=split(expression))


def test_repeated_group_outgrows_the_first_stack():
    check_parts(["ab" * 100000], pre_tokenizer=split("(?:a|bc?)+"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {"normalizer": step("NFC")},
        {"normalizer": step("NFKD")},
        {"normalizer": step("Lowercase")},
        {"pre_tokenizer": step("Digits", individual_digits=True)},
        {"pre_tokenizer": step("Punctuation")},
        {"pre_tokenizer": step("Whitespace")},
        {"pre_tokenizer": split(r"a\p{Ll}|a(?=\p{Lu})|\p{M}1|\p{N}(?=1)|\s1\u0345|a\p{L}1")},
        {"pre_tokenizer": split(r"a\p{P}|a(?=\p{S})|\p{Han}1|\w(?=1)")},
        {"added_tokens": [added_token("a", single_word=True), added_token("1", lstrip=True)]},
    ],
    ids=name_of,
)
def test_every_character(parts):
    """The system's libraries and `tokenizers` follow different versions of Unicode."""
    ideographs = re.compile("[\u3410-\u4db0\u4e10-\u9fa0\uac20-\ud700\U00020010-\U0002a600]")
    characters = ideographs.sub("", "".join(EVERY_CHARACTER))
    frame = "\u0345{}\u0334 " if "normalizer" in parts else " a{}1\u0345"
    rows = [characters[at : at + 16] for at in range(0, len(characters), 16)]
    check_parts(["".join(map(frame.format, row)) for row in rows], **parts)


@pytest.mark.parametrize("seed", range(12))
def test_added_tokens(seed):
    generator = random.Random(seed)
    contents = ["<s>", "<s>>", "s><", "ab", "abc", "B", "é", "▁a", " a", "\n\n", "🦩"]
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    tokens = [
        added_token(content, 7, **{flag: generator.random() < 0.3 for flag in flags})
        for content in generator.sample(contents, 8)
    ]
    normalizer = [None, step("Lowercase"), step("NFD"), step("Prepend", prepend="▁")][seed % 4]
    texts = random_texts(600, contents)
    check_parts(texts, decode=True, added_tokens=tokens, normalizer=normalizer)


@pytest.mark.parametrize(
    "post_processor",
    [
        byte_level(),
        template(["$A"]),
        template(["x", "y", "$A", "y"], x=[256, 257], y=[258]),
        step("Sequence", processors=[byte_level(), template(["$A", "x"], x=[256])]),
        step("BertProcessing", cls=["x", 257], sep=["y", 256]),
        step(
            "RobertaProcessing",
            cls=["x", 256],
            sep=["y", 257],
            trim_offsets=True,
            add_prefix_space=False,
        ),
    ],
    ids=name_of,
)
def test_post_processor(post_processor):
    check_parts(["", "c d"], add_special=True, post_processor=post_processor)


@pytest.mark.parametrize(
    "steps",
    [
        None,
        [],
        *([metaspace(scheme)] for scheme in ["always", "first", "never"]),
        [replace("▁", " "), step("ByteFallback"), step("Fuse")],
        [
            metaspace(),
            step("ByteFallback"),
            step("Fuse"),
            step("Strip", content=" ", start=2, stop=0),
        ],
        [step("Strip", content="▁", start=1, stop=0), replace("ab", "c")],
        [step("Strip", content="b", start=0, stop=1)],
    ],
    ids=name_of,
)
def test_decoder(steps):
    model = small_model(BYTE_TOKENS, [word for word in WORDS if word != "b"], byte_fallback=True)
    decoder = None if steps is None else step("Sequence", decoders=steps)
    tokens = [added_token("<s>", special=True), added_token("▁▁x▁")]
    texts = random_texts(400, ["<s>", "▁▁x▁", "▁", " "])
    check_parts(texts, decode=True, model=model, decoder=decoder, added_tokens=tokens)


def test_broken_characters_decode_to_replacements():
    added = [added_token("é x"), added_token("Ġé"), added_token("<s>", special=True)]
    model = small_model(sorted(pre_tokenizers.ByteLevel.alphabet()), ["ðŁ", "¦©ð", "âĤ", "Ġâ"])
    text = json.dumps({"model": model, "added_tokens": added, **byte_level_parts(r"\d")})
    generator = random.Random(3)
    rows = [generator.choices(range(94, 268), k=6) for _ in range(3000)]
    check_decoding(Tokenizer.from_str(text), {"parse": text}, rows)
