"""The manual: its generated pages are current, its links lead somewhere, and it lists what jinfer has."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from jinfer.models.arch.registry import ARCHITECTURES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """Lists the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return True
    return bool(anchor) and anchor not in anchors(target)


@pytest.mark.parametrize("name", ["options", "api"])
def test_a_generated_page_is_current(name):
    page = subprocess.check_output([sys.executable, ROOT / f"scripts/make_{name}_page.py"], text=True)
    assert page == (ROOT / f"docs/{name}.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))
    assert [link for link in links if is_broken(link, page)] == []


def test_every_route_is_documented():
    interface = (ROOT / "tests/expected/interface.txt").read_text()
    routes = set(re.findall(r"(?m)^route (\S+)", interface))
    page = (ROOT / "docs/http.md").read_text()
    assert {route for route in routes if f"`{route}`" not in page} == {"/v1/embeddings"}  # which only answers 501


def test_every_architecture_is_documented():
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name in ARCHITECTURES if f"`{name}`" not in page] == []
