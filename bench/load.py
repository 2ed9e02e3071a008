"""Loads any OpenAI server with streamed requests, and reports its speed. Each client sends its next
request as soon as the last has ended."""

import argparse
import json
import random
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from itertools import pairwise
from typing import Any

Json = dict[str, Any]

TOKEN_IDS = range(1000, 20000)  # ordinary tokens, in the usual vocabularies
# Each is one token in those, after a space.
WORDS = "the of and to in is that for it as was with be by on not he this are or his from at but"
SILENCE_SECONDS = 600


class LoadError(Exception):
    pass


@dataclass(frozen=True)
class Target:
    url: str  # ends in /v1
    model: str = "any"
    key: str | None = None

    @contextmanager
    def open(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        url = self.url.rstrip("/") + path
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = None if body is None else json.dumps({"model": self.model} | body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(
                urllib.request.Request(url, data, headers), None, SILENCE_SECONDS
            ) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            with error:
                text = error.read(500).decode(errors="replace")
            raise LoadError(f"{url} gave {error.code}: {text}") from error
        except (OSError, HTTPException, ValueError) as error:
            raise LoadError(f"{url}: {error}") from error


@dataclass
class Answer:
    arrivals: list[float]  # seconds from the request to each piece of text; never empty
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def has_output(choice: Json) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(v for name, v in delta.items() if name != "role"))


def ask(target: Target, request: Json) -> Answer:
    path = "/chat/completions" if "messages" in request else "/completions"
    body = request | {"stream": True, "stream_options": {"include_usage": True}}
    start, arrivals, usage = time.perf_counter(), [], None
    with target.open(path, body) as reply:
        for line in reply:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise LoadError(f"a stream failed: {chunk['error']}")
            if any(map(has_output, chunk.get("choices") or [])):
                arrivals.append(time.perf_counter() - start)
            usage = chunk.get("usage") or usage
    if not usage:
        raise LoadError("a stream ended without its usage, so its tokens cannot be counted")
    return Answer(
        arrivals or [time.perf_counter() - start],
        usage["prompt_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        usage["completion_tokens"],
    )


@dataclass(frozen=True)
class Workload:
    clients: int = 16
    requests: int = 16
    prompt: int = 256
    output: int = 128
    shared: int = 0
    chat: bool = False

    def make_requests(self, dice: random.Random) -> Iterator[Json]:
        units: list[Any] = WORDS.split() if self.chat else list(TOKEN_IDS)
        prefix = dice.choices(units, k=self.shared)
        settings = {"max_tokens": self.output, "temperature": 0, "ignore_eos": True}
        for _ in range(self.requests):
            prompt = prefix + dice.choices(units, k=self.prompt - self.shared)
            if self.chat:
                yield settings | {"messages": [{"role": "user", "content": " ".join(prompt)}]}
            else:
                yield settings | {"prompt": prompt}


def percentiles_ms(name: str, seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    ranks = (50, 99) if ordered else ()
    return {f"{name}_p{p}_ms": 1000 * ordered[(len(ordered) * p - 1) // 100] for p in ranks}


def measure(target: Target, work: Workload, seed: int | None = None) -> dict[str, float]:
    requests = list(work.make_requests(random.Random(seed)))
    start = time.perf_counter()
    with ThreadPoolExecutor(work.clients) as pool:
        answers = list(pool.map(lambda request: ask(target, request), requests))
    seconds = time.perf_counter() - start
    output = sum(answer.output_tokens for answer in answers)
    gaps = [later - first for answer in answers for first, later in pairwise(answer.arrivals)]
    return {
        "requests": len(answers),
        "seconds": seconds,
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "cached_tokens": sum(answer.cached_tokens for answer in answers),
        "output_tokens": output,
        "output_tokens_per_second": output / seconds,
        **percentiles_ms("first_token", [answer.arrivals[0] for answer in answers]),
        **percentiles_ms("between_tokens", gaps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url", help="the base URL, such as http://127.0.0.1:8000/v1")
    add("--model", help="default: the first that the server lists")
    add("--api-key")
    add("--clients", type=int, default=Workload.clients, help="default: %(default)s")
    add("--requests", type=int, help="in all (default: one for each client)")
    add("--prompt", type=int, default=Workload.prompt, help="tokens in (default: %(default)s)")
    add("--output", type=int, default=Workload.output, help="tokens out (default: %(default)s)")
    add("--shared", type=int, default=0, help="tokens that start every prompt (default: 0)")
    add("--chat", action="store_true", help="send words as chat messages, and not token ids")
    add("--seed", type=int, help="of the prompts (default: new ones, which no cache holds)")
    given = parser.parse_args()
    requests = given.clients if given.requests is None else given.requests
    if min(given.clients, requests, given.prompt, given.output) < 1:
        parser.error("--clients, --requests, --prompt and --output must be at least 1")
    if not 0 <= given.shared <= given.prompt:
        parser.error("--shared must be from 0 to --prompt")
    if not given.url.startswith(("http://", "https://")):
        parser.error("the URL must start with http:// or https://")
    if not given.model:
        with Target(given.url, key=given.api_key).open("/models") as reply:
            given.model = json.load(reply)["data"][0]["id"]
    work = Workload(given.clients, requests, given.prompt, given.output, given.shared, given.chat)
    figures = measure(Target(given.url, given.model, given.api_key), work, given.seed)
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        sys.exit(f"load: {error}")
