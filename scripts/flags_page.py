"""Prints the manual's page of flags, from the program's own help.

python3 scripts/flags_page.py build/ingle > docs/reference/flags.md
"""

import re
import subprocess
import sys
import textwrap

INTRODUCTION = """\
# Flags

<!-- Generated: python3 scripts/flags_page.py build/ingle > docs/reference/flags.md -->

This is the text of `ingle COMMAND --help`. Flags that several commands take are
[listed once](#shared-flags), at the end.
"""
FLAG = re.compile(r"^  (?:(-\w), | {4})(--[\w-]+(?: [A-Z=]+(?=\s))?)(.*(?:\n {9,}.*)*)", re.M)


def ask(program: str, *words: str) -> str:
    return subprocess.run(
        [program, *words, "--help"], check=True, capture_output=True, encoding="utf-8"
    ).stdout


def wrap(text: str, indent: str = "") -> str:
    words = " ".join(text.replace("*", r"\*").split())
    return textwrap.fill(words, 100, subsequent_indent=indent, break_on_hyphens=False)


def flags(text: str) -> list[str]:
    return [
        wrap(f"- {f'`{short}`, ' if short else ''}`{name}`: {meaning}", "  ")
        for short, name, meaning in FLAG.findall(text)
    ]


def page(program: str) -> str:
    helps = {name: ask(program, name) for name in re.findall(r"^  (\w+)  ", ask(program), re.M)}
    takers: dict[str, list[str]] = {}
    for name, text in helps.items():
        for flag in flags(text):
            takers.setdefault(flag, []).append(name)
    groups: dict[str, list[str]] = {}
    for flag, names in takers.items():
        groups.setdefault(", ".join(names), []).append(flag)

    parts = [INTRODUCTION.strip()]
    for name, text in helps.items():
        usage, description = text.removeprefix("Usage: ").split("\n\n")[:2]
        own = "\n".join(groups.pop(name, []))
        parts += [f"## ingle {name}", f"    {usage}", wrap(description), own]
    parts.append("## Shared flags")
    for commands in sorted(groups, key=lambda commands: -commands.count(",")):
        parts += [f"### {commands}", "\n".join(groups[commands])]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page(sys.argv[1]))
