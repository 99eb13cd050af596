"""Every link between the manual's pages leads to a file, and to a heading in it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_each_step_of_a_task_s_way_names_a_function_of_its_file():
    page = ROOT / "docs/architecture.md"
    steps = re.findall(r"(?m)^\| (\d+) \| \[.*?\]\((.*?)\) `(?:\w+\.)?(\w+)` \|", page.read_text())
    assert [int(number) for number, _, _ in steps] == list(range(1, len(steps) + 1)) != []
    for _, path, function in steps:
        assert f"def {function}(" in (page.parent / path).read_text(), (path, function)
