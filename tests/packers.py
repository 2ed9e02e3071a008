"""Packs one matrix as each quantizer does, with its maker's code, and has an oracle unpack it.

A packer takes float32 [rows, columns]. It returns the module's tensors, by their suffixes, and the
float32 matrix that they stand for.
"""

import functools
import importlib
import importlib.util
import sys
import warnings

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert import converters
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def from_auto_round(module):
    """Without running the package's own __init__, which patches transformers."""
    if "auto_round" not in sys.modules:
        spec = importlib.util.find_spec("auto_round")
        sys.modules["auto_round"] = importlib.util.module_from_spec(spec)
        importlib.import_module(
            "auto_round.schemes"
        )  # its imports go in circles unless it is first
    return importlib.import_module(module)


def extremes(matrix, height, width):
    """The least and the greatest value of each block."""
    pool = functools.partial(
        torch.nn.functional.max_pool2d, kernel_size=(height, width), ceil_mode=True
    )
    padded = torch.nn.functional.pad(
        matrix, (0, -matrix.shape[1] % width, 0, -len(matrix) % height)
    )
    return -pool(-padded[None])[0], pool(padded[None])[0]


def shuffled(matrix):
    """An order of columns that differs between matrices."""
    dice = torch.Generator().manual_seed(int(matrix[0, 0].abs() * 1e6))
    return torch.randperm(matrix.shape[1], generator=dice)


# ---- compressed-tensors, and the formats that hold the same codes --------------------------------


def scheme_of(weights):
    weights = {key: value for key, value in weights.items() if key != "actorder"}
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))


def decompressed(tensors, layout, scheme):
    scale = tensors["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if "fp4" in layout:  # its compressor would round to bfloat16
        codes = tensors["weight_packed"]
        levels = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
        whole = tensors.get("weight_global_scale")
        return dequantize(levels, scale, args=scheme.weights, global_scale=whole)
    unpacker = BaseCompressor.get_value_from_registry(layout.replace("mxfp8", "float"))
    return unpacker.decompress(tensors | {"weight_scale": scale}, scheme)["weight"]


def compressed(matrix, layout, weights, dtype="bfloat16"):
    scheme, (rows, columns) = scheme_of(weights), matrix.shape
    order = shuffled(matrix) if weights.get("actorder") == "group" else torch.arange(columns)
    matrix, how = matrix[:, order], scheme.weights
    height = rows if how.strategy == "tensor" else 1
    block = how.block_structure or (height, how.group_size or columns)
    tensors = {"weight": matrix}
    if "nvfp4" in layout:
        tensors["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
    scale, zero = calculate_qparams(
        *extremes(matrix, *block), how, tensors.get("weight_global_scale")
    )
    if how.strategy == "tensor":
        scale, zero = scale.reshape(1), zero.reshape(1)
    tensors |= {"weight_scale": scale.to(getattr(torch, dtype)), "weight_zero_point": zero}
    tensors = BaseCompressor.get_value_from_registry(layout).compress(tensors, scheme)
    values = decompressed(tensors, layout, scheme)[:, order.argsort()]
    if weights.get("actorder") == "group":  # as versions wrote it that still had this
        codes = unpack_from_int32(tensors["weight_packed"], how.num_bits, matrix.shape)
        tensors["weight_packed"] = pack_to_int32(codes[:, order.argsort()], how.num_bits)
        tensors["weight_g_idx"] = (order.argsort() // how.group_size).int()
    return tensors, values


def fp8(matrix, block, name="weight_scale_inv", dtype="float32", shape=None):
    """A block's side is None for the whole of the matrix's."""
    block = [side or whole for side, whole in zip(block, matrix.shape, strict=True)]
    low, high = extremes(matrix, *block)
    scale = torch.maximum(-low, high) / 448
    if dtype == "float8_e8m0fnu":
        scale = scale.log2().ceil().exp2()
    scale = scale.to(getattr(torch, dtype))
    spread = torch.kron(scale.float(), torch.ones(block))[: len(matrix), : matrix.shape[1]]
    codes = (matrix / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    oracle = converters.FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
    values = oracle.process({"m.weight": codes, "m.weight_scale_inv": scale})["m.weight"]
    scale = scale.reshape(shape(*scale.shape)) if shape else scale
    return {"weight": codes, name: scale, "input_scale": torch.tensor(0.5)}, values


def modelopt_nvfp4(matrix, weights):
    layout = "nvfp4-pack-quantized"
    theirs, _ = compressed(matrix, layout, weights, "float32")
    tensors = {
        "weight": theirs["weight_packed"],
        "weight_scale": theirs["weight_scale"],
        "weight_scale_2": 1 / theirs["weight_global_scale"].reshape(()),
        "input_scale": torch.tensor(0.5),
    }
    oracle = converters.ModelOptConverter(quant_algo="NVFP4", targets=["m"])
    converted = oracle.process({f"m.{name}": values for name, values in tensors.items()})
    converted = {name.removeprefix("m."): values for name, values in converted.items()}
    return tensors, decompressed(converted, layout, scheme_of(weights))


# ---- AWQ and GPTQ, by auto-round's packers -------------------------------------------------------


def rounded(matrix, bits, group, symmetric):
    """The codes, and each group's scale and zero point."""
    top, own = 2**bits - 1, torch.arange(matrix.shape[1]) // group
    low, high = extremes(matrix, 1, group)
    if symmetric:
        low, high = torch.minimum(low, -high), torch.maximum(-low, high)
    scale = ((high - low) / top).half().float()
    zero = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scale).round()
    zero = zero.clamp(1, top).int()
    return (matrix / scale[:, own] + zero[:, own]).round().clamp(0, top), scale, zero


def layer_of(codes, scale, zero, group):
    """A linear layer that the packers round to those codes."""
    own = torch.arange(codes.shape[1]) // group
    layer = torch.nn.Linear(codes.shape[1], len(codes), bias=False, device="meta")
    layer.weight = torch.nn.Parameter((codes - zero[:, own]) * scale[:, own], False)
    return layer


def gptq(matrix, bits=4, group=64, symmetric=True, ordered=False, version=1, has_g_idx=True):
    kind = "qlinear_torch_zp" if version == 1 else "qlinear_torch"
    rows, columns = matrix.shape
    group = columns if group == -1 else group
    order = shuffled(matrix) if ordered else torch.arange(columns)
    codes, scale, zero = rounded(matrix[:, order], bits, group, symmetric)

    def pack(codes):
        module = from_auto_round(f"auto_round_extension.torch.{kind}").QuantLinear(
            bits, group, columns, rows, False
        )
        module.device = "cpu"
        with warnings.catch_warnings(action="ignore"):
            module.pack(layer_of(codes, scale, zero, group), scale, zero.clone(), device="cpu")
        return module

    # Its forward pass misreads g_idx and has no short groups, so it gets whole groups, in order.
    stored = pack(codes[:, order.argsort()])
    tensors = {name: getattr(stored, name) for name in ["qweight", "qzeros", "scales"]}
    tensors |= {"g_idx": (order.argsort() // group).int()} if has_g_idx else {}
    oracle = pack(torch.nn.functional.pad(codes, (0, -columns % group)))
    oracle.scales, oracle.dequant_dtype = oracle.scales.float(), torch.int16
    return tensors, oracle(torch.eye(columns + -columns % group)).T[:, order.argsort()]


def awq(matrix, group=64, symmetric=False):
    codes, scale, zero = rounded(matrix, 4, group, symmetric)
    module = from_auto_round("auto_round.export.export_to_awq.utils").WQLinear_GEMM.from_linear(
        layer_of(codes, scale, zero, group), 4, group, scales=scale.T, zeros=zero.T, device="cpu"
    )
    tensors = {name: getattr(module, name) for name in ["qweight", "qzeros", "scales"]}
    converted = converters.AutoAWQConverter(group_size=group).process(
        {f"m.{name}": values for name, values in tensors.items()}
    )
    converted = {name.removeprefix("m."): values for name, values in converted.items()}
    scheme = scheme_of({"num_bits": 4, "group_size": group, "symmetric": False})
    return tensors, decompressed(converted, "pack-quantized", scheme)
