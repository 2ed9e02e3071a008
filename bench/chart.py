"""Draws charts, as SVG that reads on light and dark pages alike."""

import math
from dataclasses import dataclass
from html import escape

WIDTH, LABELS, BAR, GAP, TOP = 760, 300, 16, 14, 64
OURS, THEIRS = "#d9571e", "#8b949e"


@dataclass(frozen=True)
class Pair:
    label: str
    ours: float
    theirs: float


@dataclass(frozen=True)
class Dot:
    series: str
    label: str
    bits: float
    divergence: float


@dataclass(frozen=True)
class Load:
    clients: int
    tokens_per_second: float
    first_token_ms: float
    between_tokens_ms: float


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def frame(title: str, height: int) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13" fill="#24292f">',
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        text(16, 24, title, 'font-weight="bold"'),
    ]


def draw(title: str, pairs: list[Pair]) -> str:
    """Each pair is scaled so that llama.cpp's bar has the same length."""
    height = TOP + len(pairs) * (2 * BAR + GAP)
    unit = (WIDTH - LABELS - 120) / max(1, *(pair.ours / pair.theirs for pair in pairs))
    parts = [
        *frame(title, height),
        bar(LABELS, 36, BAR, OURS),
        text(LABELS + 22, 48, "ingle"),
        bar(LABELS + 80, 36, BAR, THEIRS),
        text(LABELS + 102, 48, "llama.cpp, at its best setting"),
    ]
    for index, pair in enumerate(pairs):
        y, ratio = TOP + index * (2 * BAR + GAP), pair.ours / pair.theirs
        parts += [
            text(LABELS - 10, y + BAR + 4, pair.label, 'text-anchor="end"'),
            bar(LABELS, y, unit * ratio, OURS),
            text(LABELS + unit * ratio + 6, y + 12, f"{pair.ours:.1f} ({ratio:.2f}×)"),
            bar(LABELS, y + BAR, unit, THEIRS),
            text(LABELS + unit + 6, y + BAR + 12, f"{pair.theirs:.1f}"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def scatter(title: str, dots: list[Dot], series: list[str]) -> str:
    """Divergence, on a logarithmic scale, against size."""
    height, left, right, bottom = 520, 64, WIDTH - 30, 470
    colours = dict(zip(series, [OURS, "#e3a008", "#0969da", THEIRS], strict=True))
    least, most = min(dot.bits for dot in dots) - 0.2, max(dot.bits for dot in dots) + 0.4
    logs = [math.log(dot.divergence) for dot in dots]
    low, high = min(logs) - 0.3, max(logs) + 0.3

    def place(bits: float, divergence: float) -> tuple[float, float]:
        down = (high - math.log(divergence)) / (high - low)
        return left + (right - left) * (bits - least) / (most - least), TOP + (bottom - TOP) * down

    def circle(x: float, y: float, name: str) -> str:
        return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="{colours[name]}"/>'

    parts = frame(f"KL divergence against bits a weight: {title}", height)
    for level in (step * 10.0**power for power in range(-4, 2) for step in (1, 2, 5)):
        if low < math.log(level) < high:
            _, y = place(least, level)
            parts.append(f'<path d="M{left} {y:.0f}H{right}" stroke="#d8dee4"/>')
            parts.append(text(left - 8, y + 4, f"{level:g}", 'text-anchor="end"'))
    for halves in range(math.ceil(2 * least), math.floor(2 * most) + 1):
        x, _ = place(halves / 2, 1)
        parts.append(text(x, bottom + 24, f"{halves / 2:g}", 'text-anchor="middle"'))
    for index, name in enumerate(it for it in series if any(dot.series == it for dot in dots)):
        parts += [circle(left + 150 * index, 44, name), text(left + 150 * index + 10, 48, name)]
    lowest: dict[float, float] = {}  # label, in each column of dots
    for dot in sorted(dots, key=lambda dot: -dot.divergence):
        x, y = place(dot.bits, dot.divergence)
        column = round(dot.bits, 1)
        line = lowest[column] = max(y + 4, lowest.get(column, 0) + 12)
        parts += [circle(x, y, dot.series), text(x + 8, line, dot.label, 'font-size="11"')]
    return "\n".join([*parts, "</svg>\n"])


def latency_panel(left: int, about: str, waits: list[float], loads: list[Load]) -> list[str]:
    """Waits, on a logarithmic scale, against throughput."""
    width, bottom = WIDTH // 2 - 90, 310
    low, high = math.log(min(waits)) - 0.3, math.log(max(waits)) + 0.3
    most = 1.1 * max(load.tokens_per_second for load in loads)
    step = min(it for it in round_numbers() if 6 * it > most)

    def place(wait: float, rate: float) -> tuple[float, float]:
        across = (math.log(wait) - low) / (high - low)
        return left + width * across, bottom - (bottom - TOP) * rate / most

    parts = [text(left + width / 2, bottom + 42, about, 'text-anchor="middle"')]
    for rate in (step * i for i in range(math.ceil(most / step))):
        _, y = place(1, rate)
        parts.append(f'<path d="M{left} {y:.0f}h{width}" stroke="#d8dee4"/>')
        parts.append(text(left - 6, y + 4, f"{rate:,g}", 'text-anchor="end"'))
    for wait in (it for it in round_numbers() if low < math.log(it) < high):
        parts.append(text(place(wait, 0)[0], bottom + 20, f"{wait:,g}", 'text-anchor="middle"'))
    spots = [place(wait, load.tokens_per_second) for wait, load in zip(waits, loads, strict=True)]
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in spots)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{OURS}" stroke-width="2"/>')
    for (x, y), load in zip(spots, loads, strict=True):
        parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{OURS}"/>')
        parts.append(text(x - 7, y - 5, str(load.clients), 'font-size="11" text-anchor="end"'))
    return parts


def round_numbers() -> list[float]:
    return [step * 10.0**power for power in range(-1, 6) for step in (1, 2, 5)]


def latencies(title: str, loads: list[Load]) -> str:
    loads = sorted(loads, key=lambda load: load.clients)
    firsts = [load.first_token_ms for load in loads]
    gaps = [load.between_tokens_ms for load in loads]
    parts = [
        *frame(title, 366),
        text(16, 44, "Output tokens a second, at each number of clients"),
        *latency_panel(70, "Median time to the first token, in ms", firsts, loads),
        *latency_panel(WIDTH // 2 + 70, "Median time between tokens, in ms", gaps, loads),
    ]
    return "\n".join([*parts, "</svg>\n"])
