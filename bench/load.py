"""Loads any OpenAI server with streamed requests, and reports its speed. Each client sends its next
request as soon as the last has ended."""

import argparse
import asyncio
import functools
import io
import json
import random
import ssl
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from http.client import HTTPException, HTTPResponse
from itertools import accumulate, pairwise, repeat
from types import SimpleNamespace
from typing import Any

Json = dict[str, Any]

TOKEN_IDS = range(1000, 20000)  # ordinary tokens, in the usual vocabularies
# Each is one token in those, after a space.
WORDS = "the of and to in is that for it as was with be by on not he this are or his from at but"
SILENCE_SECONDS = 600

# Each of these reads the system's certificates, which takes tens of milliseconds.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
tls = functools.cache(ssl.create_default_context)


class LoadError(Exception):
    pass


@dataclass(frozen=True)
class Target:
    url: str  # ends in /v1
    model: str = "any"
    key: str | None = None

    def locate(self, path: str) -> str:
        return self.url.rstrip("/") + path

    def headers(self) -> dict[str, str]:
        secret = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return {"Content-Type": "application/json"} | secret

    def encode(self, body: Json) -> bytes:
        return json.dumps({"model": self.model} | body).encode()

    @contextmanager
    def open(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        url, data = self.locate(path), None if body is None else self.encode(body)
        try:
            with DIRECT.open(
                urllib.request.Request(url, data, self.headers()), None, SILENCE_SECONDS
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


class Exchange(asyncio.Protocol):
    """A request, and its reply's bytes with their times. To parse those as they come would take
    longer than a GPU takes to make them."""

    def __init__(self, target: Target, request: Json):
        self.url = target.locate("/chat/completions" if "messages" in request else "/completions")
        self.place = urllib.parse.urlsplit(self.url)
        body = target.encode(request | {"stream": True, "stream_options": {"include_usage": True}})
        headers = {"Host": self.place.netloc, "Content-Length": len(body), "Connection": "close"}
        lines = "".join(f"{name}: {it}\r\n" for name, it in (headers | target.headers()).items())
        self.message = f"POST {self.place.path} HTTP/1.1\r\n{lines}\r\n".encode() + body
        self.pieces: list[tuple[float, bytes]] = []

    async def run(self) -> None:
        loop, secure = asyncio.get_running_loop(), self.place.scheme == "https"
        self.closed, self.start = asyncio.Event(), time.perf_counter()
        try:
            port = self.place.port or (443 if secure else 80)
            link, _ = await loop.create_connection(
                lambda: self, self.place.hostname or "", port, ssl=tls() if secure else None
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"{self.url}: {error}") from error
        link.write(self.message)
        while not self.closed.is_set():
            heard = len(self.pieces)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.closed.wait(), SILENCE_SECONDS)
            if len(self.pieces) == heard:
                link.abort()
                raise LoadError(f"{self.url} stopped answering")

    def data_received(self, data: bytes) -> None:
        self.pieces.append((time.perf_counter() - self.start, data))

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()

    def answer(self) -> Answer:
        ends = list(accumulate(len(data) for _, data in self.pieces))
        stream = io.BytesIO(b"".join(data for _, data in self.pieces))
        socket: Any = SimpleNamespace(makefile=lambda _: io.BufferedReader(stream))
        reply = HTTPResponse(socket)
        source, arrivals, usage = reply.fp, [], None
        reply.begin()
        if reply.status != 200:
            text = reply.read(500).decode(errors="replace")
            raise LoadError(f"{self.url} gave {reply.status}: {text}")
        for line in reply:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise LoadError(f"a stream failed: {chunk['error']}")
            if any(map(has_output, chunk.get("choices") or [])):
                arrivals.append(self.pieces[bisect_left(ends, source.tell())][0])
            usage = chunk.get("usage") or usage
        if not usage:
            raise LoadError("a stream ended without its usage, so its tokens cannot be counted")
        return Answer(
            arrivals or [self.pieces[-1][0]],
            usage["prompt_tokens"],
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            usage["completion_tokens"],
        )


def ask_all(
    target: Target, clients: int, requests: list[Json]
) -> tuple[list[Answer], float, float]:
    """The answers, and when the first began and the last ended."""
    exchanges = [Exchange(target, request) for request in requests]
    waiting = iter(exchanges)

    async def client() -> None:
        for exchange in waiting:
            await exchange.run()

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    start = time.monotonic()
    asyncio.run(crowd())
    end = time.monotonic()
    try:
        return [exchange.answer() for exchange in exchanges], start, end
    except (HTTPException, ValueError) as error:
        raise LoadError(f"{target.url} gave a broken reply: {error!r}") from error


def ask(target: Target, request: Json) -> Answer:
    return ask_all(target, 1, [request])[0][0]


@dataclass(frozen=True)
class Workload:
    clients: int = 16
    requests: int = 16
    prompt: int = 256
    output: int = 128
    shared: int = 0
    chat: bool = False
    temperature: float = 0
    top_p: float = 1
    schema: Json | None = None
    processes: int = 1  # among which the clients are shared

    def make_requests(self, dice: random.Random) -> Iterator[Json]:
        units: list[Any] = WORDS.split() if self.chat else list(TOKEN_IDS)
        prefix = dice.choices(units, k=self.shared)
        settings: Json = {"max_tokens": self.output, "ignore_eos": True}
        settings |= {"temperature": self.temperature, "top_p": self.top_p}
        if self.schema:
            form = {"name": "answer", "schema": self.schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": form}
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


def time_answers(
    target: Target, work: Workload, requests: list[Json]
) -> tuple[list[Answer], float]:
    count = min(work.processes, work.clients)
    clients = [len(range(i, work.clients, count)) for i in range(count)]
    shares: list[list[Json]] = [[] for _ in clients]
    for index, request in enumerate(requests):
        shares[index % work.clients % count].append(request)
    with ProcessPoolExecutor(count) as pool:
        list(pool.map(time.sleep, [0.05] * count))  # starts them
        answers, starts, ends = zip(
            *pool.map(ask_all, repeat(target), clients, shares), strict=True
        )
    return sum(answers, []), max(ends) - min(starts)


def measure(target: Target, work: Workload, seed: int | None = None) -> dict[str, float]:
    requests = list(work.make_requests(random.Random(seed)))
    answers, seconds = time_answers(target, work, requests)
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
    add("--temperature", type=float, default=0, help="default: 0")
    add("--top-p", type=float, default=1, help="default: 1")
    add("--schema", type=json.loads, help="a JSON Schema for every answer")
    add("--processes", type=int, default=1, help="to share the clients among (default: 1)")
    add("--seed", type=int, help="of the prompts (default: new ones, which no cache holds)")
    given = parser.parse_args()
    requests = given.clients if given.requests is None else given.requests
    if min(given.clients, requests, given.prompt, given.output, given.processes) < 1:
        parser.error("--clients, --requests, --prompt, --output and --processes must be positive")
    if not 0 <= given.shared <= given.prompt:
        parser.error("--shared must be from 0 to --prompt")
    if not given.url.startswith(("http://", "https://")):
        parser.error("the URL must start with http:// or https://")
    if not given.model:
        with Target(given.url, key=given.api_key).open("/models") as reply:
            given.model = json.load(reply)["data"][0]["id"]
    given.requests = requests
    work = Workload(**{field.name: getattr(given, field.name) for field in fields(Workload)})
    figures = measure(Target(given.url, given.model, given.api_key), work, given.seed)
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        sys.exit(f"load: {error}")
