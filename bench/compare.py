"""Times ingle and llama.cpp in turn on the CPU, and sets both against the machine's limits."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import peer
import report
from peer import BenchError, say
from report import Samples
from rows import ROWS, Row

# After the first round, a setting of llama.cpp goes on only if it came this near to its best.
CONTENDER = 0.9


@dataclass
class Ingle:
    build: Path
    threads: int
    prefix: list[str]

    def run(self, program: str, *arguments: str | int) -> dict[str, Any]:
        return dict(json.loads(peer.run(*self.prefix, self.build / program, *arguments)))

    def probe(self) -> dict[str, Any]:
        return self.run("bench/probe", self.threads)

    def measure(self, row: Row) -> dict[str, Any]:
        model = f"shape:{row.shape}"
        if row.copied_cache:
            return self.run("bench/depth", model, self.threads, row.depth, row.cache)
        weights = (
            [model, "--quantize", row.weights]
            if row.weights.isdigit()
            else [f"{model}:{row.weights}"]
        )
        sizes = f"-p {row.prompt} -n {row.decode} -d {row.depth} -b {row.batch} -t {self.threads}"
        if row.layers:
            sizes += f" --layers {row.layers} --profile"
        return self.run("ingle", "bench", *weights, *f"{sizes} -r 1 --device cpu --json".split())


def contenders(group: dict[Row, Samples]) -> list[peer.Setting]:
    def is_near(setting: peer.Setting, rates: dict[str, list[float]]) -> bool:
        return not rates or rates[str(setting)][0] >= CONTENDER * max(r[0] for r in rates.values())

    return [s for s in peer.SETTINGS if any(is_near(s, got.theirs) for got in group.values())]


def run_round(group: dict[Row, Samples], ours: Ingle, theirs: peer.Peer | None) -> None:
    """The rows of a group share one job of llama.cpp's, or have none."""
    for row, samples in group.items():
        samples.limits.append(ours.probe())
        samples.ours.append(ours.measure(row))
        say(f"{row.name}: {samples.ours[-1][f'{row.phase}_tps']:.1f} for ingle")
    job = next(iter(group)).job
    if not (job and theirs):
        return
    for setting in contenders(group):
        rates = theirs.measure(job, setting)
        for row, samples in group.items():
            samples.theirs.setdefault(str(setting), []).append(rates[row.phase])
            say(f"{row.name}: {rates[row.phase]:.1f} for llama.cpp ({setting})")


def choose_rows(patterns: list[str]) -> list[Row]:
    for pattern in patterns:
        if not any(fnmatch(row.name, pattern) for row in ROWS):
            names = " ".join(row.name for row in ROWS)
            raise BenchError(f"no row matches {pattern!r}; the rows are: {names}")
    return [row for row in ROWS if any(fnmatch(row.name, pattern) for pattern in patterns)]


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that every comparison has."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ingle-bench"
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="of which the median is given (default: 3)")
    add("--threads", type=int, default=0, help="for both engines (default: as ingle chooses)")
    peer_help = "a build folder of llama.cpp (default: $LLAMA_CPP, or fetch and build one)"
    add("--peer", type=Path, default=os.environ.get("LLAMA_CPP") or None, help=peer_help)
    add("--prefix", type=shlex.split, default=[], help="runs each timing, as 'taskset -c 0-7'")
    add("--resume", action="store_true", help="keep the last run's rounds, and add those missing")
    add("--build", type=Path, default=Path("build"), help="ingle's, which also takes the results")
    add("--cache", type=Path, default=cache, help=f"for llama.cpp and its models ({cache})")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def open_ingle(arguments: argparse.Namespace) -> Ingle:
    ours = Ingle(arguments.build.resolve(), arguments.threads, arguments.prefix)
    ours.threads = ours.probe()["threads"]
    return ours


def open_peer(arguments: argparse.Namespace, ours: Ingle) -> peer.Peer:
    arguments.cache.mkdir(parents=True, exist_ok=True)
    program = peer.find_or_build(arguments.peer, arguments.cache)
    return peer.Peer(program, arguments.cache, ours.threads, ours.prefix)


def measure(arguments: argparse.Namespace, samples: dict[str, Samples], saved: Path) -> None:
    rows = choose_rows(arguments.rows)
    ours = open_ingle(arguments)
    theirs = open_peer(arguments, ours) if any(row.job for row in rows) else None
    groups: dict[peer.Job | str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.job or ("families" if row.layers else row.name), []).append(row)
    for members in groups.values():
        group = {row: samples.setdefault(row.name, Samples()) for row in members}
        while group := {row: got for row, got in group.items() if len(got.ours) < arguments.rounds}:
            run_round(group, ours, theirs)
            saved.write_text(json.dumps({name: asdict(got) for name, got in samples.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows_help = "names of rows, with wildcards (default: all)"
    parser.add_argument("rows", nargs="*", default=["*"], help=rows_help)
    arguments = parse_arguments(parser)
    saved, drawing = arguments.build / "bench/results.json", arguments.build / "bench/chart.svg"
    earlier = json.loads(saved.read_text()) if arguments.resume and saved.exists() else {}
    samples = {name: Samples(**fields) for name, fields in earlier.items() if fields["ours"]}
    measure(arguments, samples, saved)
    measured = {row: samples[row.name] for row in ROWS if row.name in samples}
    print(report.markdown(measured))
    say(f"Every sample is in {saved}")
    if chart := report.svg(measured):
        drawing.write_text(chart, encoding="utf-8")
        say(f"The chart is in {drawing}")


def run_main(work: Callable[[], None]) -> None:
    try:
        work()
    except BenchError as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted; --resume goes on from the last whole round")


if __name__ == "__main__":
    run_main(main)
