"""The manual's links lead somewhere, and so does each mention of the manual in the rest of the repository."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from support import REPOSITORY
from support.docs import PAGES

SOURCE_FOLDERS = (".ci", "benchmarks", "deploy", "examples", "gateway", "interpreter", "kernel-image", "tests")
SOURCE_SUFFIXES = ("", ".py", ".service", ".toml", ".yaml")


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def anchors_of(page):
    """Return the anchors that GitHub gives the page's headings."""
    seen = Counter()
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            seen[re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")] += 1
    return {f"{anchor}-{n}" if n else anchor for anchor, count in seen.items() for n in range(count)}


def relative_links_of(page):
    links = (token.attrGet("href") or token.attrGet("src") for token in inline_tokens_of(page))
    return [link for link in links if link and not urlsplit(link).scheme]


def target_of(link, folder):
    return (folder / urlsplit(link).path).resolve()


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = target_of(link, page.parent) if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("name", [*PAGES, "CHANGELOG.md"])
def test_each_relative_link_and_anchor_resolves(name):
    page = REPOSITORY / name
    assert [link for link in relative_links_of(page) if not resolves(link, page)] == []


def test_a_broken_link_is_caught(tmp_path):
    (tmp_path / "other.md").write_text("# The `ttl`, E2B's way\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n\n[a](#top) [b](other.md#the-ttl-e2bs-way) [c](https://example.com/x) [d](other.md#comment)\n\n"
        "| A |\n|---|\n| [e](absent.md) ![f](absent.png) [g](#bottom) |\n"
    )
    broken = [link for link in relative_links_of(page) if not resolves(link, page)]
    assert broken == ["other.md#comment", "absent.md", "absent.png", "#bottom"]


def test_the_index_links_to_every_page():
    index = REPOSITORY / "docs/README.md"
    linked = {target_of(link, index.parent) for link in relative_links_of(index)}
    assert {page.resolve() for page in index.parent.rglob("*.md") if page != index} - linked == set()


@pytest.mark.parametrize("name", PAGES)
def test_each_test_and_script_that_a_page_names_exists(name):
    spans = (token.content for token in inline_tokens_of(REPOSITORY / name) if token.type == "code_inline")
    paths = [span for span in spans if re.fullmatch(r"(\.ci|benchmarks|deploy|examples|tests)/[\w/.-]+", span)]
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_each_page_that_the_source_names_exists():
    files = [
        file
        for folder in SOURCE_FOLDERS
        for file in (REPOSITORY / folder).rglob("*")
        if file.suffix in SOURCE_SUFFIXES and "node_modules" not in file.parts and file.is_file()
    ]
    mentions = [
        (file.relative_to(REPOSITORY), link)
        for file in files
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.(?:md|png)(?:#[\w-]+)?", file.read_text(errors="replace"))
    ]
    assert mentions
    assert [(file, link) for file, link in mentions if not resolves(link, REPOSITORY / "README.md")] == []
