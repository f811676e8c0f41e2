"""Gives workers the Gymnasium ids that the caller has registered."""

import warnings
from contextlib import suppress
from typing import Any

from gymnasium.envs.registration import EnvSpec, parse_env_id, registry

from stepwell._backends.pickling import Pickled

_NAMING = ("id", "namespace", "name", "version")


def export() -> dict[str, Pickled]:
    """Return each registered spec that can be pickled, by its id."""
    specs = {}
    for env_id, spec in list(registry.items()):
        if isinstance(spec, _SealedSpec):
            specs[env_id] = spec.sealed
        else:
            with suppress(Exception):  # An id that nobody uses must not stop the pool.
                specs[env_id] = Pickled.of(spec)
    return specs


def install(specs: dict[str, Pickled]) -> None:
    """Register the caller's specs in this worker, without unpickling them yet."""
    registry.update({env_id: _SealedSpec(env_id, sealed) for env_id, sealed in specs.items()})
    # Packages register their ids again when a worker imports them.
    warnings.filterwarnings("ignore", ".*Overriding environment")


class _SealedSpec(EnvSpec):
    """A spec that is unpickled on first use, so that unused ids cost the worker no imports."""

    def __init__(self, env_id: str, sealed: Pickled) -> None:
        self.id = env_id
        self.namespace, self.name, self.version = parse_env_id(env_id)
        self.sealed = sealed

    def __getattribute__(self, name: str) -> Any:
        if name not in (*_NAMING, "sealed", "__class__"):
            spec = self.sealed.open()
            self.__dict__ = vars(spec)
            self.__class__ = type(spec)
        return object.__getattribute__(self, name)
