"""Measures `ingle serve`, which it starts on loopback. What follows `--` is given to ingle."""

import argparse
import os
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import load
import peer
from load import LoadError, Target, Workload
from peer import BenchError, say

SOAK_SAMPLES = 10
SOAK_SLACK = 0.01  # the growth that still counts as flat, in the second half


@dataclass(frozen=True)
class Running:
    target: Target
    pid: int
    log_file: int

    def log(self) -> str:
        return os.pread(self.log_file, os.fstat(self.log_file).st_size, 0).decode(errors="replace")

    def megabytes(self) -> float:
        return int(peer.run("ps", "-o", "rss=", "-p", self.pid)) * 1024 / 1e6

    def metric(self, name: str) -> int:
        with Target(self.target.url.removesuffix("/v1")).open("/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(int(line.split()[-1]) for line in lines if line.startswith(name + "{"))


@contextmanager
def start(command: list[str]) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(LoadError), Target(f"http://127.0.0.1:{port}").open("/health"):
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                text = log.read()[-2000:].decode(errors="replace")
                raise BenchError(f"{shlex.join(command)} failed:\n{text}")
            yield Running(Target(f"http://127.0.0.1:{port}/v1"), process.pid, log.fileno())
        finally:
            process.terminate()


def time_prefix(ingle: list[str], rounds: int) -> None:
    """The second request has the first one's 2,000 tokens, and then 8 of its own."""
    work = Workload(clients=1, requests=2, prompt=2008, shared=2000, output=1)
    with start(ingle) as server:
        pairs = [
            [load.ask(server.target, one) for one in work.make_requests(random.Random(seed))]
            for seed in range(rounds)
        ]
    cold, warm = (median(a.arrivals[0] for a in answers) for answers in zip(*pairs, strict=True))
    print(f"cold {cold:.3f} s, cached {warm:.3f} s: {cold / warm:.0f} times sooner")


def compare(ingle: list[str], program: Path, files: list[Path], threads: int, rounds: int) -> None:
    work = Workload()
    context = (work.prompt + work.output + 256) & ~255
    flags = f"--threads {threads} --threads-batch {threads} --n-gpu-layers 0 --device none"
    flags += f" --parallel {work.clients} --ctx-size {work.clients * context} --cache-ram 0"
    commands = {"ingle": [*ingle, "--device", "cpu", "--threads", str(threads)]}
    for file in files:
        for flash in ("on", "off"):
            own = [str(program), "--model", str(file), "--flash-attn", flash]
            commands[f"llama.cpp, {file.name}, flash attention {flash}"] = own + flags.split()
    rates: dict[str, list[float]] = {name: [] for name in commands}
    for seed in range(rounds):
        for name, command in commands.items():
            with start(command) as server:
                load.measure(server.target, Workload(2, 2, prompt=32, output=4))  # warms it up
                figures = load.measure(server.target, work, seed)
            if figures["output_tokens"] != work.requests * work.output:
                raise BenchError(f"{name} did not give the tokens that were asked for: {figures}")
            rates[name].append(figures["output_tokens_per_second"])
            say(f"{name}: " + ", ".join(f"{key} {value:.1f}" for key, value in figures.items()))
    medians = {name: median(samples) for name, samples in rates.items()}
    for name, rate in medians.items():
        print(f"{name}: {rate:.1f} tokens out a second")
    print(f"{medians.pop('ingle') / max(medians.values()):.2f} times llama.cpp's best")


def soak_once(target: Target, dice: random.Random) -> None:
    """An answer, a hang-up, an embedding or a refusal."""
    work = Workload(1, 1, dice.randrange(1, 120), dice.randrange(1, 60), chat=dice.random() < 0.5)
    [request] = work.make_requests(random.Random(dice.randrange(1000)))
    request |= {"temperature": 1, "n": dice.choice([1, 1, 2]), "stop": ["never"]}
    request |= {"logprobs": True} if work.chat else {"logprobs": 5, "echo": dice.random() < 0.2}
    path = "/chat/completions" if work.chat else "/completions"
    kind = dice.choice(["stream", "stream", "whole", "hang-up", "embedding", "refusal"])
    if kind == "stream":
        load.ask(target, request)
    elif kind == "refusal":
        with suppress(LoadError), target.open(path, request | {"top_p": 2}):
            raise BenchError("a bad request was answered")
    else:
        path = "/embeddings" if kind == "embedding" else path
        request |= {"input": load.WORDS, "stream": kind == "hang-up"}
        with target.open(path, request) as reply:
            reply.read(dice.randrange(2000) if kind == "hang-up" else None)


def soak(ingle: list[str], seconds: float) -> None:
    """Memory rises until the cache is full, so give it a small one."""

    def client(seed: int) -> None:
        dice = random.Random(seed)
        while time.monotonic() < end:
            soak_once(server.target, dice)

    ingle = [*ingle, "--served-model-name", Target.model]  # embeddings must name their model
    with start(ingle) as server, ThreadPoolExecutor(Workload.clients) as pool:
        end = time.monotonic() + seconds
        clients = [pool.submit(client, seed) for seed in range(Workload.clients)]
        sizes = []
        print("seconds  requests  preemptions  resident MB")
        for sample in range(1, SOAK_SAMPLES + 1):
            pause = end - seconds * (1 - sample / SOAK_SAMPLES) - time.monotonic()
            for done in wait(clients, max(0, pause), FIRST_EXCEPTION).done:
                if fault := done.exception():
                    end = 0  # stops the others
                    raise fault
            sizes.append(server.megabytes())
            counts = [server.metric(f"ingle_{name}_total") for name in ("requests", "preemptions")]
            elapsed = seconds * sample / SOAK_SAMPLES
            print(f"{elapsed:7.0f} {counts[0]:9} {counts[1]:12} {sizes[-1]:12.1f}", flush=True)
        for each in clients:
            each.result()
        deadline = time.monotonic() + 10
        while held := server.metric("ingle_cache_pages_used"):
            if time.monotonic() > deadline:
                raise BenchError(f"{held} pages did not come back")
            time.sleep(0.1)
    growth = max(sizes[SOAK_SAMPLES // 2 :]) / max(sizes[: SOAK_SAMPLES // 2]) - 1
    print(f"every page came back; memory grew by {growth:.2%} in the second half")
    if growth > SOAK_SLACK:
        raise BenchError("memory is not flat; was the cache full by half time?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("measure", choices=["prefix", "peer", "soak"])
    add("--build", type=Path, default=Path("build"), help="ingle's (default: build)")
    add("--rounds", type=int, default=3, help="prefix, peer: of which the median is given (3)")
    add("--seconds", type=float, default=600, help="soak: how long (600)")
    add("--llama-server", type=Path, help="peer: llama.cpp's program")
    add("--gguf", type=Path, action="append", help="peer: its copy of the model; may be repeated")
    add("--threads", type=int, help="peer: for both servers")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:split])
    ingle = [str(given.build / "ingle"), "serve", *words[split + 1 :]]
    if given.rounds < 1 or not given.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    if given.measure == "prefix":
        time_prefix(ingle, given.rounds)
    elif given.measure == "soak":
        soak(ingle, given.seconds)
    elif given.llama_server and given.gguf and given.threads:
        compare(ingle, given.llama_server, given.gguf, given.threads, given.rounds)
    else:
        parser.error("peer needs --llama-server, --gguf and --threads")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, LoadError, OSError) as error:
        sys.exit(f"bench: {error}")
