"""Writes src/tokenizer/unicode_tables.h. Run it in the tests' environment after `tokenizers` moves.

`tokenizers` holds several versions of Unicode, none of which need be that of the system's PCRE2 or
utf8proc. The tables record what it does wherever those may differ.
"""

import bisect
import subprocess
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import regex
from tokenizers import Regex, normalizers, pre_tokenizers

TARGET = Path(__file__).resolve().parent.parent / "src/tokenizer/unicode_tables.h"
CODES = [code for code in range(0x110000) if not 0xD800 <= code < 0xE000]
TEXT = "".join(map(chr, CODES))
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Z Cc Cf Co Cn"
OLDEST_LIBRARY = "14.0.0"  # the Unicode of the oldest PCRE2 and utf8proc that we expect
DISPUTED = {0x0295, 0x180E, 0x1171E}  # changed category since, or is a space to PCRE2 alone

Row = tuple[int, ...]


def removed_by(splitter: pre_tokenizers.PreTokenizer) -> set[int]:
    kept = {ord(char) for piece, _ in splitter.pre_tokenize_str(TEXT) for char in piece}
    return set(CODES) - kept


def matching(expression: str) -> set[int]:
    splitter = pre_tokenizers.Split(Regex(f"{expression}+"), "removed", invert=True)
    return {ord(char) for piece, _ in splitter.pre_tokenize_str(TEXT) for char in piece}


def newest_matching(expression: str) -> set[int]:
    return set(map(ord, regex.findall(expression, TEXT)))


def ranges(codes: Iterable[int]) -> list[Row]:
    return [row[:2] for row in runs(dict.fromkeys(codes, 0))]


def runs(values: dict[int, int]) -> list[Row]:
    rows: list[Row] = []
    for code, value in sorted(values.items()):
        joins = bool(rows) and rows[-1][1:] == (code - 1, value)
        rows.append((rows.pop()[0] if joins else code, code, value))
    return rows


def stand_ins(old: set[int]) -> list[Row]:
    doubtful = (newest_matching(r"\P{Cn}") - old) | DISPUTED
    han = matching(r"\p{Han}")
    kinds: dict[tuple[str, int, bool], list[int]] = {}
    for category in CATEGORIES.split():
        for code in sorted(matching(rf"\p{{{category}}}")):
            kinds.setdefault((category, len(chr(code).encode()), code in han), []).append(code)
    chosen: dict[int, int] = {}
    for (category, size, _), codes in kinds.items():
        settled = [code for code in codes if code not in doubtful]
        members = set(codes)
        for code in sorted(doubtful & members):
            at = bisect.bisect(settled, code)
            nearest = min(settled[max(at - 1, 0) : at + 1], key=lambda other: abs(other - code))
            if category == "Cn":
                nearest = {2: 0x378, 3: 0xFFFF, 4: 0x1FFFF}[size]
            chosen[code] = chosen[code - 1] if chosen.get(code - 1) in members else nearest
    return runs(chosen)


def lowercase_steps(old: set[int]) -> list[Row]:
    lowercase = normalizers.Lowercase().normalize_str
    steps = {code: ord(lowercase(chr(code))) - code for code in CODES if code not in old}
    return runs({code: step for code, step in steps.items() if step})


def never_normalized() -> list[int]:
    decompose = normalizers.NFKD().normalize_str
    # The two marks swap places unless the character between them is inert.
    probes = {code: f"\u0345{code:c}\u0334" for code in newest_matching(r"[\P{ccc=0}\P{dt=None}]")}
    return [code for code, probe in probes.items() if decompose(probe) == probe]


def numerals() -> set[int]:
    pieces = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(" ".join(TEXT) + " ")
    return {ord(piece) for piece, _ in pieces if len(piece) == 1 and piece != " "}


def changed_by(normalizer: normalizers.Normalizer, to: str = "") -> list[Row]:
    """The characters that become `to`, in which {} stands for the character."""
    normalize = normalizer.normalize_str
    return ranges(code for code in CODES if normalize(chr(code)) == to.format(chr(code)))


def bert(step: str) -> normalizers.Normalizer:
    steps = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
    return normalizers.BertNormalizer(**{name: name == step for name in steps})


def table(name: str, comment: str, rows: list[Row]) -> str:
    items = ", ".join("{" + ", ".join(hex(number) for number in row) + "}" for row in rows)
    return f"\n/* {comment} */\nstatic const code_range {name}[] = {{{items}}};\n"


def main() -> None:
    if unicodedata.unidata_version != OLDEST_LIBRARY:
        sys.exit(f"This needs Python 3.11, whose Unicode is {OLDEST_LIBRARY}.")
    old = {code for code in CODES if unicodedata.category(chr(code)) != "Cn"}
    tables = [
        ("stand_ins", "Each value is a settled character of the same kind.", stand_ins(old)),
        ("never_normalized", "Newer than the normal forms in use.", ranges(never_normalized())),
        ("new_capitals", "Each value is the step to lower case.", lowercase_steps(old)),
        ("numerals", "What Digits splits off.", ranges(numerals())),
        (
            "punctuation",
            "What Punctuation splits off.",
            ranges(removed_by(pre_tokenizers.Punctuation("removed"))),
        ),
        ("marks", "What StripAccents drops.", changed_by(normalizers.StripAccents())),
        ("accents", "What BERT strips.", changed_by(bert("strip_accents"))),
        ("controls", "What BERT cleans away.", changed_by(bert("clean_text"))),
        ("ideographs", "What BERT sets apart.", changed_by(bert("handle_chinese_chars"), " {} ")),
    ]
    TARGET.write_text(
        "/* Written by scripts/unicode_tables.py. */\n#pragma once\n\n#include <stdint.h>\n\n"
        "typedef struct code_range {\nuint32_t first, last;\nint32_t value;\n} code_range;\n"
        + "".join(table(*parts) for parts in tables)
    )
    subprocess.run(["clang-format", "-i", str(TARGET)], check=True)


if __name__ == "__main__":
    main()
