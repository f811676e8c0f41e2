"""Recognises the simulators of which a process can hold only one, without importing any."""

import sys
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from stepwell._util.attributes import own_attribute
from stepwell._worker.envs import mujoco_rendering

_MOST_MEMBERS = 2000
_BULLET_CLIENTS = range(16)  # A new client gets the lowest number that is free.


class ProcessWideCheck:
    """Recognises environments whose simulator can't share a process."""

    def __init__(self) -> None:
        self._scenes: set[int] = set()
        self._inherited_bullet = "pybullet" in sys.modules

    def reason(self, layers: Sequence[Any]) -> str | None:
        """Return why an environment can't share this process, as the end of "since they ...".

        Give it the layers of each environment of the process, outermost first.
        """
        if (scene := mujoco_rendering.scene_of(layers[-1])) is not None:
            self._scenes.add(scene)
        if len(self._scenes) > 1:
            return "render different MuJoCo scenes, which would share one OpenGL context"
        if self._uses_bullet():
            return "use PyBullet, whose default client is one world to a process"
        loaded = "stable_retro" in sys.modules or "retro" in sys.modules
        if loaded and any(type(it).__name__ == "RetroEmulator" for it in _members(layers)):
            return "use stable-retro, which has one emulator to a process"
        return None

    def _uses_bullet(self) -> bool:
        """A fork has whatever its caller imported, but simulates nothing without a client."""
        if (bullet := sys.modules.get("pybullet")) is None:
            return False
        return not self._inherited_bullet or any(map(bullet.isConnected, _BULLET_CLIENTS))


def _members(layers: Sequence[Any]) -> list[Any]:
    """Return the layers, their attributes, and those attributes' own."""
    found = level = list(layers)
    for _ in range(2):
        level = list(islice(chain.from_iterable(map(_attributes, level)), _MOST_MEMBERS))
        found = found + level
    return found


def _attributes(owner: Any) -> list[Any]:
    return list((own_attribute(owner, "__dict__") or {}).values())
