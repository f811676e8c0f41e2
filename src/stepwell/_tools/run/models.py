"""Makes a script's models instances of our algorithms too, and times their rollouts and updates."""

import copyreg
import time
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import stepwell
from _stepwell_run import hooks
from stepwell import sb3
from stepwell._tools.run import report
from stepwell._training.algorithm import Fused

_LIBRARIES = "stable_baselines3.", "sb3_contrib."
_OURS = {"A2C", "DDPG", "DQN", "MaskablePPO", "PPO", "SAC", "TD3"}
_PARTS = {"collect_rollouts": "Rollouts", "train": "Updates"}

_classes: WeakValueDictionary[int, type] = WeakValueDictionary()


def new(base: type, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a new model that acts as an instance of `kind`. Python then calls its `__init__`."""
    if kind.__abstractmethods__ or "_is_made" in vars(kind):  # type: ignore[attr-defined]
        return None
    return object.__new__(_kept_class_for(kind))


def _kept_class_for(kind: type) -> type:
    return _classes.get(id(kind)) or _classes.setdefault(id(kind), _class_for(kind))


def _change_class(model: Any, kind: type) -> None:
    vars(object)["__class__"].__set__(model, _kept_class_for(kind))


def _class_for(kind: type) -> type:
    """Return a subclass in which the script's own classes come first, then ours, then SB3's."""
    stock = [it for it in kind.__mro__ if it.__module__.startswith(_LIBRARIES)]
    bases: tuple[type, ...] = (kind,)
    if stock[0].__name__ in _OURS and not issubclass(kind, Fused):
        ours = getattr(sb3, stock[0].__name__)
        bases = (ours,) if kind is stock[0] else (kind, ours)
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "__class__": property(lambda self: kind, _change_class),
        "__reduce_ex__": _reduce,
        "_is_made": True,
    }
    made = type(kind)(kind.__name__, bases, namespace)
    for name, part in _PARTS.items():
        if hasattr(made, name):
            setattr(made, name, _timed(made, name, part))
    return made


def _reduce(model: Any, protocol: int) -> Any:
    """Pickle a model as one of the script's own class, which needs no Stepwell."""
    maker, *others = super(type(model), model).__reduce_ex__(max(protocol, 2))
    is_usual = maker is copyreg.__newobj__  # type: ignore[attr-defined]
    return (maker, (model.__class__,), *others[1:]) if is_usual else (maker, *others)


def _timed(made: Any, name: str, part: str) -> Any:
    @wraps(getattr(made, name))
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = getattr(super(made, model), name)(*args, **kwargs)
        route = _route_of(model, name, part)
        if hooks.options.strict and route.is_slow:
            raise stepwell.StepwellError(f"with --strict: {made.__name__}'s {route}")
        if hooks.options.reports:
            report.add(made.__name__, route, time.perf_counter() - start)
        return result

    return method


def _route_of(model: Any, name: str, part: str) -> report.Route:
    if Fused not in type(model).__mro__:
        return report.Route(part, "", "Stepwell does not have this algorithm", True)
    routes = model._routes
    if part in routes.latest:
        return report.Route(part, *routes.latest[part])
    return report.Route(part, "", f"it has its own {name}", True)
