"""Draws pairs of bars, as SVG that reads on light and dark pages alike."""

from dataclasses import dataclass
from html import escape

WIDTH, LABELS, BAR, GAP, TOP = 760, 270, 16, 14, 64
OURS, THEIRS = "#d9571e", "#8b949e"


@dataclass(frozen=True)
class Pair:
    label: str
    ours: float
    theirs: float


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def draw(title: str, pairs: list[Pair]) -> str:
    """Each pair is scaled so that llama.cpp's bar has the same length."""
    height = TOP + len(pairs) * (2 * BAR + GAP)
    unit = (WIDTH - LABELS - 120) / max(1, *(pair.ours / pair.theirs for pair in pairs))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13" fill="#24292f">',
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        text(16, 24, title, 'font-weight="bold"'),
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
