"""Finds the names and folders by which another process can import the caller's functions."""

import ast
import importlib.util
import os
import site
import symtable
import sys
import sysconfig
import threading
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any


def import_name(target: Any) -> str | None:
    """Return the `module:name` that imports a function or class, or `None` if there is none.

    `target` may also be an entry point that is such a name already.
    """
    if isinstance(target, str):
        module, _, name = target.partition(":")
        return _in_script(name) if module == "__main__" else target
    module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    own = sys.modules.get(module)
    if reduce(lambda owner, part: getattr(owner, part, None), name.split("."), own) is target:
        return _in_script(name) if module == "__main__" else f"{module}:{name}"
    # A lambda or an inner function can still be some module's global.
    for module, holder in list(sys.modules.items()):
        if module not in ("__main__", "__mp_main__", "builtins"):
            for name, value in list(_namespace(holder).items()):
                if value is target:
                    return f"{module}:{name}"
    return None


def script_name() -> str | None:
    """Return the name under which the running script can be imported, if it has one."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    path = Path(getattr(main, "__file__", "")).resolve()
    return path.stem if path.suffix == ".py" and "." not in path.stem else None


def import_folders(names: list[str]) -> list[str]:
    """Return the entries of `sys.path` that hold the caller's modules, loaded or among `names`."""
    roots = {name.partition(":")[0].partition(".")[0] for name in names}
    places = {_folder_of(root) for root in roots - {"__main__"}}
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in ("stepwell", "__main__", "__mp_main__"):
            places.add(_folder_of_spec(_namespace(module).get("__spec__")))
    standard = [*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib"))]
    standard += [*site.getsitepackages(), site.getusersitepackages()]
    installed = [Path(folder).resolve() for folder in standard]
    entries = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
    return [
        str(entry)
        for entry in entries
        if entry in places and not any(map(entry.is_relative_to, installed))
    ]


def _namespace(module: Any) -> dict[str, Any]:
    """Return a module's globals. Unlike `vars`, this does not run a lazily imported module."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def _folder_of(module: str) -> Path | None:
    try:
        return _folder_of_spec(importlib.util.find_spec(module))
    except (ImportError, ValueError):
        return None


def _folder_of_spec(spec: Any) -> Path | None:
    """Return the folder that must be on `sys.path` to import a top-level module or package."""
    folders = getattr(spec, "submodule_search_locations", None)
    own = next(iter(folders), None) if folders else getattr(spec, "origin", None)
    return Path(own).parent.resolve() if isinstance(own, str) and os.sep in own else None


def _in_script(name: str) -> str | None:
    """Return `script:name` for a name in the running script, if it is safe to import from there.

    Importing the script must not run it again, and must define all that `name` needs.
    """
    main, script = sys.modules["__main__"], script_name()
    try:
        source = importlib.util.decode_source(Path(main.__file__ or "").read_bytes())
        statements, table = ast.parse(source).body, symtable.symtable(source, "script", "exec")
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None
    guards = [each for each in statements if _is_main_guard(each)]
    line = _running_line(vars(main))
    if not script or not any(it.lineno <= line <= (it.end_lineno or 0) for it in guards):
        return None
    rest = ast.unparse(ast.Module([each for each in statements if each not in guards], []))
    symbols = symtable.symtable(rest, "script", "exec").get_symbols()
    defined = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    needed = [name.partition(".")[0]]
    for each in needed:
        if each not in defined:
            return None
        for scope in table.get_children():
            if scope.get_name() == each:
                used = {it for it in _globals_of(scope) if it in vars(main) and it[:2] != "__"}
                needed += used.difference(needed)
    return f"{script}:{name}"


def _is_main_guard(statement: ast.stmt) -> bool:
    tests = "__name__ == '__main__'", "'__main__' == __name__"
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in tests


def _running_line(namespace: dict[str, Any]) -> int:
    """Return the line of the script's top level that is still running, or 0."""
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    line = 0
    while frame:
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    return line


def _globals_of(scope: symtable.SymbolTable) -> Iterator[str]:
    """Yield the global names that a scope uses, and those that its inner scopes use."""
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _globals_of(inner)
