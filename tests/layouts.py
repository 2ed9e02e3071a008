"""Quantized forms of the tiny checkpoints, and float checkpoints with the very same values."""

import re
import tempfile
from pathlib import Path

import numpy as np

from checkpoints import edited, made, older_spelling, read_config

WEIGHTS = "model.safetensors"
PARTS = ["gate_proj", "up_proj", "down_proj"]
PREFIX = re.compile(r"^(thinker\.|language_model\.|model\.)+")
TEXT_NAMES = ("layers.", "embed_tokens", "per_layer_", "norm.", "lm_head")


def derived(label, source, write):
    return made(label, (source.name, Path(__file__).read_bytes()), write)


def text_config(config):
    config = config.get("thinker_config", config)
    return config.get("text_config", config)


def read_floats(folder):
    import mlx.core as mx

    tensors = mx.load(str(folder / WEIGHTS))
    return {name: np.array(values.astype(mx.float32)) for name, values in tensors.items()}


def save(source, folder, tensors, config=None):
    import mlx.core as mx

    edited(source, folder, config)
    arrays = {name: mx.array(values) for name, values in tensors.items()}
    mx.save_safetensors(str(folder / WEIGHTS), arrays, {"format": "pt"})


def respell(config):
    """In place, as published checkpoints have it and as mlx-lm expects it."""
    text = text_config(config)
    kind, rope = text["model_type"], text["rope_parameters"]
    if kind.startswith("gemma4"):
        text.setdefault("hidden_size_per_layer_input", 0)
        heads = list(text.pop("per_layer_config").values())[-1]
        text["global_head_dim"] = heads["head_dim"]
        text["num_global_key_value_heads"] = heads.get("num_key_value_heads")
    elif kind == "gemma3_text":
        text["rope_theta"] = rope["full_attention"]["rope_theta"]
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        del text["rope_parameters"]
    elif kind.startswith("qwen3_5"):
        config["model_type"] = config["model_type"].removesuffix("_text")
    elif kind != "ministral3":
        text |= older_spelling(text)
        if "partial_rotary_factor" in rope:
            text["partial_rotary_factor"] = rope["partial_rotary_factor"]
        del text["rope_parameters"]
    if kind.startswith("qwen3") and "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    if "linear_attention" in text.get("layer_types", []):
        text["full_attention_interval"] = text["layer_types"].index("full_attention") + 1
    if "tie_word_embeddings" in config:
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    if kind == "qwen3_vl_moe_text":
        text["norm_topk_prob"] = True
    if kind.startswith("gemma"):
        config["vocab_size"] = text["vocab_size"]
    return config


def converted(source):
    """At 4 bits, by mlx-lm."""

    def write(folder):
        from mlx_lm import convert

        with tempfile.TemporaryDirectory() as scratch:
            edited(source, Path(scratch), respell(read_config(source)))
            convert(scratch, str(folder), quantize=True)

    return derived("converted", source, write)


def expert_views(tensors, text):
    """{(layer's name, part): [a matrix for each expert]}, as views of the stored arrays."""
    hidden, found = text["hidden_size"], {}
    for name, both in tensors.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)\.weight", name):
            found.setdefault((match[1], match[3]), {})[int(match[2])] = both
        elif name.endswith("experts.gate_up_proj"):
            module = name.removesuffix(".gate_up_proj")
            down = tensors[f"{module}.down_proj"]
            if both.shape[2] != hidden or down.shape[1] != hidden:
                both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
            alternate = text["model_type"] == "gpt_oss"
            halves = (both[:, ::2], both[:, 1::2]) if alternate else np.split(both, 2, axis=1)
            for part, stack in zip(PARTS, [*halves, down], strict=True):
                found[module, part] = dict(enumerate(stack))
    return {key: [each[i] for i in range(len(each))] for key, each in found.items()}


def fused(source):
    """With a layer's experts in two tensors, as Qwen 3.5 is published; or as Qwen3-VL is, which
    transposes them."""

    def write(folder):
        tensors, text = read_floats(source), text_config(read_config(source))
        views = expert_views(tensors, text)
        axes = (0, 2, 1) if text["model_type"] == "qwen3_vl_moe_text" else (0, 1, 2)
        tensors = {name: values for name, values in tensors.items() if ".experts." not in name}
        for module in {module for module, _ in views}:
            gate, up, down = (np.stack(views[module, part]) for part in PARTS)
            for name, stack in {"gate_up_proj": np.hstack([gate, up]), "down_proj": down}.items():
                tensors[f"{module}.{name}"] = np.ascontiguousarray(stack.transpose(axes))
        save(source, folder, tensors)

    return derived("fused", source, write)


def as_mlx_has_them(tensors, text):
    """The language model's tensors by MLX's names, with no prefix. Each is a view of a stored
    array, or a list of views that MLX stacks."""
    tensors = {PREFIX.sub("", name): values for name, values in tensors.items()}
    tensors = {name: values for name, values in tensors.items() if name.startswith(TEXT_NAMES)}
    found = {name: values for name, values in tensors.items() if ".experts." not in name}
    for (module, part), matrices in expert_views(tensors, text).items():
        if text["model_type"] == "gemma4_text":
            module += ".switch_glu"
        elif text["model_type"] not in ["gpt_oss", "llama4_text"]:
            module = module.replace("experts", "switch_mlp")
        found[f"{module}.{part}.weight"] = matrices
    for name, values in tensors.items():
        module = name.rpartition(".")[0]
        if name.endswith(".gate_up_proj_bias"):
            found[f"{module}.gate_proj.bias"] = values[:, ::2]
            found[f"{module}.up_proj.bias"] = values[:, 1::2]
        elif name.endswith(".down_proj_bias"):
            found[f"{module}.down_proj.bias"] = values
        elif name.endswith("kv_b_proj.weight"):
            heads = found.pop(name).reshape(text["num_attention_heads"], -1, values.shape[1])
            keys, values = np.split(heads, [text["qk_nope_head_dim"]], axis=1)
            found[name.replace("kv_b_proj", "embed_q")] = keys.swapaxes(1, 2)
            found[name.replace("kv_b_proj", "unembed_out")] = values
    return found


def laid_out(source):
    """At 4 bits in MLX's layout, for the types without DeltaNet that mlx-lm cannot convert."""

    def write(folder):
        import mlx.core as mx

        config, stored = read_config(source), {}
        prefix = "" if text_config(config) is config else "language_model."
        prefix = f"thinker.{prefix}" if "thinker_config" in config else prefix
        for name, values in as_mlx_has_them(read_floats(source), text_config(config)).items():
            name = prefix + ("" if name.startswith("lm_head") else "model.") + name
            values = stored[name] = mx.array(np.ascontiguousarray(values))
            if name.endswith(".weight") and values.ndim > 1:
                names = [name.replace(".weight", f".{end}") for end in ["scales", "biases"]]
                stored |= zip([name, *names], mx.quantize(values, 64, 4), strict=True)
        save(source, folder, stored, config | {"quantization": {"group_size": 64, "bits": 4}})

    return derived("laid-out", source, write)


def dequantized(source, quantized):
    """`source` in float32, with the values that MLX says `quantized` has."""

    def write(folder):
        import mlx.core as mx

        config, tensors = read_config(source), read_floats(source)
        views = as_mlx_has_them(tensors, text_config(config))
        stored, usual = mx.load(str(quantized / WEIGHTS)), read_config(quantized)["quantization"]
        for module in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
            own = usual.get(module, usual)
            mode, parts = own.get("mode", "affine"), [stored[f"{module}.scales"]]
            if mode == "affine":
                parts = [part.astype(mx.float32) for part in [*parts, stored[f"{module}.biases"]]]
            sizes = {"group_size": own["group_size"], "bits": own["bits"], "dtype": mx.float32}
            values = mx.dequantize(stored[f"{module}.weight"], *parts, mode=mode, **sizes)
            targets = views[PREFIX.sub("", f"{module}.weight")]
            for target, rows in zip(targets, np.array(values), strict=True):
                target[...] = rows
        save(source, folder, tensors)

    return derived(f"dequantized-{source.name}", quantized, write)


def in_blocks(source):
    """gpt-oss as it is published: the experts are mxfp4, and all else is floats."""

    def write(folder):
        import mlx.core as mx

        tensors = read_floats(source)
        for name in [name for name in tensors if name.endswith("_proj")]:
            values = mx.array(np.ascontiguousarray(tensors.pop(name).swapaxes(1, 2)))
            codes, scales = map(np.array, mx.quantize(values, mode="mxfp4"))
            tensors[f"{name}_blocks"] = codes.view(np.uint8).reshape(*scales.shape, 16)
            tensors[f"{name}_scales"] = scales
        settings = {"quantization_config": {"quant_method": "mxfp4"}}
        save(source, folder, tensors, read_config(source) | settings)

    return derived("in-blocks", source, write)


def out_of_blocks(blocks):
    """In floats, by transformers' own reading of the blocks."""

    def write(folder):
        import torch
        from safetensors.torch import load_file
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        tensors, config = load_file(blocks / WEIGHTS), read_config(blocks)
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
            tensors[name] = convert_moe_packed_tensors(*packed, dtype=torch.float32)
        del config["quantization_config"]
        save(blocks, folder, {name: values.numpy() for name, values in tensors.items()}, config)

    return derived("out-of-blocks", blocks, write)
