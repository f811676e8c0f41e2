"""Recognises the simulators of which a process can hold only one, without importing any."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from types import CodeType, FunctionType
from typing import Any

from stepwell._envs import mujoco_rendering

_MOST_MEMBERS = 2000
_BULLET_CLIENTS = range(4)


class ProcessWideCheck:
    """Recognises environments whose simulator can't share a process.

    Give `reason` the layers of each environment of the process, outermost first, as it is built.
    """

    def __init__(self) -> None:
        self._scenes: set[int] = set()
        self._inherited_clients = _bullet_clients()
        self._checks: dict[str, Callable[[Sequence[Any]], bool]] = {
            "use PyBullet's default client, which is one world to a process": self._default_client,
            "render different MuJoCo scenes, which would share one OpenGL context": self._scene,
            "use stable-retro, which has one emulator to a process": _has_emulator,
        }

    def reason(self, layers: Sequence[Any]) -> str | None:
        """Return why such environments can't share a process, or `None` if they can.

        The text completes a sentence that begins "Environments ...".
        """
        return next((reason for reason, applies in self._checks.items() if applies(layers)), None)

    def _default_client(self, layers: Sequence[Any]) -> bool:
        """Return whether the layers use PyBullet, and neither name nor make a client for it."""
        if (bullet := sys.modules.get("pybullet")) is None:
            return False
        functions = list(_methods(layers))
        codes = list(chain.from_iterable(_codes(function.__code__) for function in functions))
        stepping = [code for code in codes if "stepSimulation" in code.co_names]
        if stepping and all(map(_names_a_client, stepping)):
            return False
        makes_client = any("BulletClient" in code.co_names for code in codes)
        if makes_client or any(type(it).__name__ == "BulletClient" for it in _members(layers)):
            return False
        used = (it.__globals__.get(name) for it in functions for name in it.__code__.co_names)
        connected = _bullet_clients() > self._inherited_clients
        return bool(connected or stepping or any(each is bullet for each in used))

    def _scene(self, layers: Sequence[Any]) -> bool:
        """Note the layers' MuJoCo scene, and return whether the process now has several."""
        if (scene := mujoco_rendering.scene_of(layers[-1])) is not None:
            self._scenes.add(scene)
        return len(self._scenes) > 1


def _has_emulator(layers: Sequence[Any]) -> bool:
    loaded = "stable_retro" in sys.modules or "retro" in sys.modules
    return loaded and any(type(it).__name__ == "RetroEmulator" for it in _members(layers))


def _bullet_clients() -> int:
    """Count the connected ones among PyBullet's first few clients."""
    bullet = sys.modules.get("pybullet")
    return sum(map(bullet.isConnected, _BULLET_CLIENTS)) if bullet else 0


def _names_a_client(code: CodeType) -> bool:
    return any(type(it) is tuple and "physicsClientId" in it for it in code.co_consts)


def _methods(layers: Sequence[Any]) -> Iterator[FunctionType]:
    """Yield the methods of the layers, and of the objects that they hold, such as a robot."""
    for kind in {base for member in _members(layers) for base in type(member).__mro__}:
        yield from (member for member in vars(kind).values() if type(member) is FunctionType)


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _members(layers: Sequence[Any]) -> list[Any]:
    """Return the layers, their attributes, and those attributes' own."""
    found = level = list(layers)
    for _ in range(2):
        level = list(islice(chain.from_iterable(map(_attributes, level)), _MOST_MEMBERS))
        found = found + level
    return found


def _attributes(owner: Any) -> list[Any]:
    try:
        return list(object.__getattribute__(owner, "__dict__").values())
    except AttributeError:
        return []
