"""The manual stays short, its links lead somewhere, and it lists what the program has."""

import json
import re
import sys

import pytest

from support import INGLE, ROOT, output

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
FLAGS = ROOT / "docs/reference/flags.md"
# Words as `wc -w` counts them. To add some, first look for as many to cut.
BUDGETS = {
    "README.md": 700,
    "docs/guides": 9_200,
    "docs/reference": 16_200,
    "docs/internals": 6_600,
    ".": 32_600,
}


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("place", BUDGETS)
def test_the_manual_keeps_to_its_budget(place):
    words = sum(len(read(page).split()) for page in MANUAL if page.is_relative_to(ROOT / place))
    assert 0 < words <= BUDGETS[place]


def test_every_link_and_anchor_exists():
    broken = [
        f"{page.relative_to(ROOT)}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(ROOT / "README.md")} == set()


def test_the_files_that_the_manual_names_exist():
    pattern = r"`((?:src|tests|web|scripts|bench|include|examples)/[\w./-]+)`"
    named = {path for page in PAGES for path in re.findall(pattern, read(page))}
    assert named and {path for path in named if not (ROOT / path).exists()} == set()


def test_the_page_of_flags_is_the_programs_help():
    """If not, run the command at the top of that page."""
    assert read(FLAGS) == output(sys.executable, ROOT / "scripts/flags_page.py", INGLE)


def test_the_manual_has_every_flag_and_every_released_metric():
    for command in re.findall(r"^  (\w+)  ", output(INGLE, "--help"), re.M):
        flags = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", output(INGLE, command, "--help"), re.M)
        assert [flag for flag in flags if not re.search(f"`{flag}[ `]", read(FLAGS))] == []
    facts = json.loads(read(ROOT / "tests/released/0.1.0/facts.json"))
    metrics = {re.sub(r"_(bucket|count|sum)$", "", name) for name in facts["metrics"]}
    listed = re.findall(r"`([\w:]+)`", read(ROOT / "docs/reference/metrics.md"))
    assert metrics and metrics - set(listed) == set()
