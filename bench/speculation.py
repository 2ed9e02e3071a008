"""Times `ingle run` with and without speculation, on copying a file and on free prose.

    python3 bench/speculation.py [--draft-model MODEL] [--repeat N] [FLAGS OF INGLE RUN]

Each run is a new process, so it learns its costs afresh. The two kinds take turns, and the figure
is the median of the pairs' ratios in decoded tokens a second. Every pair must give the same text.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOPICS = [
    "Write a long story about a lighthouse keeper.",
    "Explain at length why the seasons change.",
    "Write an essay on the history of bread.",
]
PROSE_FLAGS = ["--max-tokens", "256", "--temperature", "0.7", "--top-p", "0.9"]


def run(ingle: Path, flags: list[str]) -> tuple[str, float]:
    """The answer, and its tokens a second."""
    done = subprocess.run(
        [ingle, "run", *flags], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    figures = re.search(rb"answer \d+ tokens, ([\d.]+)/s", done.stderr)
    if done.returncode or not figures:
        sys.exit(done.stderr.decode(errors="replace"))
    return done.stdout.decode(), float(figures[1])


def copying() -> tuple[list[str], str]:
    """The flags, and the text that should come out. The prompt gives the first line."""
    text = (ROOT / "bench/copied.txt").read_text()
    first, _, _ = text.partition("\n")
    prompt = f"A file:\n```python\n{text}```\nAn exact copy of that file:\n```python\n{first}"
    body = text.removeprefix(first)
    return [prompt, "--raw", "--temperature", "0", "--stop", "```", "--max-tokens", "1000"], body


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ingle", type=Path, default=ROOT / "build/ingle")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-model")
    parser.add_argument("--repeat", type=int, default=9)
    parser.add_argument("--only", choices=["copy", "prose"])
    options, passed_on = parser.parse_known_args()
    speculating = ["--draft-model", options.draft_model] if options.draft_model else []

    for work in [options.only] if options.only else ["copy", "prose"]:
        pairs = []
        for turn in range(options.repeat):
            prose = [TOPICS[turn % len(TOPICS)], "--seed", str(turn), *PROSE_FLAGS], None
            flags, expected = copying() if work == "copy" else prose
            flags += ["--model", options.model, *passed_on]
            order = -1 if turn % 2 else 1
            kinds = [["--no-speculation"], speculating][::order]
            (text, plain), (other, fast) = [run(options.ingle, flags + k) for k in kinds][::order]
            if text != other:
                sys.exit(f"Speculation changed the answer:\n{text}\n----\n{other}")
            if expected and text.split() != expected.split():
                sys.exit(f"The model did not copy the file:{text}")
            pairs.append((plain, fast))
        ratios = [fast / plain for plain, fast in pairs]
        plain, fast = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        print(
            f"{work}: {plain:.1f} tokens/s plain, {fast:.1f} speculating; "
            f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
