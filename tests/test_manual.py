"""The manual is complete, current and joined up. `.ci/run` runs its examples."""

import re
import runpy
from pathlib import Path

import pytest

import attnfield as af

ROOT = Path(__file__).resolve().parents[1]
GENERATOR = runpy.run_path(str(ROOT / "docs/make_reference.py"))
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def reference():
    return GENERATOR["Reference"]()


def test_every_public_docstring_describes_each_parameter(reference):
    assert reference.gaps == []


def test_the_reference_has_every_name_and_every_kind_of_result(reference):
    results = {path.rpartition(".")[2] for path in GENERATOR["results"]()}
    assert "Curves" in results
    assert {*af.__all__, *results} - set(reference.links) == set()


def test_the_reference_is_current(reference):
    saved = {file.name: file.read_text("utf-8") for file in GENERATOR["FOLDER"].iterdir()}
    stale = [
        name for name in saved | reference.pages if saved.get(name) != reference.pages.get(name)
    ]
    assert not stale, "run `make reference`"


def test_each_top_level_call_has_an_example():
    assert [name for name in af.__all__ if ">>> " not in getattr(af, name).__doc__] == [
        "AttnfieldError"
    ]


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages, broken = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], []
    known = {page: anchors(page) for page in pages}
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in known[target]):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
