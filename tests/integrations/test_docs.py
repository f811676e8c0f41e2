"""The code in the manual runs, and its links and its table of options are right."""

import re

import pytest

import stepwell
from tests.support.scripts import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


def with_its_needs(name):
    packages = re.findall(r"\b(ray|mpe2|stable_baselines3)\b", EXAMPLES[name])
    return pytest.param(name, marks=[pytest.mark.needs(package=each) for each in packages])


@pytest.mark.parametrize("name", [with_its_needs(name) for name in EXAMPLES])
def test_an_example_runs(name, tmp_path):
    assert run_python("-c", f"{EXAMPLES[name]}\nprint('done')", cwd=tmp_path)[-1] == "done"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_option_is_described():
    text = (ROOT / "docs" / "options.md").read_text()
    assert [name for name in stepwell.PoolOptions.__annotations__ if f"`{name}`" not in text] == []
