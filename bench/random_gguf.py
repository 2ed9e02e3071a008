"""Writes a Qwen3 model of random weights for llama.cpp to be timed on. It has no vocabulary."""

import random
import struct
from dataclasses import dataclass
from pathlib import Path

ALIGNMENT = 32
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


@dataclass(frozen=True)
class Format:
    """A ggml type. Both of these take 4.5 bits a weight, as MLX's 4 bits in groups of 64 do."""

    number: int
    block_weights: int
    block_bytes: int
    scales: tuple[float, ...]  # the half-precision numbers that open each block

    def size(self, sizes: tuple[int, ...]) -> int:
        if len(sizes) == 1:
            return 4 * sizes[0]
        return sizes[0] * sizes[1] // self.block_weights * self.block_bytes

    def values(self, sizes: tuple[int, ...], source: random.Random) -> bytes | bytearray:
        """Norms are ones. Matrices are random codes, with scales that keep activations finite."""
        if len(sizes) == 1:
            return struct.pack("<f", 1) * sizes[0]
        data = bytearray()
        for _ in range(sizes[1]):
            data += source.randbytes(self.size((sizes[0], 1)))
        blocks = len(data) // self.block_bytes
        for place, byte in enumerate(struct.pack(f"<{len(self.scales)}e", *self.scales)):
            data[place :: self.block_bytes] = bytes([byte]) * blocks
        return data


FORMATS = {"q4_0": Format(2, 32, 18, (0.004,)), "q4_k": Format(12, 256, 144, (0.0001, 0.00075))}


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


def write(path: Path, shape: Shape, kind: Format) -> None:
    """The file appears only once it is whole."""
    settings, tensors = metadata(shape), shape.tensors()
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(settings)))
        for key, value in settings.items():
            file.write(encode_string(key) + encode_value(value))
        offset = 0
        for name, sizes in tensors.items():
            number = kind.number if len(sizes) == 2 else 0
            file.write(encode_string(f"{name}.weight"))
            file.write(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, number, offset))
            offset += kind.size(sizes) + -kind.size(sizes) % ALIGNMENT
        source = random.Random(0)
        for sizes in tensors.values():
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(kind.values(sizes, source))
    partial.replace(path)
