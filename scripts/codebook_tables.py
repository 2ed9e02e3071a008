"""Writes src/checkpoint/codebook_tables.h. Run it in the tests' environment.

The codebooks are part of the definition of ggml's IQ types, and the `gguf` package has them.
"""

import subprocess
from pathlib import Path

import numpy as np
from gguf import quants

TARGET = Path(__file__).resolve().parent.parent / "src/checkpoint/codebook_tables.h"
HEAD = """\
/* Written by scripts/codebook_tables.py. An entry has the rank of each of its levels, lowest bits
 * first: eight of two bits, or four of four bits. */
#pragma once

#include <stdint.h>
"""


def table(name: str) -> str:
    kind = getattr(quants, name)
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    entries = (ranks << np.arange(0, 16, 16 // ranks.shape[1])).sum(axis=1)
    return f"\nstatic const uint16_t {name}_RANKS[] = {{{', '.join(map(str, entries))}}};\n"


if __name__ == "__main__":
    names = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    TARGET.write_text(HEAD + "".join(map(table, names)))
    subprocess.run(["clang-format", "-i", TARGET], check=True)
