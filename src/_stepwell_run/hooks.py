"""Gives the classes that we replace a `__new__`, as soon as their modules have been imported.

The classes themselves stay in place. So it does not matter how or when a script has imported them,
and `super(PPO, self)`, a patch of `PPO` or a pickle of it mean what they did.
"""

import atexit
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal, NamedTuple


class Options(NamedTuple):
    parallel: bool = False
    on_failure: str | None = None
    strict: bool = False
    reports: bool = False
    """Whether to print the routes and times at the end."""


options = Options()
_has_forked = False

_MODELS, _VEC_ENVS = "stepwell._tools.run.models", "stepwell._tools.run.vec_envs"
_REPLACED = {
    "stable_baselines3.common.base_class": ("BaseAlgorithm", _MODELS),
    "stable_baselines3.common.vec_env.dummy_vec_env": ("DummyVecEnv", _VEC_ENVS),
    "stable_baselines3.common.vec_env.subproc_vec_env": ("SubprocVecEnv", _VEC_ENVS),
    "gymnasium.vector.async_vector_env": ("AsyncVectorEnv", _VEC_ENVS),
    "gymnasium.vector.sync_vector_env": ("SyncVectorEnv", _VEC_ENVS),
}
"""By its module, the name of each class, and the module whose `new` makes its instances."""


def install(
    *,
    parallel: bool = False,
    on_failure: Literal["raise", "restart", "replay"] | None = None,
    strict: bool = False,
) -> None:
    """Speed up the SB3 models and parallel vector environments that are made from now on.

    It is `stepwell run` for a notebook, and its arguments are that command's options. It does not
    matter whether SB3 has been imported yet.
    """
    if on_failure not in (None, "raise", "restart", "replay"):
        raise ValueError(f'on_failure must be "raise", "restart" or "replay", not {on_failure!r}')
    begin(Options(parallel, on_failure, strict, options.reports))


def begin(chosen: Options) -> None:
    """Begin to replace instances. A second call only changes the options."""
    global options
    options = chosen
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        for name in _REPLACED.keys() & sys.modules.keys():
            _hook(sys.modules[name])
        if chosen.reports:
            atexit.register(_say_what_had_no_effect, os.getpid())
            if hasattr(os, "register_at_fork"):  # A fork has the hooks, and reports for itself.
                os.register_at_fork(after_in_parent=_note_fork)


def _note_fork() -> None:
    global _has_forked
    _has_forked = True


def _say_what_had_no_effect(pid: int) -> None:
    if os.getpid() != pid:
        return
    if options.on_failure and not getattr(sys.modules.get(_VEC_ENVS), "has_moved_any", False):
        message = "--on-failure had no effect, since no vector environment was moved to workers"
        print(f"stepwell: {message}.", file=sys.stderr)
    expects_models = "stable_baselines3" in sys.modules or options.strict
    if expects_models and _MODELS not in sys.modules and not _has_forked:
        message = "this process made no model. A new Python that it starts needs stepwell.install()"
        print(f"stepwell: {message}.", file=sys.stderr)


def _hook(module: ModuleType) -> None:
    name, maker = _REPLACED[module.__name__]
    base = getattr(module, name)

    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        made = import_module(maker).new(base, kind, args, kwargs)
        return object.__new__(kind) if made is None else made

    base.__new__ = _Constructor(new)


class _Constructor:
    """A class's `__new__`, which shows `inspect.signature` the arguments of its `__init__`."""

    def __init__(self, new: Any) -> None:
        self._new = new

    def __get__(self, instance: Any, kind: Any) -> Any:
        def new(*args: Any, **kwargs: Any) -> Any:
            return self._new(*args, **kwargs)

        new.__wrapped__ = kind.__init__  # type: ignore[attr-defined]
        return new


class _Finder:
    """Finds a module of `_REPLACED` through the later finders, and hooks it once it has run."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _REPLACED:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        others = [it for it in later if hasattr(it, "find_spec")]
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _hook(module)
