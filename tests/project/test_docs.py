"""The manual's code runs, its links lead somewhere, and it leaves no name out."""

import inspect
import re

import pytest
from helpers import REPOSITORY, check_page, python_blocks

import mapper

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]
# The code in these needs a cluster or a store, so the tests that start one run it.
NEED_SERVERS = ("clusters.md", "stores.md")
PAGES_WITH_CODE = [page for page in PAGES if python_blocks(page) and page.name not in NEED_SERVERS]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_its_arrows_say(scripts, page):
    check_page(page, scripts)


def prose_of(page):
    return re.sub(r"^( *)```.*?^\1```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r'(?:\]\(|\b(?:src|href)=")([^)"\s]+)', re.sub(r"`[^`]*`", "", prose_of(page)))
    broken = []
    for link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if ":" not in name and not (target.exists() and (not anchor or anchor in anchors_of(target))):
            broken.append(link)
    assert broken == []


def names_in_tables(page, heading):
    """The names in the first column of the tables under this heading."""
    section = prose_of(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))))


def test_the_tables_list_every_setting_and_argument_and_no_other():
    assert names_in_tables(DOCS / "configuration.md", "Settings") == set(mapper.Config.model_fields)
    arguments = set(inspect.signature(mapper.Pool.map).parameters) - {"self", "fn", "dataset"}
    assert names_in_tables(DOCS / "reference.md", "map") == arguments
