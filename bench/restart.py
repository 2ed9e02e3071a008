"""Times the first token of a long prompt, cold and then after a restart with a disk cache.

Run it with PYTHONPATH=python INGLE_LIBRARY_FOLDER=build.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import ingle

MODELS = ["shape:qwen3-0.6b", "shape:gemma3-4b", "shape:qwen3.5-4b"]  # dense, sliding, hybrid


def evict(folder: Path) -> int:
    """Has Linux forget the files, so that they come from the disk. Returns their size."""
    os.sync()
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files if hasattr(os, "posix_fadvise") else []:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in files)


def first_token(name: str, options: argparse.Namespace, folder: str) -> tuple[float, int, object]:
    """Its seconds, the tokens that were cached, and the token with its likeliest rivals."""
    prompt = random.Random(0).choices(range(256), k=options.tokens)
    settings = ingle.SamplingParams(max_tokens=1, temperature=0, logprobs=5)
    with ingle.LLM(name, device=options.device, quantize=4, disk_cache=folder) as llm:
        start = time.monotonic()
        reply = llm.generate(prompt, settings)
        return time.monotonic() - start, reply.usage.cached_tokens, reply.logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print("| model | cold s | restarted s | sooner | cached tokens | MB on disk | same answer |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            cold, _, expected = first_token(name, options, folder)
            size = evict(Path(folder))
            warm, cached, answer = first_token(name, options, folder)
        figures = f"{cold:.2f} | {warm:.2f} | {cold / warm:.0f}x | {cached} | {size / 1e6:.0f}"
        print(f"| {name} | {figures} | {'yes' if answer == expected else 'NO'} |", flush=True)


if __name__ == "__main__":
    main()
