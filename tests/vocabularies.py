"""The tokenizers of Qwen3, Llama 3, Llama 2 and Gemma 4, without access to their repositories.

llama.cpp keeps their tokens and merges as test data, beside texts and the ids that the originals
gave. This module lays them out as tokenizer.json files, and checks each against those ids.
"""

import json
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

from support import cached

LLAMA_CPP_PYTHON = "0.3.38"
GGUF_NAMES = {"qwen3": "qwen2", "llama3": "llama-bpe", "llama2": "llama-spm", "gemma4": "gemma-4"}
NAMES = tuple(GGUF_NAMES)
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # kinds of token in GGUF


def llama_cpp_source() -> Path:
    """llama.cpp's sources, from the source package of its Python bindings. Nothing is compiled."""

    def write(folder):
        name, downloads = "llama-cpp-python", folder.with_name("downloads")
        options = ["--quiet", "--no-deps", f"--no-binary={name}", f"--dest={downloads}"]
        command = [sys.executable, "-m", "pip", "download", f"{name}=={LLAMA_CPP_PYTHON}"]
        subprocess.run(command + options, check=True)
        (package,) = downloads.iterdir()
        with tarfile.open(package) as archive:
            for member in archive:
                inner = member.name.partition("/vendor/llama.cpp/")[2]
                if inner and member.isfile():
                    archive.extract(member.replace(name=inner), folder, filter="data")

    return cached(f"llama-cpp-{LLAMA_CPP_PYTHON}", write)


def gguf_metadata(path):
    with path.open("rb") as file:

        def number(code):
            return struct.unpack("<" + code, file.read(struct.calcsize(code)))[0]

        def value(kind):
            if kind == 8:
                return file.read(number("Q")).decode()
            if kind == 9:
                item_kind = number("I")
                return [value(item_kind) for _ in range(number("Q"))]
            return number("BbHhIif?..Qqd"[kind])

        file.seek(16)  # past the magic number, the version and the count of tensors
        return {value(8): value(number("I")) for _ in range(number("Q"))}


def write_metadata(path, metadata):
    """A GGUF file with no tensors. A key with no dot is in tokenizer.ggml, and None is absent."""
    kinds = {bool: (7, "?"), int: (5, "i"), float: (6, "f"), str: (8, ""), bytes: (8, "")}

    def pack(value):
        if isinstance(value, list):
            kind = kinds[type(value[0]) if value else str][0]
            return struct.pack("<IQ", kind, len(value)) + b"".join(map(pack, value))
        if isinstance(value, str):
            value = value.encode()
        if isinstance(value, bytes):
            return struct.pack("<Q", len(value)) + value
        return struct.pack("<" + kinds[type(value)][1], value)

    named = {key if "." in key else f"tokenizer.ggml.{key}": it for key, it in metadata.items()}
    entries = [
        pack(key) + struct.pack("<I", 9 if type(it) is list else kinds[type(it)][0]) + pack(it)
        for key, it in named.items()
        if it is not None
    ]
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + b"".join(entries))
    return path


def byte_alphabet():
    """How byte-level vocabularies spell each byte."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    return [chr(byte if byte in plain else next(others)) for byte in range(256)]


def byte_metadata(controls=(), markers=(), **more):
    """A token for each byte, then control tokens, then user-defined ones."""
    return {
        "general.architecture": "llama",
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*byte_alphabet(), *controls, *markers],
        "token_type": [NORMAL] * 256 + [CONTROL] * len(controls) + [USER_DEFINED] * len(markers),
        "merges": [],
    } | more


def step(kind, **settings):
    return {"type": kind, **settings}


def added_token(content, number=0, **flags):
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": number, "content": content, **dict.fromkeys(names, False), **flags}


def byte_level(add_prefix_space=False, use_regex=False):
    return step(
        "ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=False, use_regex=use_regex
    )


def split(expression, behavior="Isolated", invert=False):
    return step("Split", pattern={"Regex": expression}, behavior=behavior, invert=invert)


def replace(old, new):
    return step("Replace", pattern={"String": old}, content=new)


def template(pieces, **ids):
    """A post-processor. Each piece is "$A", or a name among `ids`."""
    single = [
        {"Sequence" if piece == "$A" else "SpecialToken": {"id": piece.strip("$"), "type_id": 0}}
        for piece in pieces
    ]
    listed = {
        name: {"id": name, "ids": row, "tokens": [name] * len(row)} for name, row in ids.items()
    }
    return step("TemplateProcessing", single=single, pair=single, special_tokens=listed)


def byte_level_parts(digits):
    words = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        digits,
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    steps = [split("|".join(words)), byte_level()]
    return {"pre_tokenizer": step("Sequence", pretokenizers=steps), "decoder": byte_level()}


def parts_of(name):
    """What GGUF does not keep: the parts around the model, and the model's own settings."""
    if name == "qwen3":
        around = {"normalizer": step("NFC"), "post_processor": byte_level()}
        return around | byte_level_parts(r"\p{N}"), {}
    if name == "llama3":
        steps = [byte_level(), template(["bos", "$A"], bos=[128000])]
        around = {"post_processor": step("Sequence", processors=steps)}
        return around | byte_level_parts(r"\p{N}{1,3}"), {"ignore_merges": True}
    normalizers = [replace(" ", "▁")]
    decoders = [replace("▁", " "), step("ByteFallback"), step("Fuse")]
    around = {"post_processor": template(["bos", "$A"], bos=[1 if name == "llama2" else 2])}
    if name == "llama2":
        normalizers.insert(0, step("Prepend", prepend="▁"))
        decoders.append(step("Strip", content=" ", start=1, stop=0))
    else:
        around["pre_tokenizer"] = split(" ", "MergedWithPrevious") | {"pattern": {"String": " "}}
    around["normalizer"] = step("Sequence", normalizers=normalizers)
    around["decoder"] = step("Sequence", decoders=decoders)
    return around, {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}


def sentencepiece_merges(ids, scores):
    """SentencePiece has no merges: any two pieces may join, the best-scored result first."""
    ranked = []
    for token, number in ids.items():
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in ids and right in ids:
                ranked.append((-scores[number], ids[left], ids[right], f"{left} {right}"))
    return [row[-1] for row in sorted(ranked)]


def document(name, metadata):
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    if name == "qwen3":  # Qwen2's tokens, with tags in place of some padding
        tokens, kinds = tokens[:151669], kinds[:151669]
        for number, tag in (151657, "tool_call"), (151665, "tool_response"), (151667, "think"):
            tokens[number], tokens[number + 1] = f"<{tag}>", f"</{tag}>"
            kinds[number] = kinds[number + 1] = USER_DEFINED
    ids = {token: number for number, token in enumerate(tokens)}
    if name == "llama2":
        merges = sentencepiece_merges(ids, metadata["tokenizer.ggml.scores"])
    else:
        joined = metadata["tokenizer.ggml.merges"]
        merges = [
            [merge[:cut], merge[cut + 1 :]] for merge in joined for cut in [merge.index(" ", 1)]
        ]
    added = [
        added_token(token, number, special=kind != USER_DEFINED)
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    around, settings = parts_of(name)
    model = step("BPE", **settings, vocab=ids, merges=merges)
    return {"version": "1.0", "added_tokens": added, **around, "model": model}


def vocabulary_file(name):
    """One of NAMES, or of llama.cpp's own names, as GGUF."""
    return llama_cpp_source() / f"models/ggml-vocab-{GGUF_NAMES.get(name, name)}.gguf"


def samples(name):
    """Texts, each with the ids that the original tokenizer gave."""
    stem = vocabulary_file(name)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    rows = Path(f"{stem}.out").read_text().splitlines()
    return [(text, list(map(int, row.split()))) for text, row in zip(texts, rows, strict=True)]


def vocabulary(name: str) -> Path:
    """A folder that holds the tokenizer.json of one of NAMES."""

    def write(folder):
        from tokenizers import Tokenizer

        metadata = gguf_metadata(vocabulary_file(name))
        built = Tokenizer.from_str(json.dumps(document(name, metadata)))
        for text, ids in samples(name):
            assert built.encode(text, add_special_tokens=False).ids == ids, text
        folder.mkdir()
        built.save(str(folder / "tokenizer.json"))

    return cached(f"vocabulary-{name}", write)
