"""Fills the marked parts of the reference from the docstrings. A test checks that it has been run.

They are kept in the files, so that the manual is whole without being built.
"""

import ast
import inspect
import re
from pathlib import Path

import typer

import stepwell
from _stepwell_run.command import parser
from stepwell._tools.cli import app

SOURCE = Path(stepwell.__file__).parent
PAGES = sorted((Path(__file__).parent / "reference").glob("*.md"))
NESTING = ast.Try, ast.If
MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.S)


def table(*rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def options():
    parts = []
    for title, body in re.findall(
        r"^(\w+):\n((?: .*\n?)+)", inspect.getdoc(stepwell.PoolOptions), re.M
    ):
        rows = []
        for name, text in re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", body, re.M):
            meaning, _, default = " ".join(text.split()).rpartition(" [")
            rows.append((f"`{name}`", default.removesuffix("]"), meaning))
        parts.append(f"## {title}\n\n{table(('Option', 'Default', 'Meaning'), *rows)}")
    return "\n\n".join(parts)


def command(name):
    rows = []
    for each in typer.main.get_command(app).commands[name].params:
        shown = getattr(each, "show_default", None)
        default = getattr(each.default, "value", each.default)
        default = "" if default is None or isinstance(default, bool) else f"`{default}`"
        names = "/".join(each.opts + each.secondary_opts)
        if each.param_type_name == "argument":
            names = (each.metavar or each.name).upper()
        rows.append((f"`{names}`", shown if isinstance(shown, str) else default, each.help or ""))
    return table(("Argument", "Default", "Meaning"), *rows)


def run_options():
    rows = [
        (f"`{it.option_strings[0]}`", f"`{'`, `'.join(it.choices)}`" if it.choices else "", it.help)
        for it in parser()._actions[1:]
    ]
    return table(("Option", "Values", "Meaning"), *rows)


def call_of(node):
    """Returns a function's or constructor's parameters, without annotations, if it has its own."""
    if isinstance(node, ast.ClassDef):
        node = next((it for it in node.body if getattr(it, "name", "") == "__init__"), None)
    if node is None:
        return ""
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return f"({re.sub('^self(, )?', '', ast.unparse(node.args))})"


def definitions(path):
    """Returns the parameters and docstring of each name in a file, and imports no trainer."""
    found, body = {}, ast.parse(path.read_text()).body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = call_of(node), ast.get_docstring(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = "", getattr(following.value, "value", None)
    return found


def public_names(module):
    """Returns the definition of each name in a module's `__all__`, or that it imports late."""
    body = ast.parse((SOURCE / f"{module.partition('.')[2] or '__init__'}.py").read_text()).body
    imported, lazy = {}, []
    for node in [it for each in body for it in (each.body if type(each) in NESTING else [each])]:
        if isinstance(node, ast.ImportFrom) and node.module != "typing":
            path = SOURCE.parent.joinpath(*node.module.split("."))
            found = definitions(path / "__init__.py" if path.is_dir() else path.with_suffix(".py"))
            imported |= {alias.name: found.get(alias.name, ("", None)) for alias in node.names}
            lazy += [alias.name for alias in node.names if alias.asname]
        elif isinstance(node, ast.Assign) and node.targets[0].id == "__all__":
            return {name: imported[name] for name in sorted(ast.literal_eval(node.value) + lazy)}
    raise ValueError(f"{module} has no __all__")


def api():
    parts = []
    for path in sorted(SOURCE.glob("[a-z]*.py"), key=lambda it: it.stem == "adapting"):
        parts.append(module_part(f"stepwell.{path.stem}"))
    return "\n\n".join([module_part("stepwell"), *parts])


def module_part(module):
    names = public_names(module)
    if lacking := [name for name, (_, text) in names.items() if not text]:
        raise ValueError(f"{lacking} in {module} have no docstring")
    rows = [(f"`{name}{call}`", text.splitlines()[0]) for name, (call, text) in names.items()]
    details = [f"::: {module}.{name}" for name in names if name != "PoolOptions"]
    return "\n\n".join([f"## {module}", table(("Name", "What it is"), *rows), *details])


def filled(page):
    """Returns a page's text as it should be."""

    def fill(found):
        special = {"options": options, "api": api, "run": run_options}
        write = special.get(found[2], lambda: command(found[2]))
        return f"{found[1]}\n{write()}\n\n{found[3]}"

    return MARKED.sub(fill, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page))
