"""Measures `ingle serve` on a GPU under many streaming clients, and prints a line of JSON for each
load. It needs no model and no network: weights, prompts and the vocabulary are random. What follows
`--` is given to ingle."""

import argparse
import fnmatch
import json
import os
import random
import string
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import chart
import load
import server
from load import Json, LoadError, Workload
from peer import BenchError

VOCABULARY_SIZE = 128256  # Llama 3's
# Kinds of token: how many, and their characters. Words of Latin letters take the rest.
KINDS = [(1000, string.digits), (8000, string.punctuation + '\n\n "'), (20000, "абвгдеиклмнопрст")]

PERSON = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "manager", "designer"]},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 120},
}
ITEM = {
    "type": "object",
    "properties": PERSON,
    "required": [*PERSON],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 20}  # longer than any answer


class Row(NamedTuple):
    name: str
    shape: str
    work: Workload


def sampled(clients: int, prompt: int, output: int, each: int) -> Workload:
    return Workload(clients, clients * each, prompt, output, temperature=0.7, top_p=0.9)


SMALL, LARGE = "llama-3.2-1b", "llama-3.1-8b"
CROWD, ALONE = sampled(256, 128, 128, each=4), sampled(1, 128, 128, each=12)
ROWS = [
    Row("1b-sampled", SMALL, CROWD),
    Row("1b-greedy", SMALL, replace(CROWD, temperature=0)),
    Row("1b-schema", SMALL, replace(CROWD, schema=SCHEMA)),
    Row("1b-alone-sampled", SMALL, ALONE),
    Row("1b-alone-greedy", SMALL, replace(ALONE, temperature=0)),
    Row("8b-128-128", LARGE, CROWD),
    Row("8b-1000-1000", LARGE, sampled(256, 1000, 1000, each=1)),
    Row("8b-2048-128", LARGE, sampled(256, 2048, 128, each=1)),
    *(Row(f"8b-clients-{n}", LARGE, sampled(n, 128, 128, each=4)) for n in (1, 4, 16, 64, 128)),
]
CHARTED = [row.name for row in ROWS if row.name.startswith(("8b-clients", "8b-128"))]


def make_tokenizer() -> Json:
    """Byte-level BPE, in which each token is a shorter one and a character."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    names = {byte: chr(byte) for byte in shown} | {b: chr(256 + i) for i, b in enumerate(hidden)}
    vocabulary = {names[byte]: byte for byte in range(256)}
    merges, dice = [], random.Random(0)

    def join(left: str, right: str) -> bool:
        if is_new := left + right not in vocabulary:
            vocabulary[left + right] = len(vocabulary)
            merges.append(f"{left} {right}")
        return is_new

    for count, characters in [*KINDS, (VOCABULARY_SIZE, string.ascii_lowercase + "eeetaoinST")]:
        end = min(len(vocabulary) + count, VOCABULARY_SIZE)
        units = ["".join(names[byte] for byte in it.encode()) for it in characters]
        for unit in units:
            if len(unit) == 2:
                join(unit[0], unit[1])
        tokens = [*units, *[names[ord(" ")]] * (0 if characters.isdigit() else len(units))]
        while len(vocabulary) < end:
            left, right = dice.choice(tokens), dice.choice(units)
            if (len(left) < 3 or not characters.isdigit()) and join(left, right):
                tokens.append(left + right)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {"model": model, "pre_tokenizer": level, "decoder": level}


def measure(ingle: list[str], rows: list[Row], processes: int) -> Iterator[Json]:
    for shape, own in groupby(rows, lambda row: row.shape):
        with server.start([*ingle, f"shape:{shape}"]) as running:
            load.measure(running.target, Workload(2, 2, 128, 4, schema=SCHEMA))  # warms it up
            for row in own:
                work = replace(row.work, processes=processes)
                figures = load.measure(running.target, work)
                if figures["output_tokens"] != work.requests * work.output:
                    raise BenchError(f"{row.name} did not give all its tokens: {figures}")
                about = {"name": row.name, "shape": shape, "clients": work.clients}
                yield about | {name: round(value, 2) for name, value in figures.items()}


def draw(results: list[Json]) -> str:
    names = ["clients", "output_tokens_per_second", "first_token_p50_ms", "between_tokens_p50_ms"]
    loads = [chart.Load(*(it[name] for name in names)) for it in results if it["name"] in CHARTED]
    return chart.latencies(f"{LARGE}, with 128 tokens in and 128 out", loads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], help="patterns for " + ", ".join(r.name for r in ROWS))
    add("--build", type=Path, default=Path("build"), help="ingle's (default: build)")
    add("--speculation", action="store_true", help="leave it on")
    add("--chart", type=Path, help="an SVG file to draw 8b-clients-* and 8b-128-128 in")
    half = max((os.cpu_count() or 1) // 2, 1)
    add("--processes", type=int, default=half, help="for the clients (default: half the cores)")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:split])
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, it) for it in given.rows)]
    if not rows or given.processes < 1:
        parser.error("a pattern must match a row, and --processes must be positive")
    if given.chart and not any(row.name in CHARTED for row in rows):
        parser.error("--chart needs one of " + ", ".join(CHARTED))
    results = []
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = Path(folder, "tokenizer.json")
        tokenizer.write_text(json.dumps(make_tokenizer()))
        ingle = [str(given.build / "ingle"), "serve", "--tokenizer", str(tokenizer)]
        ingle += ["--max-num-seqs", "256", "--max-model-len", "4096"]
        ingle += [] if given.speculation else ["--no-speculation"]
        for figures in measure(ingle + words[split + 1 :], rows, given.processes):
            print(json.dumps(figures), flush=True)
            results.append(figures)
    if given.chart:
        given.chart.write_text(draw(results))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, LoadError, OSError) as error:
        sys.exit(f"bench: {error}")
