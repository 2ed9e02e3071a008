"""Times `ingle quantize` on a checkpoint of Qwen3-0.6B's shape that has random weights.

Run it with the Python of the tests' venv.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import peer
import report
from peer import BenchError

HIDDEN, INNER, HEAD, HEADS, KV_HEADS, VOCABULARY = 1024, 3072, 128, 16, 8, 151936
LAYER = {
    "input_layernorm": [HIDDEN],
    "self_attn.q_proj": [HEADS * HEAD, HIDDEN],
    "self_attn.k_proj": [KV_HEADS * HEAD, HIDDEN],
    "self_attn.v_proj": [KV_HEADS * HEAD, HIDDEN],
    "self_attn.q_norm": [HEAD],
    "self_attn.k_norm": [HEAD],
    "self_attn.o_proj": [HIDDEN, HEADS * HEAD],
    "post_attention_layernorm": [HIDDEN],
    "mlp.gate_proj": [INNER, HIDDEN],
    "mlp.up_proj": [INNER, HIDDEN],
    "mlp.down_proj": [HIDDEN, INNER],
}


def write_model(folder: Path, layers: int, tokenizer: Path) -> None:
    import torch
    from safetensors.torch import save_file

    shapes = {"embed_tokens": [VOCABULARY, HIDDEN], "norm": [HIDDEN]}
    shapes |= {f"layers.{i}.{name}": it for i in range(layers) for name, it in LAYER.items()}
    torch.manual_seed(0)
    tensors = {
        f"model.{name}.weight": (torch.randn(it) / 50 if it[1:] else torch.ones(it)).bfloat16()
        for name, it in shapes.items()
    }
    config = {
        "model_type": "qwen3",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "head_dim": HEAD,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    shutil.copyfile(tokenizer / "tokenizer.json", folder / "tokenizer.json")
    (folder / "config.json").write_text(json.dumps(config))


def measure(*command: str | Path) -> dict[str, str]:
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise BenchError("ingle quantize failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": f"{time.monotonic() - start:.1f}",
        "CPU seconds": f"{usage.ru_utime + usage.ru_stime:.1f}",
        "peak memory": f"{peak / 1e6:.0f} MB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="to calibrate on")
    add("--tokens", type=int, default=32000, help="of it")
    add("--layers", type=int, default=28)
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model that lends one")
    add("--build", type=Path, default=Path("build"), help="ingle's, which also takes the models")
    given = parser.parse_args()
    ingle, model = given.build.resolve() / "ingle", given.build / f"bench/random-{given.layers}"
    if not (model / "config.json").exists():
        write_model(model, given.layers, Path(peer.run(ingle, "pull", given.tokenizer).strip()))
        # A child's peak memory starts at its parent's.
        os.execv(sys.executable, [sys.executable, *sys.argv])
    command: list[str | Path] = [ingle, "quantize", model, "-o", f"{model}-out", "--force"]
    calibrated = [*command, "--calibration", given.text, "--calibration-tokens", str(given.tokens)]
    rows = [
        {"calibration": "none"} | measure(*command),
        {"calibration": f"{given.tokens:,} tokens"} | measure(*calibrated),
    ]
    print(report.table(rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
