"""Times ingle and llama.cpp in turn on the CPU, from the command to the first token about an image.

Each GGUF file has its mmproj file beside it, under the same name with "mmproj-" in front.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import compare
import peer
from peer import BenchError, say

PROMPT = "Describe this image."
Command = list[str | int | Path]


def commands(model: Path, image: Path, ours: compare.Ingle, theirs: Path) -> dict[str, Command]:
    projector = model.with_name(f"mmproj-{model.name}")
    for path in (model, projector, image):
        if not path.is_file():
            raise BenchError(f"there is no file {path}")
    both: Command = ["-m", model, "--image", image, "-n", 1, "-t", ours.threads]
    llama: Command = [theirs, *both, "--mmproj", projector, "-p", PROMPT, "--no-warmup"]
    return {"ingle": [ours.build / "ingle", "run", *both, "--device", "cpu", PROMPT]} | {
        f"llama.cpp, flash attention {flash}": [*llama, "--device", "none", "--flash-attn", flash]
        for flash in peer.FLASH
    }


def measure(runs: dict[str, Command], rounds: int, prefix: list[str]) -> dict[str, float]:
    """The median seconds of each. Only llama.cpp's faster setting goes on after a round."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, command in runs.items():
            start = time.perf_counter()
            peer.run(*prefix, *command)
            seconds[name].append(time.perf_counter() - start)
            say(f"{seconds[name][-1]:.2f} s for {name}")
        best = min(runs.keys() - {"ingle"}, key=seconds.__getitem__)
        runs = {name: runs[name] for name in ("ingle", best)}
    return {name: median(each) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files")
    arguments = compare.parse_arguments(parser)
    ours = compare.open_ingle(arguments)
    theirs = peer.find_or_build(arguments.peer, arguments.cache, "llama-mtmd-cli")
    print("| file | ingle | llama.cpp | share |\n|---|---|---|---|")
    for model in arguments.files:
        runs = commands(model, arguments.image, ours, theirs)
        seconds = measure(runs, arguments.rounds, ours.prefix)
        own = seconds.pop("ingle")
        best = min(seconds.values())
        print(f"| {model.stem} | {own:.1f} s | {best:.1f} s | {own / best:.2f} |")


if __name__ == "__main__":
    compare.run_main(main)
