"""The code in the manual runs, its links lead somewhere, and its reference is whole and current."""

import ast
import re
import runpy

import pytest

import stepwell
from tests.support.scripts import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}
TROUBLESHOOTING = (ROOT / "docs/reference/troubleshooting.md").read_text()


def with_its_needs(name):
    code = EXAMPLES[name].replace("stepwell.sb3", "stable_baselines3")
    packages = re.findall(r"\b(ray|ale_py|mpe2|pettingzoo|stable_baselines3)\b", code)
    return pytest.param(name, marks=[pytest.mark.needs(package=each) for each in packages])


@pytest.mark.parametrize("name", [with_its_needs(name) for name in EXAMPLES])
def test_an_example_runs(name, tmp_path):
    program = f"{EXAMPLES[name]}\nprint('done')"
    # The tutorial begins with stock SB3, which takes most of a minute on a busy machine.
    assert run_python("-c", program, cwd=tmp_path, timeout=110)[-1] == "done"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


def test_the_generated_reference_is_current():
    generator = runpy.run_path(ROOT / "docs/generate.py")
    for page in generator["PAGES"]:
        assert page.read_text() == generator["filled"](page), "run python docs/generate.py"


def test_every_option_is_described():
    text = (ROOT / "docs/reference/options.md").read_text()
    described = re.findall(r"^\| `(\w+)` \|", text, re.M)
    assert sorted(described) == sorted(stepwell.PoolOptions.__annotations__)


def test_troubleshooting_has_every_error_and_warning_class():
    tree = ast.parse((ROOT / "src/stepwell/_errors.py").read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name in names if f"`{name}`" not in TROUBLESHOOTING] == ["StepwellError"]
