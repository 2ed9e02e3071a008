"""Writes a Qwen3 model of random weights for llama.cpp to be timed on. It has no vocabulary."""

import functools
import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ALIGNMENT = 32
POOL_BYTES = 1 << 26  # a tensor repeats this much noise
UINT32, FLOAT32, STRING = 4, 6, 8


@dataclass(frozen=True)
class Shape:
    """The sizes of a model whose output head is its embedding table."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151936

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """The columns and rows of each."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_q": (self.hidden, queries),
            "attn_k": (self.hidden, keys),
            "attn_v": (self.hidden, keys),
            "attn_output": (queries, self.hidden),
            "ffn_gate": (self.hidden, self.intermediate),
            "ffn_up": (self.hidden, self.intermediate),
            "ffn_down": (self.intermediate, self.hidden),
        }

    def tensors(self) -> dict[str, tuple[int, ...]]:
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (self.hidden,),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
            "ffn_norm": (self.hidden,),
            **self.layer_matrices(),
        }
        return {
            "token_embd": (self.hidden, self.vocabulary),
            "output_norm": (self.hidden,),
            **{f"blk.{i}.{name}": layer[name] for i in range(self.layers) for name in layer},
        }


SHAPES = {"qwen3-0.6b": Shape(28, 1024, 3072, 16), "qwen3-4b": Shape(36, 2560, 9728, 32)}


class Type(NamedTuple):
    """One of ggml's. Its scales give weights of about 0.02, on either side of zero."""

    number: int
    block_weights: int
    block_bytes: int
    scales_at: int  # in a block, of these half-precision numbers
    scales: tuple[float, ...]
    mask: int = 0xFF  # of its other bytes

    def size(self, sizes: tuple[int, ...]) -> int:
        if len(sizes) == 1:
            return 4 * sizes[0]
        return math.prod(sizes) // self.block_weights * self.block_bytes


Tensor = tuple[tuple[int, ...], Type]

TYPES = {
    "Q4_0": Type(2, 32, 18, 0, (4e-3,)),
    "Q8_0": Type(8, 32, 34, 0, (3e-4,)),
    "Q2_K": Type(10, 256, 84, 80, (1.5e-3, 2.25e-3)),
    "Q3_K": Type(11, 256, 110, 108, (5e-4,)),
    "Q4_K": Type(12, 256, 144, 0, (8e-5, 6e-4)),
    "Q5_K": Type(13, 256, 176, 0, (4e-5, 6.2e-4)),
    "Q6_K": Type(14, 256, 210, 208, (1.5e-5,)),
    "IQ2_XS": Type(17, 256, 74, 0, (4e-4,)),
    "IQ3_XXS": Type(18, 256, 98, 0, (1.5e-4,)),
    "IQ1_S": Type(19, 256, 50, 0, (3e-3,)),
    "IQ4_XS": Type(23, 256, 136, 0, (1.6e-5,)),
    "F8_E4M3": Type(43, 32, 32, 0, (), 0x8F),
}
# Both take 4.5 bits a weight, as MLX's 4 bits in groups of 64 do.
FORMATS = {"q4_0": TYPES["Q4_0"], "q4_k": TYPES["Q4_K"]}


@functools.cache
def noise(kind: Type) -> bytearray:
    blocks = POOL_BYTES // kind.block_bytes
    data = bytearray(random.Random(kind.number).randbytes(blocks * kind.block_bytes))
    data = data.translate(bytes(byte & kind.mask for byte in range(256)))
    scales = struct.pack(f"<{len(kind.scales)}e", *kind.scales)
    for place, byte in enumerate(scales, kind.scales_at):
        data[place :: kind.block_bytes] = bytes([byte]) * blocks
    return data


def encode_string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode("ascii")


def encode_value(value: str | int | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encode_string(value)
    if isinstance(value, int):
        return struct.pack("<II", UINT32, value)
    return struct.pack("<If", FLOAT32, value)


def metadata(shape: Shape) -> dict[str, str | int | float]:
    return {
        "general.architecture": "qwen3",
        "tokenizer.ggml.model": "no_vocab",
        "qwen3.vocab_size": shape.vocabulary,
        "qwen3.context_length": 40960,
        "qwen3.block_count": shape.layers,
        "qwen3.embedding_length": shape.hidden,
        "qwen3.feed_forward_length": shape.intermediate,
        "qwen3.attention.head_count": shape.heads,
        "qwen3.attention.head_count_kv": shape.kv_heads,
        "qwen3.attention.key_length": shape.head_size,
        "qwen3.attention.value_length": shape.head_size,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": 1e6,
    }


def write_file(
    path: Path, settings: dict[str, str | int | float], tensors: dict[str, Tensor]
) -> None:
    """The file appears only once it is whole. Vectors are ones."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(settings)))
        for key, value in settings.items():
            file.write(encode_string(key) + encode_value(value))
        offset = 0
        for name, (sizes, kind) in tensors.items():
            number = kind.number if len(sizes) > 1 else 0
            file.write(encode_string(f"{name}.weight"))
            file.write(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, number, offset))
            offset += kind.size(sizes) + -kind.size(sizes) % ALIGNMENT
        for sizes, kind in tensors.values():
            file.write(bytes(-file.tell() % ALIGNMENT))
            pool = memoryview(noise(kind) if len(sizes) > 1 else struct.pack("<f", 1) * sizes[0])
            for left in range(kind.size(sizes), 0, -len(pool)):
                file.write(pool[:left])
    partial.replace(path)


def write(path: Path, shape: Shape, kind: Type) -> None:
    tensors = {name: (sizes, kind) for name, sizes in shape.tensors().items()}
    write_file(path, metadata(shape), tensors)
