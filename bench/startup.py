"""Times `ingle run` from its start to its first text, and weighs its peak memory.

The checkpoint has Qwen3-0.6B's shape, random weights in MLX's 4-bit format and Qwen3's vocabulary,
and lies in a Hugging Face cache of its own. Run this with the Python of the tests' venv.
"""

import argparse
import json
import math
import os
import random
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from random_gguf import SHAPES

ROOT = Path(__file__).resolve().parent.parent
MODEL, COMMIT, SHAPE = "random/qwen3-0.6b-4bit", "0" * 40, SHAPES["qwen3-0.6b"]
GROUP, CODES_IN_WORD, ANSWER_TOKENS, RUNS = 64, 8, 64, 5
QUESTION = "Why is the sky blue? "
MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "token_embd": "embed_tokens",
    "output_norm": "norm",
}
CONFIG = {
    "model_type": "qwen3",
    "num_hidden_layers": SHAPE.layers,
    "hidden_size": SHAPE.hidden,
    "intermediate_size": SHAPE.intermediate,
    "num_attention_heads": SHAPE.heads,
    "num_key_value_heads": SHAPE.kv_heads,
    "head_dim": SHAPE.head_size,
    "vocab_size": SHAPE.vocabulary,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "quantization": {"bits": 4, "group_size": GROUP},
}


def tensors() -> dict[str, tuple[tuple[int, ...], float | None]]:
    """Each one's shape, and the bfloat16 that fills it or None for words of random codes."""
    found: dict[str, tuple[tuple[int, ...], float | None]] = {}
    for name, sizes in SHAPE.tensors().items():
        layer, _, module = name.replace("blk.", "layers.").rpartition(".")
        path = ".".join(filter(None, ["model", layer, MODULES[module]]))
        if len(sizes) == 1:
            found[f"{path}.weight"] = sizes, 1
            continue
        columns, rows = sizes
        found[f"{path}.weight"] = (rows, columns // CODES_IN_WORD), None
        found[f"{path}.scales"] = (rows, columns // GROUP), 1 / 256
        found[f"{path}.biases"] = (rows, columns // GROUP), -7.5 / 256
    return found


def write_weights(path: Path) -> None:
    """A row at a time, since a child's peak memory starts from its parent's."""
    header, end = {}, 0
    for name, (shape, fill) in tensors().items():
        dtype, width = ("U32", 4) if fill is None else ("BF16", 2)
        start, end = end, end + width * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text, source = json.dumps(header).encode(), random.Random(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for (*rows, columns), fill in tensors().values():
            value = b"" if fill is None else struct.pack("<f", fill)[2:]
            for _ in range(math.prod(rows)):
                file.write(value * columns or source.randbytes(4 * columns))
        os.fsync(file.fileno())


def write_checkpoint(cache: Path, template: Path) -> None:
    repository = cache / f"models--{MODEL.replace('/', '--')}"
    folder = repository / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    finder = "import vocabularies; print(vocabularies.vocabulary('qwen3'))"
    vocabulary = subprocess.check_output([sys.executable, "-c", finder], cwd=ROOT / "tests")
    shutil.copy(Path(vocabulary.decode().splitlines()[-1]) / "tokenizer.json", folder)
    shutil.copy(template, folder / "chat_template.jinja")
    write_weights(folder / "model.safetensors")


@dataclass
class Run:
    first_text_seconds: float
    peak_bytes: int
    prompt_tokens: int
    answer_tokens: int


def run(ingle: Path, prompt: str) -> Run:
    flags = f"--model {MODEL} --device cpu --no-think --seed 0 --max-tokens {ANSWER_TOKENS}"
    command, pipe = [str(ingle), "run", prompt, *flags.split()], subprocess.PIPE
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as process:
        assert process.stdout and process.stderr
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        notes = process.stderr.read().decode()
        _, process.returncode, usage = os.wait4(process.pid, 0)
    counts = re.search(r"prompt (\d+) token.*answer (\d+) token", notes)
    if process.returncode or not counts:
        sys.exit(f"ingle run failed: {notes}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(seconds, usage.ru_maxrss * unit, int(counts[1]), int(counts[2]))


def report(runs: list[Run], weight_bytes: int, token_bytes: int) -> None:
    worst = max(runs, key=lambda each: each.peak_bytes)
    cache_bytes = (worst.prompt_tokens + worst.answer_tokens) * token_bytes
    seconds = statistics.median(each.first_text_seconds for each in runs)
    print(
        f"{worst.prompt_tokens} + {worst.answer_tokens} tokens: first text after {seconds:.2f} s; "
        f"peak {worst.peak_bytes / 1e6:.0f} MB = weights {weight_bytes / 1e6:.0f} + cache "
        f"{cache_bytes / 1e6:.0f} + {(worst.peak_bytes - weight_bytes - cache_bytes) / 1e6:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ingle", type=Path, default=ROOT / "build/ingle")
    parser.add_argument("--template", type=Path, default=ROOT / "tests/templates/reasoner.jinja")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        write_checkpoint(Path(cache), settings.template)
        os.environ.update(HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
        inspect = [settings.ingle, "inspect", MODEL, "--device", "cpu", "--json"]
        info = json.loads(subprocess.check_output(inspect))
        sizes = info["weight_bytes"], info["cache_bytes_per_token"]
        report([run(settings.ingle, QUESTION) for _ in range(RUNS)], *sizes)
        report([run(settings.ingle, QUESTION * 330)], *sizes)


if __name__ == "__main__":
    main()
