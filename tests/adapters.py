"""Random LoRA adapters, written by PEFT and mlx-lm, and those libraries' logits with them.

Each maker returns a folder in the test cache, which also holds the logits of forward.IDS.
"""

import json
from pathlib import Path

import numpy as np

from checkpoints import made, model_class, older_spelling, read_config, read_safetensors
from forward import IDS

SPREAD = 0.08  # of each factor, so that a product is a fifth of the weights that it changes
PEFT_FILE = "adapter_model.safetensors"


def kept(label, recipe, write):
    return made(f"lora-{label}", (recipe, Path(__file__).read_text()), write)


def expected(adapter):
    return np.load(adapter / "logits.npy")


def peft_adapter(base, seed=0, only=None, also=(), **settings):
    """It adapts the linear modules whose names end with one of `only`, or else all but the head,
    and those that end with one of `also`. `settings` go to LoraConfig."""

    def write(folder):
        import peft
        import torch
        from transformers import AutoConfig

        model = model_class(AutoConfig.from_pretrained(base)).from_pretrained(
            base, dtype=torch.float32, attn_implementation="eager"
        )
        targets = [
            name
            for name, module in model.named_modules()
            if name.endswith(tuple(also))
            or type(module) is torch.nn.Linear
            and (name.endswith(tuple(only)) if only else not name.endswith("lm_head"))
        ]
        usual = {"r": 4, "lora_alpha": 6, "target_modules": targets, "init_lora_weights": False}
        adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
        random = torch.Generator().manual_seed(seed)
        for name, values in adapted.named_parameters():
            noise = torch.randn(values.shape, generator=random) * SPREAD
            if "magnitude" in name:
                values.data *= 1 + noise
            elif values.requires_grad:
                values.data = noise if "lora_" in name else values.data + noise / 4
        adapted.save_pretrained(folder)
        with torch.no_grad():
            logits = getattr(model, "thinker", model)(torch.tensor([IDS])).logits[0]
        np.save(folder / "logits.npy", logits.numpy())

    return kept("peft", (base.parts[-2:], seed, only, also, settings), write)


def mlx_adapter(base, keys=None, layers=2, kind="lora"):
    """As `mlx_lm.lora` leaves it. With no `keys` it adapts every matrix of the last layers."""

    def write(folder):
        import mlx.core as mx
        from mlx.utils import tree_flatten
        from mlx_lm.tuner.utils import linear_to_lora_layers
        from mlx_lm.utils import load_model

        model, _ = load_model(base, model_config=older_spelling(read_config(base)))
        model.set_dtype(mx.float32)
        model.freeze()
        parameters = {"rank": 5, "scale": 1.5, "dropout": 0.0} | ({"keys": keys} if keys else {})
        linear_to_lora_layers(model, layers, parameters, use_dora=kind == "dora")
        mx.random.seed(0)
        tensors = {
            name: mx.random.normal(values.shape) * SPREAD + values * name.endswith(".m")
            for name, values in tree_flatten(model.trainable_parameters())
        }
        model.load_weights(list(tensors.items()), strict=False)
        model.eval()
        folder.mkdir()
        mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
        config = {"fine_tune_type": kind, "num_layers": layers, "lora_parameters": parameters}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        np.save(folder / "logits.npy", np.array(model(mx.array([IDS]))[0]))

    return kept("mlx", (base.name, keys, layers, kind), write)


def tensors_of(adapter):
    from safetensors.numpy import load_file

    return load_file(adapter / PEFT_FILE)


def written(folder, tensors, **config):
    """An adapter in PEFT's form, with no help from PEFT."""
    from safetensors.numpy import save_file

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / PEFT_FILE)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    return folder


def changed(adapter, folder, tensors=None, **changes):
    """A copy with other settings, and with tensors added, or left out where they are None."""
    both = tensors_of(adapter) | (tensors or {})
    config = json.loads((adapter / "adapter_config.json").read_text()) | changes
    return written(folder, {name: it for name, it in both.items() if it is not None}, **config)


def plain_adapter(base, folder, rank, seed=0, experts=False):
    """One for each matrix of a float checkpoint, made where there is no PEFT."""
    random, tensors = np.random.default_rng(seed), {}
    for name, entry in read_safetensors(base / "model.safetensors")[0].items():
        is_matrix = len(entry["shape"]) == 2 and name.endswith(".weight")
        if not is_matrix or (".experts." in name and not experts):
            continue
        module, (rows, columns) = f"base_model.model.{name.removesuffix('.weight')}", entry["shape"]
        shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
        if "embed_tokens" in name:
            shapes = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
        for ending, shape in shapes.items():
            tensors[f"{module}.{ending}"] = np.float32(random.normal(0, SPREAD, shape))
    return written(folder, tensors, r=rank, lora_alpha=rank)
