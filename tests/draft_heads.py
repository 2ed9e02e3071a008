"""Tiny random draft heads, in the layouts that they are published in, and a way to run them.

drivers/draft_head_driver.c lists the settings.
"""

import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

from checkpoints import SIZES, edited, made, read_config, tiny
from families import MODELS
from support import driver, output

PROMPT = random.Random(0).choices(range(256), k=37)
HIDDEN, VOCAB = SIZES["hidden_size"], SIZES["vocab_size"]
MTP_FAMILIES = ["qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_next"]
MTP_FAMILIES += ["glm4_moe", "glm4_moe_lite", "glm4_moe_lite-direct"]


def kept(label, recipe, write):
    return made(label, (recipe, Path(__file__).read_text()), write)


def text_config(folder):
    config = read_config(folder)
    return config.get("text_config", config)


def drawn(shapes, gain=1.0, seed=0):
    """A vector is a gain."""
    dice = np.random.default_rng(seed)
    return {
        name: np.float32(dice.normal(*((gain, 0.25) if len(shape) == 1 else (0, 0.1)), shape))
        for name, shape in shapes.items()
    }


def write_head(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


# ---- MTP


def mtp_tensors(base):
    """Like the model's last layer with attention, with its values in another order."""
    tensors, dice = load_file(base / "model.safetensors"), np.random.default_rng(0)
    last = max(name.partition("self_attn.")[0] for name in tensors if "self_attn.o_proj" in name)
    is_qwen = read_config(base)["model_type"].startswith("qwen")
    own = "mtp." if is_qwen else f"model.layers.{text_config(base)['num_hidden_layers']}."
    layer = {
        own + "layers.0." * is_qwen + name.removeprefix(last): dice.permutation(
            values.ravel()
        ).reshape(values.shape)
        for name, values in sorted(tensors.items())
        if name.startswith(last)
    }
    names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]
    names = names if is_qwen else ["enorm", "hnorm", "shared_head.norm", "eh_proj"]
    shapes = zip(names, [(HIDDEN,)] * 3 + [(HIDDEN, 2 * HIDDEN)], strict=True)
    return layer | drawn({f"{own}{name}.weight": it for name, it in shapes}, gain=not is_qwen)


def with_mtp(base):
    def write(folder):
        config = read_config(base)
        is_qwen = config["model_type"].startswith("qwen")
        key = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
        config.get("text_config", config)[key] = 1
        edited(base, folder, config)
        tensors = load_file(base / "model.safetensors") | mtp_tensors(base)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return kept("mtp", base.name, write)


def mtp_model(name):
    return with_mtp(tiny(**MODELS[name]))


def mtp_gguf(folder, *flags):
    """By llama.cpp's converter, which keeps its flags in the model's class."""
    import ggufs

    def write(draft):
        draft.mkdir()
        with ggufs.converter() as program:
            kind = program.get_model_class(read_config(folder)["architectures"][0])
        with (
            mock.patch.multiple(kind, no_mtp=False, mtp_only=False),
            mock.patch.object(ggufs, "read_config", lambda _: {"model_type": ""}),  # no --no-mtp
        ):
            ggufs.convert(folder, draft / "model.gguf", *flags)

    return min(kept("gguf-mtp", (folder.name, flags), write).iterdir())


# ---- The others


def layer_shapes(prefix, inputs=HIDDEN, head_norms=False):
    shapes = {"self_attn.q_proj": (128, inputs), "self_attn.o_proj": (HIDDEN, 128)}
    shapes |= {f"self_attn.{it}_proj": (64, inputs) for it in "kv"}
    shapes |= {f"self_attn.{it}_norm": (32,) for it in "qk" * head_norms}
    shapes |= {f"mlp.{it}_proj": (192, HIDDEN) for it in ["gate", "up"]}
    shapes |= {"mlp.down_proj": (HIDDEN, 192)}
    shapes |= {f"{it}_layernorm": (HIDDEN,) for it in ["input", "post_attention"]}
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


LAYER = SIZES | {"head_dim": 32, "rms_norm_eps": 1e-5, "rope_theta": 5e4, "hidden_act": "silu"}
EAGLES = {
    "sglang": {"draft_vocab_size": 192},
    "speculators": {"draft_vocab_size": 256, "norm_before_residual": True, "norm_before_fc": True}
    | {"eagle_aux_hidden_state_layer_ids": [1, 2, 4]},
    "deep": {"draft_vocab_size": VOCAB, "eagle_aux_hidden_state_layer_ids": [0, 3, 5]},
}


def deep_model():
    return tiny(num_hidden_layers=6)


def eagle3(name):
    def write(folder):
        settings, layers = EAGLES[name], 2 if name == "deep" else 1
        layer = LAYER | {"model_type": "llama", "num_hidden_layers": layers}
        first = "midlayer." if name == "sglang" else "layers.0."
        rows = settings["draft_vocab_size"]
        shapes = layer_shapes(first, 2 * HIDDEN) | {f"{first}hidden_norm.weight": (HIDDEN,)}
        shapes |= layer_shapes("layers.1.") if layers > 1 else {}
        shapes |= {"fc.weight": (HIDDEN, 3 * HIDDEN), "norm.weight": (HIDDEN,)}
        shapes |= {"lm_head.weight": (rows, HIDDEN)}
        shapes |= {"input_norm.weight": (3 * HIDDEN,)} if "norm_before_fc" in settings else {}
        tensors = drawn(shapes)
        if rows < VOCAB:
            tokens = sorted(random.Random(0).sample(range(VOCAB), rows))
            tensors["d2t"] = np.int64(tokens) - np.arange(rows)
            tensors["t2d"] = np.isin(np.arange(VOCAB), tokens)
        if name == "sglang":
            config = layer | {"architectures": ["LlamaForCausalLMEagle3"]}
        else:
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        write_head(folder, config | settings, tensors)

    return kept("eagle3", name, write)


def dflash(name):
    def write(folder):
        is_muse = name == "muse"
        shapes = {"norm.weight": (HIDDEN,)}
        shapes |= {"encoder.fc.weight" if is_muse else "fc.weight": (HIDDEN, 2 * HIDDEN)}
        shapes |= {f"{'encoder.output_norm_enc' if is_muse else 'hidden_norm'}.weight": (HIDDEN,)}
        for layer in range(2):
            shapes |= layer_shapes(f"layers.{layer}.", head_norms=True)
        config = LAYER | {"num_hidden_layers": 2, "block_size": 6}
        own = {"mask_token_id": 300, "target_layer_ids": [0, 2]}
        if is_muse:
            config |= own | {"model_type": "muse_glimmer_assistant", "sliding_window": 20}
            config |= {"layer_types": ["sliding_attention", "full_attention"]}
        else:
            config |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}
            config |= {"dflash_config": own | ({"causal": True} if name == "causal" else {})}
        if name == "sliding":
            config |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
        write_head(folder, config, drawn(shapes))

    return kept("dflash", name, write)


def assistant(base):
    def write(folder):
        import torch
        from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

        from checkpoints import mean_and_spread

        text = dict(text_config(base))
        heads = list(text.pop("per_layer_config", {}).values())
        text |= {"hidden_size": 64, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
        text |= {"layer_types": ["sliding_attention", "full_attention"]}
        text |= {"per_layer_config": {"1": heads[-1]}} if heads else {}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
        config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=HIDDEN)
        model, dice = Gemma4AssistantForCausalLM(config), torch.Generator().manual_seed(0)
        for name, values in model.state_dict().items():
            values.normal_(*mean_and_spread("gemma4", name), generator=dice)
        model.save_pretrained(folder)

    return kept("assistant", base.name, write)


def copied(source, folder, **changes):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(read_config(source) | changes))
    return folder


# ---- Running


class Cycle(NamedTuple):
    text: tuple  # that the drafts follow
    drafts: list
    tops: list  # for each draft, {token: log-probability}
    accepted: int


def run(model, ids=PROMPT, **settings):
    """The answer, and its steps that had drafts. With mates, those mean nothing."""
    words = [f"{name}={value}" for name, value in settings.items() if value is not None]
    lines = output(driver("draft_head_driver"), model, *words, stdin=np.int32(ids).tobytes())
    *lines, (_, answer, drafted, accepted) = map(json.loads, lines.splitlines())
    text, count, drafts, cycles = (*ids, *answer), len(ids), [], []
    for kind, first, second in lines:
        if kind == "draft":
            drafts.append((first, dict(second)))
        elif first:
            count = max(count, len(ids) + 1)
            tokens, tops = zip(*drafts[:first], strict=True) if drafts else ((), ())
            cycles.append(Cycle(text[:count], list(tokens), list(tops), second))
            count, drafts = count + 1 + second, []
    if not settings.get("mates"):
        assert drafted == sum(len(it.drafts) for it in cycles)
        assert accepted == sum(it.accepted for it in cycles)
    return answer, cycles


def all_kinds():
    """For each kind a model, and the drafter that it needs."""
    gemma = MODELS["gemma4_text-experts"]
    return {
        "qwen": lambda: (mtp_model("qwen3_5_text"), None),
        "glm": lambda: (mtp_model("glm4_moe_lite"), None),
        "assistant": lambda: (tiny(**gemma), assistant(tiny(**gemma))),
        "eagle3": lambda: (deep_model(), eagle3("speculators")),
        "dflash": lambda: (tiny(**MODELS["qwen3_5_text"]), dflash("muse")),
    }


KINDS = ["qwen", "glm", "assistant", "eagle3", "dflash"]


def assert_like_reference(kind, device, limit, **settings):
    """Compares the drafts that follow the same text. Rounding may give a few other experts."""
    model, draft = all_kinds()[kind]()
    settings = {"draft": draft, "temperature": 3, "tokens": 40} | settings

    def by_text(cycles):
        return {(it.text, *it.drafts[:at]): top for it in cycles for at, top in enumerate(it.tops)}

    _, cycles = run(model, device=device, **settings)
    expected, got = by_text(run(model, **settings)[1]), by_text(cycles)
    errors = [
        max(abs(value - got[key].get(token, value)) for token, value in top.items())
        + (len(top.keys() & got[key].keys()) < 15)
        for key, top in expected.items()
        if key in got
    ]
    print(f"{len(errors)} drafts: errors of {np.median(errors):.2g}, at most {max(errors):.2g}")
    assert len(errors) >= 9 and any(it.accepted for it in cycles)
    assert np.quantile(errors, 0.8) < limit
