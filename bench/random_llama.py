"""Writes Llama-3.1-8B's shape as a GGUF file of random blocks, with no vocabulary."""

import argparse
from pathlib import Path

from random_gguf import TYPES, Shape, Type, metadata, write_file

SHAPE = Shape(32, 4096, 14336, 32, vocabulary=128256)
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
    write_file(path, settings, {name: (it, type_of(name, mixture)) for name, it in tensors.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixture", choices=MIXTURES)
    parser.add_argument("path", type=Path)
    settings = parser.parse_args()
    write(settings.path, settings.mixture)


if __name__ == "__main__":
    main()
