"""Tests that the generated API reference is current, and that the manual's links resolve."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from harness import api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKDOWN = MarkdownIt("commonmark").enable("table")


def find_anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = MARKDOWN.parse(page.read_text())
    occurrences = Counter()
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{occurrences[slug]}" if occurrences[slug] else slug)
            occurrences[slug] += 1
    return anchors


def find_relative_links(page: Path) -> list[str]:
    """Return the targets of the links and images in `page` that have no URL scheme."""
    links = []
    for token in MARKDOWN.parse(page.read_text()):
        for child in token.children or ():
            link = child.attrs.get("href") or child.attrs.get("src")
            if link and not urlsplit(link).scheme:
                links.append(link)
    return links


def find_broken_links(page: Path) -> list[str]:
    """Return the relative links of `page` whose file or heading does not exist."""
    anchors_by_page = {}
    broken_links = []
    for link in find_relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            broken_links.append(link)
        elif anchor:
            if target not in anchors_by_page:
                anchors_by_page[target] = find_anchors(target)
            if anchor not in anchors_by_page[target]:
                broken_links.append(link)
    return broken_links


def test_api_reference_matches_the_generated_page():
    expected = api_reference.render_page()
    assert api_reference.PAGE.read_text() == expected, "Run `python -m harness.api_reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("## `[logs]`\n\n```\n# Comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n\n"
        "[a](#title) [b](other.md#logs) [c](#missing) [d](other.md#comment) ![e](missing.png)\n"
    )
    assert find_broken_links(page) == ["#missing", "other.md#comment", "missing.png"]


def test_readme_links_to_every_documentation_page():
    linked_pages = {ROOT / link.partition("#")[0] for link in find_relative_links(PAGES[0])}
    assert set(PAGES[1:]) - linked_pages == set()


def test_source_paths_in_the_development_guide_exist():
    text = (ROOT / "docs/development.md").read_text()
    paths = re.findall(r"`((?:schemas|recmodels|tasks|flows|tests|harness)/[\w/.]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
