"""Each of GGUF's types, once repacked, has the values that the `gguf` package gives its blocks."""

import subprocess

import gguf
import numpy as np
import pytest

from support import driver

ROWS, COLUMNS = 64, 4096  # enough to meet every entry of the largest codebook
REFUSED = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"}
TYPES = [kind.name for kind in gguf.GGMLQuantizationType if kind.name not in REFUSED]
F8_E4M3 = 43


def run(number, columns, blocks, *factor):
    command = [driver("ggml_driver"), *map(str, [number, columns, *factor])]
    return subprocess.run(command, input=blocks.tobytes(), capture_output=True)


def decode(number, columns, blocks, *factor):
    output = run(number, columns, blocks, *factor).stdout
    assert int.from_bytes(output[:8], "little") <= 1.1 * blocks.size
    values = np.frombuffer(output[8:], np.float32).reshape(-1, 2, columns)
    assert np.array_equal(values[:, 0], values[:, 1])
    return values[:, 0]


def random_blocks(kind):
    """Random bytes, less the blocks that are not finite or would overflow on the way."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    count = ROWS * COLUMNS // columns
    blocks = np.random.default_rng(kind).integers(0, 256, (2 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        kept = np.flatnonzero((np.abs(values) < 1e30).all(axis=1))[:count]
    return blocks[kept], values[kept].reshape(ROWS, COLUMNS)


@pytest.mark.parametrize("name", TYPES)
def test_values_are_exact(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks, expected = random_blocks(kind)
    assert np.array_equal(decode(kind.value, COLUMNS, blocks), expected)


def test_nvfp4_takes_a_factor_for_each_row():
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks, values = random_blocks(kind)
    expected = values * np.arange(1, ROWS + 1)[:, None] * 0.375
    assert np.array_equal(decode(kind.value, COLUMNS, blocks, 0.375), expected)


def test_fp8_takes_a_factor_for_each_row():
    import mlx.core as mx

    codes = np.array([code for code in range(256) if code & 127 != 127] + [0, 1], np.uint8)
    values = np.array(mx.from_fp8(mx.array(codes), mx.float32))
    found = decode(F8_E4M3, 256, np.tile(codes, 2), 0.375)
    assert np.array_equal(found, [values * 0.375, values * 0.75])


@pytest.mark.parametrize("arguments", [(12, 288), (12, 256, 2), (34, 256), (1000, 256)])
def test_what_cannot_be_held_is_refused(arguments):
    number, columns, *factor = arguments
    assert run(number, columns, np.zeros(0), *factor).returncode == 1
