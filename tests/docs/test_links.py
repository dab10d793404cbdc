"""The manual's links, and the source files that it names, lead somewhere."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_a_missing_page_or_heading_is_noticed():
    readme = REPOSITORY / "README.md"
    assert leads_somewhere(readme, "docs/guide.md#set-up")
    assert not leads_somewhere(readme, "docs/guide.md#no-such-heading")
    assert not leads_somewhere(readme, "docs/no-such-page.md")


def test_the_readme_links_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in REPOSITORY.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", ["architecture.md", "store.md", "contributing.md"])
def test_every_source_file_that_is_named_exists(name):
    named = re.findall(r"(?<=[` ])[\w/]+/\w+\.(?:py|c|js|json)(?=[` ])", prose(REPOSITORY / "docs" / name))
    assert named
    assert [
        p for p in named if not any((top / p).exists() for top in (REPOSITORY, REPOSITORY / "cowfs"))
    ] == []
