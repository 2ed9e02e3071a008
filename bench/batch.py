"""Measures `ingle batch`: its throughput beside a saturated `ingle serve` on the same requests, and
its memory on a short and a long file. What follows `--` is given to ingle, and names the model."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import load
import server
from load import LoadError, Workload
from peer import BenchError, say

LEAST_SHARE = 0.95  # of the server's throughput
MEMORY_SLACK = 0.02  # the growth that still counts as none


def run_batch(program: str, flags: list[str], work: Workload, seed: int) -> tuple[float, float]:
    """Tokens out a second, not counting the load; and the peak of resident megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as lines:
            for number, body in enumerate(work.make_requests(random.Random(seed))):
                line = {"custom_id": f"n{number}", "url": "/v1/chat/completions", "body": body}
                print(json.dumps(line), file=lines)
        command = [program, "batch", str(source), "-o", str(target), *flags]
        with Path(folder, "log").open("w+") as log:
            _, status, usage = os.wait4(subprocess.Popen(command, stderr=log).pid, 0)
            log.seek(0)
            said = log.read()
        seconds = re.search(r" in ([\d.]+) s \|", said)
        if status or not seconds:
            raise BenchError(f"ingle batch failed:\n{said[-2000:]}")
        with target.open() as lines:
            bodies = (json.loads(line)["response"]["body"] for line in lines)
            tokens = sum(it.get("usage", {}).get("completion_tokens", 0) for it in bodies)
    if tokens != work.requests * work.output:
        raise BenchError(
            f"ingle batch did not give the tokens that were asked for:\n{said[-2000:]}"
        )
    unit = 1 if sys.platform == "darwin" else 1024
    return tokens / float(seconds[1]), usage.ru_maxrss * unit / 1e6


def compare_throughput(program: str, flags: list[str], work: Workload, rounds: int) -> bool:
    served, batched = [], []
    for seed in range(rounds):
        with server.start([program, "serve", *flags]) as running:
            served.append(load.measure(running.target, work, seed)["output_tokens_per_second"])
        batched.append(run_batch(program, flags, work, seed)[0])
        say(f"server {served[-1]:.1f}, batch {batched[-1]:.1f}")
    share = median(batched) / median(served)
    print(
        f"server {median(served):.1f}, batch {median(batched):.1f} tokens out a second: {share:.1%}"
    )
    return share >= LEAST_SHARE


def compare_memory(program: str, flags: list[str], lines: int) -> bool:
    """Up to 65,536 tokens of earlier prompts stay cached, so the short file must have that many."""
    work = Workload(prompt=8, output=1, chat=True)
    peaks = []
    for count in (lines // 10, lines):
        peaks.append(run_batch(program, flags, replace(work, requests=count), 0)[1])
        print(f"{count} lines: {peaks[-1]:.1f} MB at the peak", flush=True)
    return peaks[1] <= peaks[0] * (1 + MEMORY_SLACK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("measure", choices=["throughput", "memory"])
    add("--build", type=Path, default=Path("build"), help="ingle's (default: build)")
    add("--rounds", type=int, default=3, help="throughput: of which the median is given (3)")
    add("--requests", type=int, default=256, help="throughput: in each round (256)")
    add("--clients", type=int, default=128, help="throughput: more than run at once (128)")
    add("--lines", type=int, default=100_000, help="memory: of the long file (100,000)")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:split])
    if min(given.rounds, given.requests, given.clients, given.lines // 10) < 1:
        parser.error("the numbers must be positive, and --lines at least 10")
    program, flags = str(given.build / "ingle"), words[split + 1 :]
    work = Workload(given.clients, given.requests, prompt=96, output=32, shared=64, chat=True)
    if given.measure == "memory" and not compare_memory(program, flags, given.lines):
        raise BenchError("memory grew with the file")
    if given.measure == "throughput" and not compare_throughput(program, flags, work, given.rounds):
        raise BenchError(f"that is under {LEAST_SHARE:.0%}")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, LoadError, OSError) as error:
        sys.exit(f"bench: {error}")
