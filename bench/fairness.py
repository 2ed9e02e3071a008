"""Measures over HTTP what one key's crowd of requests costs another key, and what keys and fairness
cost in throughput. It starts `ingle serve` on loopback, with keys of its own in a temporary folder.
What follows `--` is given to ingle."""

import argparse
import json
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from statistics import median

import load
import peer
from load import Exchange, LoadError, Target, Workload
from peer import BenchError, say
from server import Running, start

SHORT = Workload(clients=1, requests=1, prompt=8, output=1)
KEYS = 4
# They are never reached, but are checked for each request.
LIMITS = ["--requests-per-minute", "1000M", "--tokens-per-day", "1000000M"]


def metric(target: Target, name: str) -> float:
    with replace(target, url=target.url.removesuffix("/v1")).open("/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def first_token(target: Target, dice: random.Random) -> float:
    return load.ask(target, next(SHORT.make_requests(dice))).arrivals[0]


@contextmanager
def crowd(target: Target, work: Workload, dice: random.Random) -> Iterator[None]:
    """Requests that all wait at once, and are hung up on at the end."""
    with ExitStack() as stack:
        for request in work.make_requests(dice):
            exchange = Exchange(target, request)
            line = socket.create_connection(("127.0.0.1", exchange.place.port or 80))
            stack.enter_context(line).sendall(exchange.message)
        yield


def last_two_steps(server: Running, moment: float) -> float:
    """The seconds of those that had ended by then."""
    lines = map(json.loads, server.log().split("\n")[:-1])
    steps = [line for line in lines if line["message"] == "step"]
    ended = [it for it in steps if datetime.fromisoformat(it["time"]).timestamp() <= moment]
    return sum(float(it["ms"]) for it in ended[-2:]) / 1000


def time_first_token(ingle: list[str], keys: list[str], work: Workload, probes: int) -> None:
    dice = random.Random(0)
    with start([*ingle, "--keys", "--log-level", "debug", "--log-format", "json"]) as server:
        many, one = (replace(server.target, key=key) for key in keys[:2])
        first_token(one, dice)  # warms it up
        idle = median(first_token(one, dice) for _ in range(probes))
        print(f"idle: {idle * 1000:.1f} ms\nqueued  first token ms  two steps ms  bound ms")
        shares = []
        with crowd(many, work, dice):
            while metric(many, "ingle_key_requests_total") < work.requests:
                time.sleep(0.01)
            for _ in range(probes):
                time.sleep(dice.uniform(0.1, 0.5))  # to come at any point of a step
                queued = metric(many, "ingle_key_requests_under_way")
                if queued < work.requests / 2:
                    raise BenchError("the crowd ended too soon; give it a larger --output")
                seconds, came = first_token(one, dice), time.time()
                time.sleep(0.05)  # for the log's thread
                steps = last_two_steps(server, came)
                bound = 3 * idle + steps
                shares.append(seconds / bound)
                row = f"{queued:6.0f} {seconds * 1000:15.1f} {steps * 1000:13.1f}"
                print(f"{row} {bound * 1000:9.1f}", flush=True)
    print(
        f"of three idle times and two steps, the first token took {median(shares):.0%} in the "
        f"median and {max(shares):.0%} at worst"
    )
    if max(shares) > 1:
        raise BenchError("the short request waited too long")


def throughput(ingle: list[str], keys: list[str], work: Workload, seed: int) -> float:
    """The clients and the same requests are divided between the keys, if there are any."""
    requests = list(work.make_requests(random.Random(seed)))
    with start([*ingle, "--keys"] if keys else ingle) as server, ThreadPoolExecutor(KEYS) as pool:
        targets = [
            replace(server.target, key=keys[i % len(keys)] if keys else None) for i in range(KEYS)
        ]
        load.measure(targets[0], Workload(2, 2, prompt=32, output=4))  # warms it up
        parts = [
            pool.submit(load.ask_all, target, work.clients // KEYS, requests[i::KEYS])
            for i, target in enumerate(targets)
        ]
        results = [part.result() for part in parts]
    seconds = max(end for _, _, end in results) - min(began for _, began, _ in results)
    return sum(it.output_tokens for answers, _, _ in results for it in answers) / seconds


def time_cost(ingle: list[str], keys: list[str], work: Workload, rounds: int) -> None:
    setups = {"no keys": [], "one key": keys[:1], f"{KEYS} keys": keys}
    rates: dict[str, list[float]] = {name: [] for name in setups}
    for seed in range(rounds):
        for name, used in setups.items():
            rates[name].append(throughput(ingle, used, work, seed))
            say(f"{name}: {rates[name][-1]:.1f}")
    for name, samples in rates.items():
        print(
            f"{name}: {median(samples):.1f} tokens out a second ({min(samples):.1f} to "
            f"{max(samples):.1f}), {median(samples) / median(rates['no keys']):.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("measure", choices=["first-token", "cost"])
    add("--build", type=Path, default=Path("build"), help="ingle's (default: build)")
    add("--rounds", type=int, default=5, help="of which the median is given (5)")
    add("--requests", type=int, help="first-token: in the crowd (200); cost: in all (16)")
    add("--clients", type=int, default=16, help=f"cost: a multiple of {KEYS} (16)")
    add("--prompt", type=int, default=128, help="tokens in each (128)")
    add("--output", type=int, default=64, help="tokens of each answer (64)")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:split])
    if given.rounds < 1 or given.clients < 1 or given.clients % KEYS:
        parser.error(f"--rounds must be positive, and --clients a multiple of {KEYS}")
    program = str(given.build / "ingle")
    ingle = [program, "serve", *words[split + 1 :]]
    requests = given.requests or (16 if given.measure == "cost" else 200)
    work = Workload(given.clients, requests, given.prompt, given.output)
    with tempfile.TemporaryDirectory() as home:
        os.environ["INGLE_HOME"] = home
        keys = [peer.run(program, "keys", "create", f"k{i}", *LIMITS).strip() for i in range(KEYS)]
        measure = time_cost if given.measure == "cost" else time_first_token
        measure(ingle, keys, work, given.rounds)


if __name__ == "__main__":
    try:
        main()
    except (BenchError, LoadError, OSError) as error:
        sys.exit(f"bench: {error}")
