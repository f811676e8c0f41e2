"""Checks a caller's arguments and turns them into commands. A mistake so reaches no worker."""

import operator
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium.error import Error as GymnasiumError

from stepwell._backends.base import Backend
from stepwell._backends.handle import Future
from stepwell._buffers.actions import ActionCodec
from stepwell._errors import error_of
from stepwell._pool.options import ResetOptions
from stepwell._pool.partition import EnvSubset
from stepwell._protocol.commands import Apply, Call, Command, Rebuild, Reset, Restore, Step
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.settings import Setting, call_arguments, reset_options_setting, topic_of
from stepwell._protocol.state import EnvState, History
from stepwell._util.arguments import one_each
from stepwell._util.attributes import call_attribute, call_function, get_attribute

Seed: TypeAlias = int | Sequence[int | None] | None
"""What `reset` takes as `seed`: one number, or one for each environment."""


class CommandBuilder:
    """Each method returns a future for each worker that it concerns, ready to be submitted."""

    def __init__(
        self, backend: Backend, codec: ActionCodec, histories: list[History], seeds_by_episode: bool
    ) -> None:
        self._histories = histories
        self._roots: dict[int, int | None] = {}
        """The root seeds that were sent last. A history gets its own once the reset is done."""
        self._wrap: Callable[[Any], Payload] = backend.wrap
        self._wrap_copy = backend.wrap
        self._encode = backend.encode
        self._pack = codec.pack
        self._seeds_by_episode = seeds_by_episode

    def pass_by_reference(self) -> None:
        """Stop copying the caller's values, which is possible only within one process."""
        self._wrap = ByReference

    def step(self, subset: EnvSubset, actions: Any) -> list[Future]:
        packed, futures = self._pack(actions, len(subset.env_ids), subset.positions), []
        for part, own in zip(subset.parts, packed):  # noqa: B905
            command = Step(part.rows, own)
            futures.append(Future(part, command, self._encode(command)))
        return futures

    def reset(self, subset: EnvSubset, seed: Seed, options: ResetOptions) -> list[Future]:
        """Also gives a root seed to each environment that has none, or that is given a seed."""
        seeds = _seeds(subset.env_ids, seed, offset=not self._seeds_by_episode)
        each = _options_of_each(subset, options)
        histories = [self._histories[env_id] for env_id in subset.env_ids]
        # An empty dict, as Gymnasium's `reset_mask` leaves, overrides no `reset_options`.
        given = [
            None if not own and history.settings.reset_options else own
            for own, history in zip(each, histories, strict=True)
        ]
        known = [
            self._roots.get(env_id, history.root_seed) if own is None else own
            for own, env_id, history in zip(seeds, subset.env_ids, histories, strict=True)
        ]
        roots = [secrets.randbits(63) if root is None else root for root in known]
        payloads = _options_payloads(given, self._wrap)
        columns = subset.split(roots), subset.split(seeds), subset.split(payloads)
        by_part = zip(subset.parts, *columns, strict=True)
        futures = self._futures(subset, [Reset(part.rows, *own) for part, *own in by_part])
        self._roots.update(zip(subset.env_ids, roots, strict=True))
        return futures

    def restore(
        self, subset: EnvSubset, states: list[EnvState], keeps_histories: bool
    ) -> list[Future]:
        by_part = zip(subset.parts, subset.split(states), strict=True)
        commands = [Restore(own, None, part.rows, keeps_histories) for part, own in by_part]
        futures = self._futures(subset, commands)
        for env_id, state in zip(subset.env_ids, states, strict=True):
            self._roots[env_id] = state.history.root_seed
        return futures

    def rebuild(self, subset: EnvSubset) -> list[Future]:
        return self._futures(subset, [Rebuild(part.rows) for part in subset.parts])

    def call(
        self, subset: EnvSubset, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> list[Future]:
        stage = Stage.RENDER if name == "render" else Stage.CALL
        call = self._wrap((name, *call_arguments(name, args, kwargs)))
        return self._run(subset, call_attribute, call, stage)

    def map(self, subset: EnvSubset, function: Callable[[Any], Any]) -> list[Future]:
        return self._run(subset, call_function, self._wrap(function))

    def get_attr(self, subset: EnvSubset, name: str) -> list[Future]:
        return self._run(subset, get_attribute, ByReference(name))

    def broadcast(
        self,
        subset: EnvSubset,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        is_tentative: bool = False,
    ) -> list[Future]:
        arguments = call_arguments(name, args, kwargs)
        topic = topic_of(*arguments) if any(arguments) else None
        setting = Setting("call", name, self._wrap(arguments), topic, is_tentative, any(arguments))
        return self._apply(subset, [setting] * len(subset.env_ids))

    def set_attr(self, subset: EnvSubset, name: str, values: Any) -> list[Future]:
        count = len(subset.env_ids)
        values = values if isinstance(values, list | tuple) else [values] * count
        payloads = _payloads(one_each(values, count, "values"), self._wrap)
        return self._apply(subset, [Setting("set_attr", name, payload) for payload in payloads])

    def set_reset_options(self, subset: EnvSubset, options: ResetOptions) -> list[Future]:
        # Always a copy, so that an environment that changes its options can't change later ones.
        payloads = _options_payloads(_options_of_each(subset, options), self._wrap_copy)
        return self._apply(subset, list(map(reset_options_setting, payloads)))

    def _run(
        self,
        subset: EnvSubset,
        function: Callable[[Any, Any], Any],
        argument: Payload,
        stage: Stage = Stage.CALL,
    ) -> list[Future]:
        return self._futures(
            subset, [Call(it.rows, function, argument, stage) for it in subset.parts]
        )

    def _apply(self, subset: EnvSubset, settings: list[Setting]) -> list[Future]:
        by_part = zip(subset.parts, subset.split(settings), strict=True)
        return self._futures(subset, [Apply(part.rows, own) for part, own in by_part])

    def _futures(self, subset: EnvSubset, commands: Iterable[Command]) -> list[Future]:
        by_part = zip(subset.parts, commands, strict=True)
        return [Future(part, command, self._encode(command)) for part, command in by_part]


def _options_of_each(subset: EnvSubset, options: ResetOptions) -> Sequence[Any]:
    count = len(subset.env_ids)
    each = one_each(
        options if isinstance(options, list | tuple) else [options] * count, count, "options"
    )
    for own in each:
        if not (own is None or isinstance(own, Mapping)):
            raise TypeError(f"options must be a dict, or one for each environment: {own!r}")
    return each


def _options_payloads(each: Sequence[Any], wrap: Callable[[Any], Payload]) -> list[Payload | None]:
    payloads = _payloads(each, wrap)
    return [None if own is None else payload for own, payload in zip(each, payloads, strict=True)]


def _payloads(values: Sequence[Any], wrap: Callable[[Any], Payload]) -> list[Payload]:
    distinct = {id(value): value for value in values}
    payloads = {key: wrap(value) for key, value in distinct.items()}
    return [payloads[id(value)] for value in values]


def _seeds(env_ids: list[int], seed: Any, offset: bool) -> list[int | None]:
    if seed is None:
        return [None] * len(env_ids)
    if hasattr(seed, "tolist"):
        seed = seed.tolist()
    if isinstance(seed, Sequence):
        seeds = one_each(seed, len(env_ids), "the seed list")
        return [None if own is None else _checked_seed(own) for own in seeds]
    first = _checked_seed(seed)
    return [first + env_id if offset else first for env_id in env_ids]


def _checked_seed(seed: Any) -> int:
    if not hasattr(seed, "__index__") or seed < 0:
        message = f"a seed must be a whole number from 0 up, not {seed!r}"
        raise error_of((ValueError, TypeError, GymnasiumError), message)
    return operator.index(seed)
