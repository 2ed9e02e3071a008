"""The tiny checkpoints as other quantizers write them, for the tests of every device.

`packed(name)` is such a checkpoint, and `unpacked(name)` a float one of the values that the oracles
find in it. COVERING names enough of them to have each format that they are repacked to.
"""

import re
from pathlib import Path
from typing import NamedTuple

from checkpoints import edited, made, read_config, tiny
from families import MODELS, OTHERS
from layouts import PARTS, PREFIX, TEXT_NAMES, WEIGHTS, fused

USUALLY_FLOAT = r"embed_tokens|lm_head|router|\.gate$|expert_gate|in_proj_(a|b|ba)$"
TRANSPOSING = ("llama4", "gpt_oss", "qwen3_vl_moe")


def by(packer, *arguments, **options):
    """A function of packers.py, which is imported only if a checkpoint must be written."""
    return packer, arguments, options


class Maker(NamedTuple):
    settings: dict  # quantization_config
    rules: dict  # the first pattern that is found in a module's name gives its packer, or None


def plain(settings, packer, rules=None):
    return Maker(settings, (rules or {}) | {USUALLY_FLOAT: None, "": packer})


def compressed(*groups, ignore=(), dtype="bfloat16"):
    """Each group is a pattern, a format and the settings of its weights. "" is the class Linear."""
    ignore = [f"re:.*{pattern}" for pattern in ignore]
    settings = {
        "quant_method": "compressed-tensors",
        "format": groups[0][1] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": {
                "targets": [f"re:.*({pattern})" if pattern else "Linear"],
                "format": layout,
                "weights": {"symmetric": True, "actorder": None} | weights,
                "input_activations": {"num_bits": 8, "group_size": 48, "symmetric": False},
            }
            for i, (pattern, layout, weights) in enumerate(groups)
        },
        "ignore": ignore + ["lm_head"] * all("lm_head" not in group[0] for group in groups),
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
        "version": "0.12.2",
    }
    rules = {pattern[5:]: None for pattern in ignore}
    for pattern, layout, weights in groups:
        rules |= {} if pattern else {USUALLY_FLOAT: None}
        rules[pattern] = by("compressed", layout, weights, dtype)
    return Maker(settings, rules)


def whole(bits, group=None, **more):
    by_rows = {"strategy": "channel", "group_size": None}
    return {"num_bits": bits, "type": "int"} | ({"group_size": group} if group else by_rows) | more


def gptq(bits=4, group=64, sym=True, desc_act=False, version=1, rules=None, **more):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    settings |= {"desc_act": desc_act, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return plain(settings | more, by("gptq", bits, group, sym, desc_act, version), rules)


def auto_round(packing, packer, sym=True, rules=None, **more):
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}
    return plain(settings | {"sym": sym, "packing_format": packing} | more, packer, rules)


PACK, FLOAT = "pack-quantized", "float-quantized"
E4M3 = {"num_bits": 8, "type": "float"}
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
MX = {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
MODELOPT = {"quant_method": "modelopt", "producer": {"name": "modelopt", "version": "0.44.0"}}
TENSOR_FP8 = by("fp8", (None, None), "weight_scale", shape=lambda *_: ())
MIXED_LAYERS = {
    f"model.layers.{layer}.{module}": {"quant_algo": algorithm}
    for layer in range(3)
    for module, algorithm in {
        "mlp": "NVFP4",
        "self_attn": "FP8",
        "linear_attn": "FP8_PB_WO",
    }.items()
} | {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}

MAKERS = {
    "fp8": plain(BLOCKS, by("fp8", (128, 128))),
    "fp8-e8m0": plain(
        BLOCKS | {"scale_fmt": "ue8m0"}, by("fp8", (128, 128), "scale", "float8_e8m0fnu")
    ),
    "fp8-oblong": plain(
        FP8 | {"weight_block_size": [48, 64]}, by("fp8", (48, 64), "qscale_weight", "bfloat16")
    ),
    "fp8-tensor": plain(
        FP8 | {"weight_block_size": None, "activation_scheme": "static"},
        by("fp8", (None, None), dtype="bfloat16", shape=lambda *_: ()),
    ),
    "fbgemm": plain(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        by("fp8", (1, None), "weight_scale"),
    ),
    "int4": compressed(("", PACK, whole(4, 64)), ignore=["shared_expert"]),
    "int4-zeros": compressed(("", PACK, whole(4, 32, symmetric=False)), dtype="float16"),
    "int4-rows": compressed(("", PACK, whole(4))),
    "int4-actorder": compressed(("", PACK, whole(4, 32, actorder="group"))),
    "int-widths": compressed(
        ("embed_tokens|lm_head", PACK, whole(8, 32)),
        ("q_proj", PACK, whole(3, 32, symmetric=False)),
        ("k_proj", PACK, whole(2, 32)),
        ("v_proj", PACK, whole(6, 64, symmetric=False)),
        ("o_proj", PACK, whole(5, 256)),
        ("up_proj", PACK, whole(4, 16)),
        ("", PACK, whole(8, symmetric=False)),
    ),
    "w8a8": compressed(
        ("q_proj", "int-quantized", whole(8, strategy="tensor")),
        ("down_proj", "int-quantized", whole(8, 64, symmetric=False)),
        ("", "int-quantized", whole(8)),
    ),
    "floats": compressed(
        ("q_proj|embed_tokens", FLOAT, E4M3 | {"strategy": "tensor"}),
        ("down_proj", FLOAT, E4M3 | {"strategy": "block", "block_structure": [128, 128]}),
        ("o_proj", "mxfp8-quantized", MX | {"num_bits": 8}),
        ("", FLOAT, E4M3 | {"strategy": "channel"}),
    ),
    "nvfp4": compressed(("", "nvfp4-pack-quantized", NVFP4), dtype="float32"),
    "mxfp4": compressed(("", "mxfp4-pack-quantized", MX | {"num_bits": 4})),
    "modelopt": plain(
        MODELOPT | {"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.self_attn*"]},
        by("modelopt_nvfp4", NVFP4),
        {r"layers\.1\.self_attn": None},
    ),
    "modelopt-fp8": plain(MODELOPT | {"quant_algo": "FP8", "ignore": ["lm_head"]}, TENSOR_FP8),
    "modelopt-mixed": plain(
        MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS},
        by("modelopt_nvfp4", NVFP4),
        {
            "lm_head": by("modelopt_nvfp4", NVFP4),
            "self_attn": TENSOR_FP8,
            "linear_attn": by("fp8", (128, 128), "weight_scale", shape=lambda a, b: (a, 1, b, 1)),
        },
    ),
    "awq": plain(AWQ, by("awq")),
    "awq-experts": plain(
        AWQ | {"modules_to_not_convert": ["self_attn", "linear_attn", "shared_expert"]},
        by("awq"),
        {"_attn|shared_expert": None},
    ),
    "gptq": gptq(group=128),
    "gptq-desc_act": gptq(group=32, sym=False, desc_act=True),
    "gptq-short-group": gptq(group=128, desc_act=True),
    "gptq-2": gptq(2, 32, sym=False, version=2),
    "gptq-3": gptq(3, 32, sym=False, desc_act=True),
    "gptq-8": gptq(8, -1),
    "gptq-dynamic": gptq(
        lm_head=True,
        dynamic={r"-:.*\.0\.self_attn": {}, r"+:.*down_proj": {"bits": 8, "group_size": 32}},
        rules={
            r"\.0\.self_attn": None,
            "down_proj": by("gptq", 8, 32, has_g_idx=False),
            "lm_head": by("gptq"),
        },
    ),
    "gptq-unlike-experts": gptq(
        dynamic={r"-:.*0\.mlp\.experts\.3\.up": {}, r".*2\.mlp\.experts\.5\.down": {"bits": 8}},
        rules={r"0\.mlp\.experts\.3\.up": None, r"2\.mlp\.experts\.5\.down": by("gptq", 8)},
    ),
    "auto-round": auto_round(
        "auto_round:auto_gptq",
        by("gptq", has_g_idx=False),
        rules={r"0\.mlp\.up": by("gptq", 8, has_g_idx=False), "k_proj": None},
        extra_config={"model.layers.0.mlp.up_proj": {"bits": 8}, ".*k_proj.*": {"bits": 16}},
    ),
    "auto-round-own": auto_round("auto_round", by("gptq", 4, 64, False, False, 2, False), False),
    "auto-round-awq": auto_round("auto_round:auto_awq", by("awq", symmetric=True)),
}  # fmt: skip


class Case(NamedTuple):
    maker: str
    model: str = "llama-biases"  # of families.py
    experts: str = "modules"  # or "fused", in two tensors; or "stacks", of those modules


DENSE = [name for name in MAKERS if "experts" not in name and name != "modelopt-mixed"]
CASES = {name: Case(name) for name in DENSE} | {
    "-".join(case): case
    for case in [
        Case("fp8", "llama-odd"),
        Case("int4-rows", "llama-odd"),
        Case("floats", "llama-tied-f16"),
        Case("fp8-tensor", "glm4"),
        Case("gptq-desc_act", "glm4"),
        Case("gptq-desc_act", "glm4_moe_lite"),
        Case("gptq-desc_act", "qwen3_next"),
        Case("gptq-unlike-experts", "qwen3_moe"),
        Case("awq", "glm4_moe_lite"),
        Case("awq-experts", "qwen3_5_moe"),
        Case("fp8", "glm4_moe_lite"),
        Case("int4", "qwen3_5_moe_text"),
        Case("int4", "gpt_oss"),
        Case("int4", "glm4_moe_lite"),
        Case("int4-zeros", "qwen3_moe", "stacks"),
        Case("nvfp4", "qwen3_5_moe_text"),
        Case("nvfp4", "qwen3_moe", "fused"),
        Case("modelopt-mixed", "qwen3_5_moe_text"),
        Case("modelopt", "llama4_text", "fused"),
        Case("modelopt", "gpt_oss", "fused"),
        Case("modelopt-fp8", "llama4_text", "fused"),
        Case("fbgemm", "llama4_text", "fused"),
        Case("fp8-oblong", "qwen3_vl_moe", "fused"),
        Case("fp8", "gemma4_text-experts", "fused"),
    ]
}
COVERING = [
    "fp8", "fp8-oblong", "int4", "int-widths", "floats", "mxfp4", "awq", "gptq-desc_act", "gptq-8",
    "gptq-desc_act-glm4_moe_lite-modules", "awq-experts-qwen3_5_moe-modules",
    "int4-gpt_oss-modules", "modelopt-mixed-qwen3_5_moe_text-modules",
    "fp8-oblong-qwen3_vl_moe-fused",
]  # fmt: skip
IN_TURN = ["fp8", "awq", "int4", "modelopt", "gptq-desc_act"]
FAMILIES = {
    f"{maker}-{model}-modules": Case(maker, model)
    for i, model in enumerate(sorted(OTHERS.keys() - {case.model for case in CASES.values()}))
    for maker in [IN_TURN[i % len(IN_TURN)]]
}
CASES |= FAMILIES


class Writer:
    """Gathers a packed checkpoint's tensors, and overwrites the floats with their values."""

    def __init__(self, case):
        self.case, self.tensors = case, {}

    def pack(self, module, matrix):
        import packers

        rules = MAKERS[self.case.maker].rules
        rule = next(rule for pattern, rule in rules.items() if re.search(pattern, module))
        if not rule:
            return {"weight": matrix.clone()}
        tensors, values = getattr(packers, rule[0])(matrix.contiguous(), *rule[1], **rule[2])
        assert 0 < (values - matrix).norm() < 0.6 * matrix.norm()
        matrix.copy_(values)
        return tensors

    def add(self, module, tensors):
        self.tensors |= {f"{module}.{name}": values for name, values in tensors.items()}

    def pack_stack(self, module, stack):
        import torch

        each = [self.pack(module, matrix) for matrix in stack]
        return {name: torch.stack([tensors[name] for tensors in each]) for name in each[0]}

    def add_fused(self, name, stack, is_transposed):
        tensors, maker = self.pack_stack(name, stack), self.case.maker
        if "weight" not in tensors:
            return self.add(name, tensors)
        for suffix, values in tensors.items():
            is_upright = maker == "fbgemm" and suffix != "weight" and "down" in name
            if is_transposed and values.dim() == 3 and not is_upright:
                values = values.transpose(1, 2)
            if suffix == "weight" or "modelopt" not in maker:
                suffix = suffix.removeprefix("weight").lstrip("_")
            self.tensors[f"{name}_{suffix}".rstrip("_")] = values

    def add_experts(self, name, stack, floats):
        is_transposed = self.case.model.startswith(TRANSPOSING)
        stack = stack.transpose(1, 2) if is_transposed else stack
        if self.case.experts == "fused":
            return self.add_fused(name, stack, is_transposed)
        module, bias = name.rpartition(".")[0], floats.get(f"{name}_bias")
        half = stack.shape[1] // 2
        picks = (
            [slice(half), slice(half, None)]
            if bias is None
            else [slice(i, None, 2) for i in (0, 1)]
        )
        parts = {PARTS[2]: slice(None)} if "down" in name else dict(zip(PARTS, picks, strict=False))
        for part, rows in parts.items():
            if self.case.experts == "stacks":
                self.add(f"{module}.{part}", self.pack_stack(name, stack[:, rows]))
                continue
            for i, matrix in enumerate(stack[:, rows]):
                own = {} if bias is None else {"bias": bias[i, rows].clone()}
                self.add(f"{module}.{i}.{part}", self.pack(f"{module}.{i}.{part}", matrix) | own)

    def add_all(self, floats):
        for name, values in floats.items():
            is_text = PREFIX.sub("", name).startswith(TEXT_NAMES)
            module = name.removesuffix(".weight")
            if is_text and values.dim() == 2 and name.endswith(".weight"):
                self.add(module, self.pack(module, values))
            elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                self.add_experts(name, values, floats)
            elif self.case.experts == "fused" or not name.endswith("_proj_bias"):
                self.tensors[name] = values


def model_of(case):
    """Transformers cannot tell whether a square stack of Qwen's is transposed."""
    return MODELS[case.model] | ({"moe_intermediate_size": 96} if "vl_moe" in case.model else {})


def write_pair(case, folder):
    import torch
    from safetensors.torch import load_file, save_file

    source = tiny(**model_of(case))
    if case.experts != "modules" and case.model.startswith("qwen"):  # the others are saved so
        source = fused(source)
    floats = {name: values.float() for name, values in load_file(source / WEIGHTS).items()}
    writer = Writer(case)
    with torch.no_grad():
        writer.add_all(floats)
    config = read_config(source) | {"dtype": "float32"}
    edited(source, folder / "unpacked", config)
    edited(source, folder / "packed", config, quantization_config=MAKERS[case.maker].settings)
    for name, tensors in {"unpacked": floats, "packed": writer.tensors}.items():
        tensors = {key: values.contiguous().clone() for key, values in tensors.items()}
        save_file(tensors, folder / name / WEIGHTS, {"format": "pt"})


def pair(name):
    recipe = [
        Path(__file__).with_name(file).read_bytes() for file in ["quantizers.py", "packers.py"]
    ]
    model = model_of(CASES[name])
    return made(f"packed-{name}", (recipe, model), lambda folder: write_pair(CASES[name], folder))


def packed(name):
    return pair(name) / "packed"


def unpacked(name):
    return pair(name) / "unpacked"
