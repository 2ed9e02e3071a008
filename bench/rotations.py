"""Folds Hadamard rotations into a Llama's float weights, without changing what it computes."""

import json
import shutil
from pathlib import Path
from typing import Any

from peer import BenchError

# The stream can turn only under an untied head, since the last norm's gains must fold into the head
# and not into the embedding. So "untied" is the control for "stream", which turns the values too.
KINDS = ["none", "values", "untied", "stream"]
READERS = {
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
}


def hadamard(size: int) -> Any:
    """An orthogonal matrix whose items all have one magnitude, after random signs."""
    import torch

    twelve = torch.ones(12, 12)  # Paley's, from the squares modulo 11
    for i in range(11):
        twelve[i + 1] = torch.tensor([-1] + [1 if (j - i) ** 5 % 11 < 2 else -1 for j in range(11)])
    result = torch.ones(1, 1)
    while (left := size // len(result)) > 1:
        if left % (2 if left % 3 else 12):
            raise BenchError(f"no Hadamard matrix of size {size} is at hand")
        result = torch.kron(result, torch.tensor([[1.0, 1], [1, -1]]) if left % 3 else twelve)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(size)) * 2 - 1
    return signs * result / size**0.5


def turn_values(weights: dict[str, Any], layer: str, turn: Any) -> None:
    values, output = f"{layer}self_attn.v_proj", f"{layer}self_attn.o_proj"
    weights[values] = (turn.T @ weights[values].unflatten(0, (-1, len(turn)))).flatten(0, 1)
    weights[output] = (weights[output].unflatten(1, (-1, len(turn))) @ turn).flatten(1)


def turn_readers(weights: dict[str, Any], norm: str, readers: list[str], turn: Any) -> None:
    for name in readers:
        weights[name] = (weights[name] * weights[norm]) @ turn
    weights[norm] = weights[norm].new_ones(len(turn))


def turn_stream(weights: dict[str, Any], layers: list[str], turn: Any) -> None:
    weights["model.embed_tokens"] = weights["model.embed_tokens"] @ turn
    turn_readers(weights, "model.norm", ["lm_head"], turn)
    for layer in layers:
        for norm, readers in READERS.items():
            turn_readers(weights, layer + norm, [layer + name for name in readers], turn)
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            weights[layer + name] = turn.T @ weights[layer + name]


def write(model: Path, folder: Path, kind: str) -> None:
    from safetensors.torch import load_file, save_file

    config = json.loads((model / "config.json").read_text())
    stored = load_file(model / "model.safetensors")
    if config["model_type"] != "llama" or any(name.endswith(".bias") for name in stored):
        raise BenchError("only a Llama without biases can be rotated")
    weights = {name.removesuffix(".weight"): it.float() for name, it in stored.items()}
    layers = [f"model.layers.{i}." for i in range(config["num_hidden_layers"])]
    if kind in ("untied", "stream"):
        weights.setdefault("lm_head", weights["model.embed_tokens"])
        config["tie_word_embeddings"] = False
    if kind in ("values", "stream"):
        size = len(weights[f"{layers[0]}self_attn.v_proj"]) // config["num_key_value_heads"]
        for layer in layers:
            turn_values(weights, layer, hadamard(size))
    if kind == "stream":
        turn_stream(weights, layers, hadamard(config["hidden_size"]))
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{name}.weight": it.bfloat16().contiguous() for name, it in weights.items()}
    save_file(tensors, folder / "model.safetensors")
