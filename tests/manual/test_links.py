"""Every link in the project's Markdown leads to a file and heading that exist, and every page is linked."""

import re
from functools import cache

import pytest
from markdown_it import MarkdownIt

from tests.support.docs import PAGES, ROOT


@cache
def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def anchors(path):
    """Returns the anchors that GitHub gives the page's headings."""
    pairs = zip(tokens(path), tokens(path)[1:], strict=False)
    headings = (inline.content for token, inline in pairs if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields each link within the project, as (path, anchor)."""
    for child in (child for token in tokens(ROOT / page) for child in token.children or ()):
        if (target := child.attrs.get("href") or child.attrs.get("src")) and "://" not in target:
            path, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "client/README.md"])
def test_a_pages_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {path for path, _ in links("README.md")}


def test_the_pages_that_other_files_name_exist():
    folders = ("benchmarks", "client", "client-js/src", "deploy", "service", "tests")
    files = (
        path for folder in folders for path in (ROOT / folder).rglob("*") if "node_modules" not in path.parts
    )
    texts = (
        path.read_text() for path in files if path.suffix in (".py", ".ts", ".md", ".yaml", ".sh", ".html")
    )
    assert {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)} <= set(PAGES)
