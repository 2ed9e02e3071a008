"""Times a mixture of experts that is larger than the GPU's memory, and prints Markdown. With
--llama, llama.cpp runs a GGUF file of the same shape and size, of 17 GB, in as much memory."""

import argparse
import json
import tempfile
from pathlib import Path

from peer import PROGRAM, BenchError, find_or_build, run, say
from random_gguf import TYPES, Shape, metadata, write_file

INGLE = Path(__file__).resolve().parent.parent / "build/ingle"
SHAPE = Shape(48, 2048, 768, 32, kv_heads=4)  # of qwen3-30b-a3b, with one expert
EXPERTS, CHOSEN = 128, 8
PROMPT, ANSWER = 4096, 128

ROWS = {
    "decode, even routing": ("decode", f"--routing even -p 0 -n {ANSWER}"),
    "decode, sticky routing": ("decode", f"--routing sticky -p 0 -n {ANSWER}"),
    f"prefill, {PROMPT:,} tokens": ("prefill", f"--routing even -p {PROMPT} -n 0"),
}
LLAMA_WAYS = [
    "--n-cpu-moe 24",
    "--cpu-moe --moe-cache-mib 7800",
    "--cpu-moe --moe-cache-mib 7800 --moe-cache-cpu-share 0.5",
]


def time_ingle(model: str | Path, cap: str, work: str, phase: str, flags: str) -> None:
    words = f"--device cuda --gpu-memory {cap} --json {flags}".split()
    report = json.loads(run(INGLE, "bench", model, *words))
    rate = report.get(f"{phase}_hit_rate", 1)
    print(f"| ingle | {work} | {report[f'{phase}_tps']:,.0f} | {rate:.0%} |", flush=True)


def write_gguf(path: Path) -> None:
    settings = {key.replace("qwen3", "qwen3moe"): it for key, it in metadata(SHAPE).items()}
    settings |= {
        "general.architecture": "qwen3moe",
        "qwen3moe.expert_count": EXPERTS,
        "qwen3moe.expert_used_count": CHOSEN,
        "qwen3moe.expert_feed_forward_length": SHAPE.intermediate,
    }
    tensors: dict[str, tuple[int, ...]] = {"output": (SHAPE.hidden, SHAPE.vocabulary)}
    for name, sizes in SHAPE.tensors().items():
        if name.endswith(("ffn_gate", "ffn_up", "ffn_down")):
            name, sizes = f"{name}_exps", (*sizes, EXPERTS)
        tensors[name] = sizes
    tensors |= {f"blk.{i}.ffn_gate_inp": (SHAPE.hidden, EXPERTS) for i in range(SHAPE.layers)}
    write_file(path, settings, {name: (it, TYPES["Q4_0"]) for name, it in tensors.items()})


def time_llama(program: Path, model: Path, way: str) -> None:
    """The last of its runs counts, so that any cache is full. Its tokens are random."""
    sizes = (
        f"-c {PROMPT + 256} -b {PROMPT} -ub {PROMPT} -npp {PROMPT},{PROMPT} -ntg {ANSWER} -npl 1"
    )
    flags = f"-ngl 99 -fa on -lm none --output-format jsonl {sizes} {way}"
    line = [it for it in run(program, "-m", model, *flags.split()).splitlines() if '"t_pp"' in it]
    report = json.loads(line[-1][line[-1].index("{") :])
    for work, key in [("decode", "speed_tg"), (f"prefill, {PROMPT:,} tokens", "speed_pp")]:
        print(f"| llama.cpp `{way}` | {work} | {report[key]:,.0f} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-memory", default="10GiB", help="ingle's cap")
    parser.add_argument("--llama", type=Path, help="the folder of a llama.cpp built for CUDA")
    settings = parser.parse_args()
    print("| engine | work | tokens a second | hit rate |\n" + "|---" * 4 + "|")
    try:
        for work, row in ROWS.items():
            time_ingle("shape:qwen3-30b-a3b", settings.gpu_memory, work, *row)
        if settings.llama:
            with tempfile.TemporaryDirectory() as folder:
                program = find_or_build(settings.llama, Path(folder), PROGRAM)
                say(f"Writing a model in {folder}")
                write_gguf(model := Path(folder) / "random.gguf")
                for way in LLAMA_WAYS:
                    time_llama(program, model, way)
    except BenchError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
