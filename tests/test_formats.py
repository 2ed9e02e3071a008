"""MLX's weight formats decode as MLX does. test_ggml_types.py and test_quantizers.py have the
rest."""

import io
import json
import subprocess

import numpy as np

from support import driver


def floats(data, kind):
    if kind == "bf16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, {"f32": np.float32, "f16": np.float16}[kind]).astype(np.float32)


def by_mlx(mode, bits):
    def decode(row, values, scales, biases):
        import mlx.core as mx

        if mode == "affine":
            terms = [floats(data, row["type"]) for data in (scales, biases)]
        else:
            terms = [np.frombuffer(scales, np.uint8)]
        arrays = [mx.array(array[None]) for array in [np.frombuffer(values, np.uint32), *terms]]
        result = mx.dequantize(*arrays, group_size=row["group"], bits=bits, mode=mode)
        return np.array(result.astype(mx.float32))[0]

    return decode


ORACLES = {
    "float": lambda row, values, scales, biases: floats(values, row["type"]),
    **{f"{bits}-bit affine": by_mlx("affine", bits) for bits in [2, 3, 4, 5, 6, 8]},
    "mxfp4": by_mlx("mxfp4", 4),
    "mxfp8": by_mlx("mxfp8", 8),
    "nvfp4": by_mlx("nvfp4", 4),
}


def test_every_format_decodes_as_its_oracle_does():
    done = subprocess.run([driver("format_driver")], capture_output=True, check=True)
    stream, seen = io.BytesIO(done.stdout), set()
    while line := stream.readline():
        row = json.loads(line)
        *arrays, decoded = [stream.read(size) for size in row["sizes"]]
        whole, in_pieces = np.frombuffer(decoded, np.float32).reshape(2, -1)
        expected = ORACLES[row["name"]](row, *arrays)
        assert np.abs(expected).max() > 0.5, row
        # A multiply and an add may be fused, or not.
        assert np.abs(whole - expected).max() <= 2**-22 * np.abs(expected).max(), row
        assert (in_pieces == whole).all(), row
        seen.add(row["name"])
    assert seen == set(ORACLES)
