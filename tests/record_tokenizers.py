"""Prints what tokenizers 1.0 saves and gives, as tests/recorded_tokenizers.json holds it.

That release cannot be installed beside transformers, so run this in an environment of its own.
"""

import itertools
import json
import random
import sys

import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import piece_normalizers as pieces
from tokenizers import pre_tokenizers as cuts

FRAGMENTS = [*"aabbA11  \n\t▁é\u200d\u3000²-", "  ", "ab", "1111", "'s", "<s>", "<x>"]
BYTES = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]
EXPRESSIONS = [r"^a|b$", r"(?m)^a|b$", r"1{1,3}+|a{2}?", r"\w+", r"\bb|[\W]", r"(?s:a.)|\xE9"]
EXPRESSIONS += [r"1(?i)a|b", r"(?i:a)+"]


def model(letters, joined):
    """Neighbours merge, so the ids show where a text was cut."""
    merges = list(itertools.product(joined, repeat=2))
    tokens = [*letters, *map("".join, merges)]
    return {"vocab": {token: at for at, token in enumerate(tokens)}, "merges": merges}


MODELS = {
    "bytes": model(BYTES, "ab1ĠĊ"),
    "letters": model(sorted(set("".join(FRAGMENTS))), "ab1A ▁\n\u200d²é"),
}


def converted(kind, **parts):
    """From version 1 of the format."""
    older = {"version": "1.0", "added_tokens": [], "model": {"type": "BPE"} | MODELS[kind]}
    return kind, Tokenizer.from_str(json.dumps(older | parts))


def built(kind, **parts):
    made = Tokenizer(models.BPE(**MODELS[kind], byte_level=kind == "bytes"))
    for name, part in parts.items():
        setattr(made, name, part)
    return kind, made


def cases():
    def sequence(*steps):
        return {"type": "Sequence", "pretokenizers": steps}

    def byte_level(prefix, regex):
        flags = {"add_prefix_space": prefix, "use_regex": regex, "trim_offsets": True}
        return {"type": "ByteLevel"} | flags

    def metaspace(scheme, split):
        return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}

    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    split["pattern"] = {"Regex": r"1{1,3}+|^a"}
    for step in [byte_level(True, True), sequence(split, byte_level(False, False))]:
        yield converted("bytes", pre_tokenizer=step, decoder=byte_level(True, True))
    for step in [metaspace("first", False), metaspace("always", True), metaspace("never", True)]:
        yield converted("letters", pre_tokenizer=step, decoder=step)
    words = sequence({"type": "WhitespaceSplit"}, metaspace("always", True))
    yield converted("letters", pre_tokenizer=words)
    for scheme in ["first", "never"]:
        yield built("letters", piece_normalizer=pieces.Metaspace("▁", scheme, "any_unicode"))
    around = [{"ids": [3, 4]}, {"seq": "A"}, {"ids": [5]}]
    yield built("bytes", post_processor=processors.TemplateProcessing(around))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(Regex(" +"), "▁")]
    decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    yield built("letters", normalizer=normalizers.Sequence(steps), decoder=decoder)
    for expression in EXPRESSIONS:
        yield built("letters", pre_tokenizer=cuts.Split(Regex(expression), "removed"))


def record(count):
    generator = random.Random(0)
    texts = ["".join(generator.choices(FRAGMENTS, k=1 + at % 12)) for at in range(count)]
    texts += ["a\nab\nb\n", "1A B b", "11111 aaa", "a\u200db²b"]
    rows = []
    for kind, made in cases():
        made.add_special_tokens(["<s>"])
        made.add_tokens(["<x>"])
        compiled, saved = made.compile(), json.loads(made.to_str())
        assert saved["model"].pop("vocab") == MODELS[kind]["vocab"]
        assert list(map(tuple, saved["model"].pop("merges"))) == MODELS[kind]["merges"]
        ids = [compiled.encode(text).ids for text in texts]
        decoded = [compiled.decode(row, skip_special_tokens=False) for row in ids[: count // 2]]
        rows.append({"model": kind, "saved": saved, "ids": ids, "decoded": decoded})
    return {"version": tokenizers.__version__, "models": MODELS, "texts": texts, "cases": rows}


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 24
    print(json.dumps(record(count), ensure_ascii=False, separators=(",", ":")))
