"""A drop-in replacement for Gymnasium's `SyncVectorEnv`."""

from collections.abc import Iterable
from typing import Any, Self

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from stepwell import Pool
from stepwell._adapters import direct_calls
from stepwell._adapters.env_proxy import EnvList
from stepwell._adapters.gymnasium import AsyncVectorEnv
from stepwell._adapters.gymnasium_arguments import split_name
from stepwell._util.attributes import call_attribute
from stepwell.adapting import EnvFactory, InProcess


class SyncVectorEnv(AsyncVectorEnv):
    """Steps environments one after another in the calling process.

    It takes the arguments of `gymnasium.vector.SyncVectorEnv`, and any option of `Pool` that works
    with `workers=0`. It can be deep-copied and pickled if its environments and factories can.

    Attributes:
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell"

    def __init__(
        self,
        env_fns: Iterable[EnvFactory],
        copy: bool = True,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        self.closed = True  # Until there is something to close.
        if options.setdefault("workers", 0) != 0:
            raise ValueError(
                f'SyncVectorEnv and mode "sync" mean workers=0, but workers={options["workers"]!r}'
                '; use AsyncVectorEnv or mode "async"'
            )
        options.update(copy=copy, observation_mode=observation_mode, autoreset_mode=autoreset_mode)
        super().__init__(env_fns, **options)

    @property
    def envs(self) -> list[Any]:
        """The environment objects. One that is assigned to an index is stepped from then on."""
        if self._options.get("prefetch") and not self.pool.closed:
            self._objects[:] = self.pool.map(lambda env: env)  # The latest built may be a spare.
        return EnvList(self._objects, self._replace)

    @envs.setter
    def envs(self, envs: Iterable[Any]) -> None:
        self.envs[:] = envs

    def call(self, name: str | None = None, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call any method of each environment, even `reset` or `step`, and even after `close`."""
        name, kwargs = split_name(name, kwargs)
        if self.closed:
            return tuple(call_attribute(env, (name, args, kwargs)) for env in self._objects)
        if name not in direct_calls.METHODS:
            return super().call(name, *args, **kwargs)
        self._begin("call")
        pool, everyone = self.pool, range(self.num_envs)
        recording = direct_calls.option_that_records(pool)
        # Otherwise the call goes straight to the objects, so that, as in Gymnasium, an autoreset
        # that was due still happens.
        must_see_it = recording or pool.needs_reset or self._options.get("prefetch")
        if must_see_it and direct_calls.is_plain_reset(name, args, kwargs):
            return tuple(direct_calls.reset_through_pool(pool, everyone, *args, **kwargs))
        direct_calls.check_unrecorded(name, pool)
        return direct_calls.call_on_objects(pool, everyone, name, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        self._begin("a copy")
        position = self._in_process.position()
        return {**vars(self), "pool": position, "_in_process": None, "_call": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.pool = self._pool_over(self.env_fns, ready=list(self._objects))
        self._in_process.go_on_from(state["pool"])

    def __copy__(self) -> Self:
        """Return a copy that shares the pool, as two pools can't step the same objects."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def _new_pool(self, env_fns: Iterable[EnvFactory], options: dict[str, Any]) -> Pool:
        factories = list(env_fns)
        self._options = options
        self._objects: list[Any] = [None] * len(factories)
        return self._pool_over(factories, ready=list(self._objects))

    def _pool_over(self, env_fns: Iterable[EnvFactory], ready: list[Any]) -> Pool:
        """Build a pool that starts with the objects in `ready`, and builds any that is `None`."""
        factories = [
            _RecordingFactory(self._objects, index, env_fn, env)
            for index, (env_fn, env) in enumerate(zip(env_fns, ready, strict=True))
        ]
        pool = Pool(factories, **self._options)
        self._in_process = InProcess(pool)
        return pool

    def _replace(self, index: int, env: Any) -> None:
        self._in_process.replace(index, env)
        self._objects[index] = env


class _RecordingFactory:
    """A factory that notes each object it returns, so that `envs` follows restarts.

    `ready`, unless it is `None`, is returned first, in place of a new object.
    """

    def __init__(self, objects: list[Any], index: int, env_fn: EnvFactory, ready: Any) -> None:
        self._objects, self._index, self._env_fn, self._ready = objects, index, env_fn, ready

    def __call__(self) -> Any:
        env = self._env_fn() if self._ready is None else self._ready
        self._objects[self._index], self._ready = env, None
        return env
