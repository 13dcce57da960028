"""Every link, anchor and source path in the docs leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "tuner" / "gemmtune"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text()))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors_of(target))


def missing_paths(text):
    """The paths in the text's code that begin with one of our folders, and do not exist.

    A path starts from the repository's root or from the package's.
    """
    code = [*FENCED.findall(text), *re.findall(r"`([^`]+)`", FENCED.sub("", text))]
    paths = re.findall(r"(?<![\w./~$-])[\w.]+(?:/[\w.-]*)+", "\n".join(code))
    return [
        path
        for path in paths
        if any((base / path.partition("/")[0]).is_dir() for base in (ROOT, PACKAGE))
        and not path.startswith(".venv")
        and not any((base / path).exists() for base in (ROOT, PACKAGE))
    ]


@each_page
def test_links_and_anchors_exist(page):
    assert [link for link in links_of(page) if is_broken(link, page)] == []


@each_page
def test_source_paths_exist(page):
    assert missing_paths(page.read_text()) == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in listed] == []


def test_the_checks_find_what_is_broken():
    links = ["#limits", "#gone", "docs/jobs.md#refresh", "docs/jobs.md#gone", "docs/gone.md"]
    assert [link for link in links if is_broken(link, PAGES[0])] == [links[1], *links[3:]]
    text = "`runtime/ops.py`, `runtime/gone.py`, `path/to/x.json`\n```sh\npytest tests/gone\n```"
    assert missing_paths(text) == ["tests/gone", "runtime/gone.py"]
