"""Tiny GGUF models from llama.cpp's own converter, and checkpoints with the same weights.

The makers return paths in the test cache, which must not be changed.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
import math
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import gguf_files
from checkpoints import edited, made, read_config, tiny
from families import MODELS as FOLDERS
from families import YARN, with_every_expert
from layouts import fused
from vocabularies import llama_cpp_source

GEMMA3 = {"layer_types": None, "num_hidden_layers": 6, "query_pre_attn_scalar": 64}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
LLAMA4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
MINISTRAL3 = {
    "rope_parameters": FOLDERS["ministral3"]["rope_parameters"]
    | {"mscale": 1.0, "mscale_all_dim": 0.5}
}
# What the converter does not store must have the value that its readers assume.
STORABLE = {
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3 | {"rope_parameters": GEMMA3_ROPES},
    "glm": {"head_dim": 32, "rms_norm_eps": 1e-5},
    "glm4_moe_lite-direct": {
        "rope_interleave": True,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "gpt_oss": {"swiglu_limit": 7.0},
    "llama4": LLAMA4,
    "llama4_text": LLAMA4,
    "ministral3": MINISTRAL3,
    "mistral": {"sliding_window": None},
    "mistral3": MINISTRAL3,
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_omni_moe": {"shared_expert_intermediate_size": 0},
}
LEFT_OUT = ["qwen2-late-windows", "qwen3-alternating", "glm46v"]  # the converter lacks them
MODELS = {name: it | STORABLE.get(name, {}) for name, it in FOLDERS.items() if name not in LEFT_OUT}
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # for the types with blocks of 256
# Between them, they have quantized weights in every op and behind every view.
MIXED = [
    "llama-biases", "gemma4_text", "gemma4_text-experts", "glm4v", "glm4_moe_lite", "gpt_oss",
    "llama4_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next",
]  # fmt: skip

NARROW_TYPES = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"]
K_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
CODEBOOK_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
TYPES = NARROW_TYPES + K_TYPES + CODEBOOK_TYPES


def kept(label, recipe, write):
    """A cached folder, which is made anew when the recipe or the code that makes it changes."""
    code = Path(__file__).read_bytes() + Path(gguf_files.__file__).read_bytes()

    def fill(folder):
        folder.mkdir()
        write(folder)

    return made(label, (recipe, hashlib.sha256(code).digest()), fill)


def wide(name):
    """The settings of one of MODELS, with matrices that every type fits. So that rounding
    cannot change the routing, a token takes every expert."""
    settings = MODELS[name] | WIDE
    for key in ["num_experts", "num_local_experts", "n_routed_experts"]:
        settings |= {key: 3} if key in settings and "n_group" not in settings else {}
    settings = with_every_expert(settings)
    for key in ["moe_intermediate_size", "shared_expert_intermediate_size"]:
        settings |= {key: 256} if settings.get(key) else {}
    if settings.get("head_dim") == 32 and "kv_lora_rank" not in settings:  # hidden_size / heads
        settings |= {"num_attention_heads": 8}
    return settings | ({"linear_value_head_dim": 64} if "linear_key_head_dim" in settings else {})


@contextlib.contextmanager
def converter(_own={}):  # noqa: B006
    """The converter needs llama.cpp's gguf package, which is newer than the installed one."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] == "gguf"]
        return {name: sys.modules.pop(name) for name in names}

    installed, source = take_out(), llama_cpp_source()
    sys.modules.update(_own)
    logging.disable(logging.WARNING)
    try:
        with mock.patch.object(sys, "path", [str(source), str(source / "gguf-py"), *sys.path]):
            import convert_hf_to_gguf

            yield convert_hf_to_gguf
    finally:
        logging.disable(logging.NOTSET)
        _own.update(take_out())
        sys.modules.update(installed)


def write_vocabulary(model):
    """A file must have a merge, so the last unused token becomes two NULs."""
    model.get_vocab_base_pre = lambda _: "gpt-2"
    tokens, kinds, pre = model.get_vocab_base()
    model.get_vocab_base = lambda: ([*tokens[:-1], "\u0100\u0100"], [*kinds[:-1], kinds[0]], pre)
    model._set_vocab_gpt2()
    model.gguf_writer.add_token_merges(["\u0100 \u0100"])


def convert(folder, path, *flags):
    """Only the vocabulary is written otherwise than usual: each family expects its real one."""
    with converter() as program:
        from conversion.base import TextModel

        prepare = TextModel.prepare_metadata

        def prepare_with_bytes(self, vocab_only):
            self.set_vocab = lambda: write_vocabulary(self)
            prepare(self, vocab_only)

        words = ["", str(folder), "--outfile", str(path), "--outtype", "f32", "--no-lazy", *flags]
        if read_config(folder)["model_type"].startswith(("qwen3_5", "qwen3_next")):
            words.append("--no-mtp")  # it insists on those layers, which transformers does not make
        with (
            mock.patch.object(TextModel, "prepare_metadata", prepare_with_bytes),
            mock.patch.object(sys, "argv", words),
        ):
            program.main()


def converted(folder, *flags):
    """The file, or the first of the set."""

    def write(draft):
        convert(folder, draft / "model.gguf", *flags)

    return min(kept("gguf", (folder.name, flags), write).iterdir())


def checkpoint(settings):
    """Laid out as the family is published, where the converter counts on that."""
    folder = tiny(**settings)
    return fused(folder) if settings["family"] == "qwen3_vl_moe" else folder


def model(name, *flags):
    return converted(checkpoint(MODELS[name]), *flags)


@functools.cache
def blocks_of(name):
    """Random blocks of a type, whose values have the size of a tiny model's."""
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    random = np.random.default_rng(kind)
    blocks = random.integers(0, 256, (20000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if name == "NVFP4":  # four scales would seldom all fit
        blocks[:, :4] = random.integers(0x0C, 0x14, (len(blocks), 4))
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        sizes = np.sqrt(np.square(values).mean(axis=1))
        return blocks[(sizes > 0.03) & (sizes < 0.15) & (np.abs(values.mean(axis=1)) < sizes / 4)]


def retyped(tensor, name, random):
    """A tensor of the same shape and that type, or None if its blocks do not divide the rows."""
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    block = gguf.GGML_QUANT_SIZES[kind][0]
    if block == 1:
        data = gguf.quantize(tensor.floats(), kind)
    elif tensor.shape[-1] % block == 0:
        data = random.choice(blocks_of(name), math.prod(tensor.shape) // block)
    else:
        return None
    return tensor._replace(kind=kind.value, data=data.tobytes())


def is_quantizable(name, tensor):
    is_spared = any(word in name for word in ["ffn_gate_inp", "conv1d"])
    return name.endswith(".weight") and len(tensor.shape) > 1 and not is_spared


def mixed(folder, types=tuple(TYPES), *flags):
    """The checkpoint's file, with random blocks of each of the types in turn, where it fits."""

    def write(draft):
        file, random = gguf_files.read(converted(folder, *flags)), np.random.default_rng(0)
        turns = itertools.cycle(types)
        for name, tensor in file.tensors.items():
            if is_quantizable(name, tensor):
                tries = (retyped(tensor, next(turns), random) for _ in types)
                file.tensors[name] = next(filter(None, tries), tensor)
        file.write(draft / "model.gguf")

    return kept("gguf-mixed", (folder.name, types, flags), write) / "model.gguf"


def dequantized(folder, file, target, *flags):
    """Copies the checkpoint to `target`, with the matrices of a `file` that was made from it.

    Where each weight went is seen by converting a checkpoint whose weights count upwards.
    """
    from safetensors.torch import load_file, save_file
    from torch import from_numpy

    tensors = load_file(folder / "model.safetensors")
    weights = np.concatenate([it.float().numpy().ravel() for it in tensors.values()])
    assert len(weights) < 2**24

    def save(values, into):
        ends = np.cumsum([it.numel() for it in tensors.values()])
        pieces = zip(tensors.items(), np.split(values, ends[:-1]), strict=True)
        shaped = {name: from_numpy(it.reshape(old.shape).copy()) for (name, old), it in pieces}
        save_file(shaped, edited(folder, into) / "model.safetensors", {"format": "pt"})
        return into

    def write(draft):
        counting = save(np.arange(len(weights), dtype=np.float32), draft / "counting")
        convert(counting, draft / "places.gguf", *flags)

    places = gguf_files.read(kept("gguf-places", (folder.name, flags), write) / "places.gguf")
    for name, tensor in file.tensors.items():
        if is_quantizable(name, tensor):
            weights[places.tensors[name].floats().astype(np.int64).ravel()] = (
                tensor.floats().ravel()
            )
    return save(weights, target)
