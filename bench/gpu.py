"""Times ingle on a GPU, and prints each row's share of the card's limits as Markdown."""

import argparse
import fnmatch
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import random_llama

INGLE = Path(__file__).resolve().parent.parent / "build/ingle"
GGUF = "llama-3.1-8b in "  # a file of random blocks, of up to 9 GB, in the temporary folder


class Row(NamedTuple):
    shape: str
    work: str
    flags: str


def decode(shape: str, work: str = "decode", flags: str = "") -> Row:
    return Row(shape, work, f"-p 0 -n 128 {flags}")


def prefill(shape: str) -> Row:
    return Row(shape, "prefill, 4,096 tokens", "-p 4096 -n 0")


ROWS = [
    decode("llama-3.1-8b"),
    decode("llama-3.1-8b", "decode at depth 16,384", "-d 16384"),
    decode("llama-3.1-8b", "decode at depth 16,384, int8 cache", "-d 16384 --kv-cache-dtype int8"),
    decode("llama-3.1-8b", "4 sequences", "-b 4"),
    decode("llama-3.1-8b", "8 sequences", "-b 8"),
    decode("llama-3.1-8b", "32 sequences at depth 256", "-b 32 -d 256"),
    decode("llama-3.1-8b", "128 sequences at depth 256", "-b 128 -d 256"),
    prefill("llama-3.1-8b"),
    Row("llama-3.1-8b", "prefill in fp8, 4,096 tokens", "-p 4096 -n 0 --quantize fp8"),
    decode("llama-3.1-8b", "decode at 8 bits", "--quantize 8"),
    decode("llama-3.1-8b:bf16"),
    decode("llama-3.2-1b"),
    decode("qwen3-30b-a3b", "32 sequences at depth 256", "-b 32 -d 256"),
    *(
        row(shape)
        for shape in ["qwen3-30b-a3b", "glm-4.7-flash", "gpt-oss-20b", "qwen3.5-4b", "gemma3-4b"]
        for row in (decode, prefill)
    ),
    *(
        row(f"{GGUF}{mixture}")
        for mixture in ["Q4_K_M", "Q4_0", "Q8_0", "IQ4_XS", "IQ3_XXS", "F8_E4M3"]
        for row in (decode, prefill)
    ),
    decode(f"{GGUF}Q4_K_M", "32 sequences at depth 256", "-b 32 -d 256"),
]


def model_of(row: Row, folder: Path) -> str:
    """The folder keeps only the last file that was asked for."""
    if not row.shape.startswith(GGUF):
        return f"shape:{row.shape}"
    path = folder / f"{row.shape.removeprefix(GGUF)}.gguf"
    if not path.exists():
        for other in folder.iterdir():
            other.unlink()
        random_llama.write(path, path.stem)
    return str(path)


def bench(row: Row, model: str, device: str, *flags: str) -> Any:
    command = [str(INGLE), "bench", model, "--device", device, "--json"]
    done = subprocess.run(
        [*command, *row.flags.split(), *flags], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def measure(row: Row, model: str, device: str, bandwidth: float, peak: float) -> str:
    """Profiling slows a card down, so a second run counts the bytes and operations."""
    phase = "prefill" if row.work.startswith("prefill") else "decode"
    rate = bench(row, model, device)[f"{phase}_tps"]
    counted = bench(row, model, device, "--profile", "--repeat", "1")
    tokens = counted["repetitions"][0][f"{phase}_tokens"]
    memory, arithmetic = (
        sum(kind[key] for kind in counted[f"{phase}_profile"]) / tokens * rate / 1e12 / limit
        for key, limit in [("bytes", bandwidth), ("operations", peak)]
    )
    return f"| {row.shape} | {row.work} | {rate:,.0f} | {memory:.0%} | {arithmetic:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="?", default="*", help="a pattern, such as 'llama*'")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bandwidth", type=float, default=3.1, help="TB/s; by default an H100's")
    parser.add_argument("--peak", type=float, default=780, help="TFLOP/s in 16 bits; likewise")
    settings = parser.parse_args()
    print("| shape | work | tokens a second | of bandwidth | of arithmetic |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for row in ROWS:
            if fnmatch.fnmatch(row.shape, settings.shapes):
                model = model_of(row, Path(folder))
                line = measure(row, model, settings.device, settings.bandwidth, settings.peak)
                print(line, flush=True)


if __name__ == "__main__":
    main()
