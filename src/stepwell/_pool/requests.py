"""Checks a caller's arguments and turns them into tickets. A mistake so reaches no worker."""

import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from stepwell._pool.crew import Crew
from stepwell._pool.line import Ticket
from stepwell._pool.options import ResetOptions
from stepwell._pool.selection import Selection
from stepwell._schema.actions import ActionCodec
from stepwell._shard.messages import Parcel
from stepwell._shard.settings import Setting, call_arguments, call_setting, reset_options_setting
from stepwell._shard.slot import SavedEnv

Seed: TypeAlias = int | Sequence[int | None] | None


class Requests:
    def __init__(self, crew: Crew, codec: ActionCodec) -> None:
        self._ledger = crew.ledger
        self._wrap = crew.transport.wrap
        self._encode = crew.transport.encode
        self._encode_builtin = crew.transport.encode_builtin
        self._prefetches = crew.rules.prefetch > 0
        self._pack = codec.pack
        self._seeds_by_episode = crew.rules.seeds_by_episode

    def step(self, selection: Selection, actions: Any) -> list[Ticket]:
        packed, builtin = self._pack(actions, len(selection.env_ids), selection.parts)
        encode = self._encode_builtin if builtin else self._encode
        tickets = []
        for share, own in zip(selection.shares, packed):  # noqa: B905
            request = ("step", share.subset, own)
            tickets.append(Ticket(share, request, encode(request)))
        return tickets

    def reset(self, selection: Selection, seed: Seed, options: ResetOptions) -> list[Ticket]:
        seeds = _seeds(selection.env_ids, seed, offset=not self._seeds_by_episode)
        parcels = self._options(selection, options)
        histories = [self._ledger.histories[env_id] for env_id in selection.env_ids]
        for position, own in enumerate(self._each(selection, options)):
            # An empty dict is what Gymnasium's `reset_mask` leaves. It overrides nothing.
            if not own and (self._prefetches or histories[position].settings.reset_options):
                parcels[position] = None
        known = [it.root_seed if own is None else own for own, it in zip(seeds, histories)]  # noqa: B905
        roots = [secrets.randbits(63) if root is None else root for root in known]
        tickets = self._tickets(selection, "reset", self._encode_builtin, roots, seeds, parcels)
        for history, root in zip(histories, roots, strict=True):
            history.root_seed = root
        return tickets

    def call(
        self, selection: Selection, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> list[Ticket]:
        return self._alike(selection, "call", name, self._wrap(call_arguments(name, args, kwargs)))

    def map(self, selection: Selection, function: Callable[[Any], Any]) -> list[Ticket]:
        return self._alike(selection, "map", self._wrap(function))

    def restore(self, selection: Selection, saved: list[SavedEnv]) -> list[Ticket]:
        return self._tickets(selection, "restore", self._encode, saved)

    def rebuild(self, selection: Selection) -> list[Ticket]:
        return self._alike(selection, "discard")

    def get_attr(self, selection: Selection, name: str) -> list[Ticket]:
        return self._alike(selection, "get_attr", name)

    def broadcast(
        self, selection: Selection, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> list[Ticket]:
        setting = call_setting(name, args, kwargs, self._wrap)
        return self._apply(selection, [setting] * len(selection.env_ids))

    def set_attr(self, selection: Selection, name: str, values: Any) -> list[Ticket]:
        count = len(selection.env_ids)
        values = values if isinstance(values, list | tuple) else [values] * count
        parcels = self._parcels(one_each(values, count, "values"))
        return self._apply(selection, [Setting("set_attr", name, parcel) for parcel in parcels])

    def set_reset_options(self, selection: Selection, options: ResetOptions) -> list[Ticket]:
        parcels = self._options(selection, options)
        return self._apply(selection, list(map(reset_options_setting, parcels)))

    def _apply(self, selection: Selection, settings: list[Setting]) -> list[Ticket]:
        return self._tickets(selection, "apply", self._encode_builtin, settings)

    def _each(self, selection: Selection, options: ResetOptions) -> Sequence[Any]:
        count = len(selection.env_ids)
        each = options if isinstance(options, list | tuple) else [options] * count
        return one_each(each, count, "options")

    def _options(self, selection: Selection, options: ResetOptions) -> list[Parcel | None]:
        each = self._each(selection, options)
        for own in each:
            if not (own is None or isinstance(own, Mapping)):
                raise TypeError(f"options must be a dict, or one for each environment: {own!r}")
        parcels = self._parcels(each)
        return [None if own is None else parcel for own, parcel in zip(each, parcels, strict=True)]

    def _parcels(self, values: Sequence[Any]) -> list[Parcel]:
        distinct = {id(value): value for value in values}
        parcels = {key: self._wrap(value) for key, value in distinct.items()}
        return [parcels[id(value)] for value in values]

    def _alike(self, selection: Selection, method: str, *arguments: Any) -> list[Ticket]:
        requests = [(method, share.subset, *arguments) for share in selection.shares]
        payloads = map(self._encode_builtin, requests)
        return list(map(Ticket, selection.shares, requests, payloads))

    def _tickets(
        self, selection: Selection, method: str, encode: Callable[[Any], Any], *columns: list[Any]
    ) -> list[Ticket]:
        """Each of `columns` has a value for each environment."""
        by_share = zip(selection.shares, *map(selection.split, columns), strict=True)
        requests = [(method, share.subset, *own) for share, *own in by_share]
        return list(map(Ticket, selection.shares, requests, map(encode, requests)))


def one_each(values: Sequence[Any], count: int, name: str) -> Sequence[Any]:
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} environments")
    return values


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
        raise ValueError(f"a seed must be a whole number from 0 up, not {seed!r}")
    return operator.index(seed)
