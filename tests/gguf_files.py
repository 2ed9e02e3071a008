"""Reading, changing and writing small GGUF files, with any fault that a test wants."""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
F32, F16, OLLAMA_MXFP4, BF16, F8_E4M3 = 0, 1, 4, 30, 43


class Tensor(NamedTuple):
    kind: int
    shape: tuple  # outermost first, as in numpy
    data: bytes

    def floats(self):
        import gguf

        raw = np.frombuffer(self.data, np.uint8).reshape(*self.shape[:-1], -1)
        return gguf.dequantize(raw, gguf.GGMLQuantizationType(self.kind)).reshape(self.shape)


def floats(values):
    values = np.asarray(values, np.float32)
    return Tensor(F32, values.shape, values.tobytes())


def pack_string(text):
    text = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(text)) + text


def pack_value(value):
    """The type's number and the item. Bytes stand for both, as they are."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", STRING) + pack_string(value)
    if isinstance(value, list):
        items = [pack_value(item) for item in value]
        head = struct.pack("<I", ARRAY) + pack_value((value or [0])[0])[:4]
        return head + struct.pack("<Q", len(items)) + b"".join(item[4:] for item in items)
    kind = {bool: 7, int: 5 if -(2**31) <= value < 2**31 else 11, float: 6}[type(value)]
    return struct.pack("<I" + CODES[kind], kind, value)


@dataclass
class Gguf:
    keys: dict
    tensors: dict

    def changed(self, keys=None, tensors=None):
        """None takes one out. A key that begins with a dot follows the architecture."""
        prefix = self.keys.get("general.architecture")
        keys = {prefix + key if key[0] == "." else key: it for key, it in (keys or {}).items()}
        return Gguf(
            {key: it for key, it in (self.keys | keys).items() if it is not None},
            {name: it for name, it in (self.tensors | (tensors or {})).items() if it is not None},
        )

    def renamed(self, words):
        """With those parts of keys, of tensors' names and of the architecture replaced."""

        def rename(name):
            for old, new in words.items():
                name = name.replace(old, new)
            return name

        keys = {rename(key): value for key, value in self.keys.items()}
        keys["general.architecture"] = rename(keys["general.architecture"])
        return Gguf(keys, {rename(name): tensor for name, tensor in self.tensors.items()})

    def parts(self):
        """The header, with its padding, and the data."""
        alignment = self.keys.get("general.alignment", 32) or 32
        header = [struct.pack("<4sIQQ", b"GGUF", 3, len(self.tensors), len(self.keys))]
        header += [pack_string(key) + pack_value(value) for key, value in self.keys.items()]
        data = bytearray()
        for name, (kind, shape, content) in self.tensors.items():
            fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
            header.append(pack_string(name) + fields)
            data += content + bytes(-len(content) % alignment)
        header = b"".join(header)
        return header + bytes(-len(header) % alignment), bytes(data)

    def write(self, path):
        path.write_bytes(b"".join(self.parts()))
        return path


def read(path):
    from gguf import GGML_QUANT_SIZES

    with path.open("rb") as file:

        def number(code):
            return struct.unpack("<" + code, file.read(struct.calcsize(code)))[0]

        def value(kind):
            if kind == ARRAY:
                inner = number("I")
                return [value(inner) for _ in range(number("Q"))]
            return file.read(number("Q")).decode() if kind == STRING else number(CODES[kind])

        file.seek(8)
        tensor_count, key_count = number("Q"), number("Q")
        keys = {value(STRING): value(number("I")) for _ in range(key_count)}
        places = {
            value(STRING): ([number("Q") for _ in range(number("I"))], number("I"), number("Q"))
            for _ in range(tensor_count)
        }
        file.seek(-file.tell() % keys.get("general.alignment", 32), 1)
        data = file.read()
    tensors = {}
    for name, (shape, kind, start) in places.items():
        block, size = (GGML_QUANT_SIZES | {F8_E4M3: (1, 1)})[kind]
        end = start + math.prod(shape) // block * size
        tensors[name] = Tensor(kind, tuple(shape[::-1]), data[start:end])
    return Gguf(keys, tensors)
