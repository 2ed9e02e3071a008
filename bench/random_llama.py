"""Writes Llama-3.1-8B's shape as a GGUF file of random blocks, with no vocabulary."""

import argparse
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from random_gguf import ALIGNMENT, Shape, encode_string, encode_value, metadata

SHAPE = Shape(32, 4096, 14336, 32, vocabulary=128256)
POOL_BYTES = 1 << 26  # a tensor repeats this much noise


class Type(NamedTuple):
    """One of ggml's. Its scales give weights of about 0.02, on either side of zero."""

    number: int
    block_weights: int
    block_bytes: int
    scales: dict[int, float]  # the half-precision numbers of a block, by their place
    mask: int = 0xFF  # of its other bytes

    def noise(self) -> bytes:
        size = (POOL_BYTES // self.block_bytes, self.block_bytes)
        blocks = np.random.default_rng(self.number).integers(0, 256, size, np.uint8) & self.mask
        for place, scale in self.scales.items():
            blocks[:, place : place + 2] = list(struct.pack("<e", scale))
        return bytes(blocks.data)

    def size(self, sizes: tuple[int, ...]) -> int:
        if len(sizes) == 1:
            return 4 * sizes[0]
        return math.prod(sizes) // self.block_weights * self.block_bytes


TYPES = {
    "Q4_0": Type(2, 32, 18, {0: 4e-3}),
    "Q8_0": Type(8, 32, 34, {0: 3e-4}),
    "Q2_K": Type(10, 256, 84, {80: 1.5e-3, 82: 2.25e-3}),
    "Q3_K": Type(11, 256, 110, {108: 5e-4}),
    "Q4_K": Type(12, 256, 144, {0: 8e-5, 2: 6e-4}),
    "Q5_K": Type(13, 256, 176, {0: 4e-5, 2: 6.2e-4}),
    "Q6_K": Type(14, 256, 210, {208: 1.5e-5}),
    "IQ2_XS": Type(17, 256, 74, {0: 4e-4}),
    "IQ3_XXS": Type(18, 256, 98, {0: 1.5e-4}),
    "IQ1_S": Type(19, 256, 50, {0: 3e-3}),
    "IQ4_XS": Type(23, 256, 136, {0: 1.6e-5}),
    "F8_E4M3": Type(43, 32, 32, {}, 0x8F),
}
MIXTURES = ["Q4_K_M", *TYPES]


def type_of(name: str, mixture: str) -> Type:
    """Q4_K_M has more bits in the head, and in two matrices of half the layers: the first and the
    last eighth, and every third between."""
    if mixture in TYPES:
        return TYPES[mixture]
    is_wide = name == "output"
    if name.endswith(("attn_v", "ffn_down")):
        layer, eighth = int(name.split(".")[1]), SHAPE.layers // 8
        is_wide = not eighth <= layer < 7 * eighth or (layer - eighth) % 3 == 2
    return TYPES["Q6_K" if is_wide else "Q4_K"]


def write(path: Path, mixture: str) -> None:
    settings = {key.replace("qwen3", "llama"): it for key, it in metadata(SHAPE).items()}
    settings["general.architecture"] = "llama"
    tensors = {
        name: sizes for name, sizes in SHAPE.tensors().items() if sizes != (SHAPE.head_size,)
    }
    tensors["output"] = tensors["token_embd"]
    pools: dict[int, memoryview] = {}
    with path.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(settings)))
        for key, value in settings.items():
            file.write(encode_string(key) + encode_value(value))
        offset = 0
        for name, sizes in tensors.items():
            kind = type_of(name, mixture)
            number = kind.number if len(sizes) == 2 else 0
            file.write(encode_string(f"{name}.weight"))
            file.write(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, number, offset))
            offset += kind.size(sizes)  # always a multiple of the alignment
        file.write(bytes(-file.tell() % ALIGNMENT))
        for name, sizes in tensors.items():
            kind = type_of(name, mixture)
            if kind.number not in pools:
                pools[kind.number] = memoryview(kind.noise())
            pool = pools[kind.number] if len(sizes) == 2 else np.ones(sizes, "<f4").tobytes()
            for left in range(kind.size(sizes), 0, -len(pool)):
                file.write(pool[:left])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixture", choices=MIXTURES)
    parser.add_argument("path", type=Path)
    settings = parser.parse_args()
    write(settings.path, settings.mixture)


if __name__ == "__main__":
    main()
