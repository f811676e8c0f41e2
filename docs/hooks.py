"""Gives each example a page in the built manual, so that links to them work there as in a clone."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files, config):
    for path in sorted(EXAMPLES.glob("*.py")):
        content = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
        name, inclusion = f"examples/{path.stem}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, name, content=content, inclusion=inclusion))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/\w+)\.py\)", r"](\1.md)", markdown)
