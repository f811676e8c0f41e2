"""Finds, from modules' source, the names whose values come from a clock, an id or chance.

Those differ between any two processes, and are no settings that a worker has missed.
"""

import ast
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType

_SOURCES = frozenset(
    {"time", "time_ns", "monotonic", "perf_counter", "process_time", "strftime", "ctime"}
    | {"localtime", "gmtime", "now", "utcnow", "today"}
    | {"getpid", "getppid", "get_ident", "current_process", "id", "hash", "getsockname"}
    | {"uuid1", "uuid4", "urandom", "random", "secrets", "default_rng", "randint", "choice"}
    | {"rand", "randn", "uniform", "token_hex", "getrandbits"}
    | {"mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"}
)


def per_process_names(modules: Iterable[ModuleType]) -> set[str]:
    """Return the variables, attributes, keywords and dict keys whose values differ by process."""
    definitions: list[tuple[str, ast.AST]] = []
    for module in modules:
        with suppress(OSError, TypeError, SyntaxError), warnings.catch_warnings(action="ignore"):
            definitions += _definitions(ast.parse(inspect.getsource(module)))
    found = {name for name, value in definitions if not _SOURCES.isdisjoint(_called(value))}
    uses = [(name, set(_whole_values(value))) for name, value in definitions]
    while more := {name for name, used in uses if name not in found and used & found}:
        found |= more
    return found


def _definitions(node: ast.AST, globals_: set[str] | None = None) -> Iterator[tuple[str, ast.AST]]:
    """Yield each name with what defines it. Within a function, `globals_` are those it declares."""
    if isinstance(node, ast.FunctionDef) and globals_ is None:
        yield node.name, node
        globals_ = {
            name for it in ast.walk(node) if isinstance(it, ast.Global) for name in it.names
        }
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            stored = [_name(it) for it in ast.walk(target) if _is_stored(it)]
            yield from ((it, node.value) for it in stored if globals_ is None or it in globals_)
    elif isinstance(node, ast.keyword) and node.arg and globals_ is None:
        yield node.arg, node.value
    elif isinstance(node, ast.Dict):
        keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
        yield from ((str(key), it) for key, it in zip(keys, node.values, strict=True) if key)
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, globals_)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store) and bool(_name(node))


def _called(value: ast.AST) -> Iterator[str]:
    """Yield the names in what is called, or is passed to be called, as `default_factory` is."""
    for node in ast.walk(value):
        if isinstance(node, ast.Call):
            yield from _names(node.func)
        elif isinstance(node, ast.keyword) and node.arg == "default_factory":
            yield from _names(node.value)


def _whole_values(value: ast.AST) -> Iterator[str]:
    """Yield the names that are used, leaving out those of which only a named part is taken."""
    if name := _name(value):
        yield name
    else:
        for child in ast.iter_child_nodes(value):
            yield from _whole_values(child)
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        yield from _whole_values(value.func.value)


def _names(value: ast.AST) -> Iterator[str]:
    return filter(None, map(_name, ast.walk(value)))


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")
