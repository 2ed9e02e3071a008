"""Times ingle and llama.cpp in turn on the CPU, each on the same GGUF files."""

import argparse
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

import compare
import peer
from peer import BenchError, say

PHASES = ("prefill", "decode")
Rates = dict[str, float]  # tokens a second, by phase


@dataclass
class Rounds:
    ours: list[Rates] = field(default_factory=list)
    theirs: dict[str, list[Rates]] = field(default_factory=dict)  # by flash attention


def measure_ours(ours: compare.Ingle, path: Path, job: peer.Job) -> Rates:
    """Like llama.cpp's, its decoding follows the prompt."""
    common = [
        "bench",
        str(path),
        "-t",
        str(ours.threads),
        *["-r", "1", "--device", "cpu", "--json"],
    ]
    prefill = ours.run("ingle", *common, "-p", job.prompt, "-n", 0)
    decode = ours.run("ingle", *common, "-p", 0, "-d", job.prompt, "-n", job.decode)
    return {"prefill": prefill["prefill_tps"], "decode": decode["decode_tps"]}


def contenders(theirs: dict[str, list[Rates]]) -> list[str]:
    def is_near(flash: str, phase: str) -> bool:
        best = max(rates[0][phase] for rates in theirs.values())
        return theirs[flash][0][phase] >= compare.CONTENDER * best

    return [f for f in peer.FLASH if not theirs or any(is_near(f, phase) for phase in PHASES)]


def describe(rates: Rates) -> str:
    return ", ".join(f"{phase} {rates[phase]:.1f}" for phase in PHASES)


def markdown(results: dict[str, Rounds]) -> str:
    lines = ["| file | work | ingle | llama.cpp | ratio |", "|---|---|---|---|---|"]
    for name, rounds in results.items():
        for phase in PHASES:
            ours = median(rates[phase] for rates in rounds.ours)
            theirs = max(median(rates[phase] for rates in each) for each in rounds.theirs.values())
            cells = [Path(name).stem, phase, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--prompt", type=int, default=512, help="tokens (default: 512)")
    parser.add_argument("--decode", type=int, default=32, help="tokens after those (default: 32)")
    arguments = compare.parse_arguments(parser)
    if min(arguments.prompt, arguments.decode) < 1:
        parser.error("--prompt and --decode must be at least 1")
    for path in arguments.files:
        if not path.is_file():
            raise BenchError(f"there is no file {path}")
    ours = compare.open_ingle(arguments)
    theirs = compare.open_peer(arguments, ours)
    job = peer.Job("", arguments.prompt, arguments.decode, 1)
    saved = arguments.build / "bench/files.json"
    earlier = json.loads(saved.read_text()) if arguments.resume and saved.exists() else {}
    results = {str(path): Rounds(**earlier.get(str(path), {})) for path in arguments.files}
    for name, rounds in results.items():
        while len(rounds.ours) < arguments.rounds:
            rounds.ours.append(measure_ours(ours, Path(name), job))
            say(f"{name}: {describe(rounds.ours[-1])} for ingle")
            for flash in contenders(rounds.theirs):
                rates = theirs.measure_file(Path(name), job, flash)
                rounds.theirs.setdefault(flash, []).append(rates)
                say(f"{name}: {describe(rates)} for llama.cpp (flash attention {flash})")
            saved.write_text(
                json.dumps(earlier | {key: asdict(got) for key, got in results.items()})
            )
    print(markdown(results))
    say(f"Every sample is in {saved}")


if __name__ == "__main__":
    compare.run_main(main)
