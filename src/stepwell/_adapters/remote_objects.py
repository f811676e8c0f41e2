"""Lets the caller read and change the objects that an environment holds in its worker.

A plain copy would lose a change that is made in place. So the worker keeps each mutable object of a
reply for as long as the caller has a stand-in for it. Workers import this module.
"""

import copy
import inspect
import operator
import secrets
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any, NamedTuple

import numpy as np

from stepwell import Pool
from stepwell._adapters.shared_objects import IMMUTABLE
from stepwell._util.attributes import core_of

_IN_PLACE = [f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor")]
_CHANGING_METHODS = (
    *("add", "append", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "remove"),
    *("reverse", "setdefault", "sort", "update", "__setitem__", "__delitem__", *_IN_PLACE),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
)

_kept: dict[int, tuple[Any, list[Any]]] = {}
"""In a worker: by reply, the instance that gave it, and its mutable objects."""
_unused: weakref.WeakKeyDictionary[Pool, dict[int, list[int]]] = weakref.WeakKeyDictionary()
"""In the caller: by environment, the replies of which no stand-in is left."""


class _Address(NamedTuple):
    """Names a kept object. Without a `reply`, place 0 is the environment and 1 its `unwrapped`."""

    reply: int | None
    place: int


class _Mutable(NamedTuple):
    """Takes a kept object's place in a reply. Only a container has `content`."""

    place: int
    content: Any


class RemoteRef:
    """Refers to one object of one environment, and runs functions on it in its worker.

    `reply`, which the references to the objects of one reply share, keeps those alive.
    """

    def __init__(
        self, pool: Pool, env_id: int, before_use: Callable[[], None], place: int, reply: Any = None
    ) -> None:
        self.pool, self.env_id, self.before_use, self._reply = pool, env_id, before_use, reply
        self.address = _Address(reply and reply.key, place)

    @property
    def rebuilds(self) -> bool:
        """Whether the pool may replace the instance with one that has only its settings."""
        options = self.pool.options
        names = "journal", "prefetch", "recycle_after"
        return options["on_failure"] != "raise" or any(options[name] for name in names)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return `function(the_object, ...)`, with a stand-in for each mutable object in that."""
        reply = _Reply()
        weakref.finalize(reply, self._unused_replies.append, reply.key)
        return self._stand_in(self._send(reply.key, function, args, kwargs), reply)

    def fetch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return a plain copy of `function(the_object, ...)`."""
        return self._send(None, function, args, kwargs)

    def change(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that changes the object, unless a new instance would lack the change."""
        if self.rebuilds:
            raise TypeError(
                f"environment {self.env_id} may be rebuilt, and would then lack a change in place. "
                "Change a copy.deepcopy of the attribute and assign that, or use pool.broadcast"
            )
        return self.run(_call_method, name, *args, **kwargs)

    @property
    def _unused_replies(self) -> list[int]:
        return _unused.setdefault(self.pool, defaultdict(list))[self.env_id]

    def _send(self, key: int | None, function: Any, args: Any, kwargs: Any) -> Any:
        self.before_use()
        args = [self.address, *map(self._argument, args)]
        kwargs = {name: self._argument(value) for name, value in kwargs.items()}
        released = [self._unused_replies.pop() for _ in range(len(self._unused_replies))]
        request = partial(_run, released, key, function, args, kwargs)
        return self.pool.map(request, env_ids=[self.env_id])[0]

    def _argument(self, value: Any) -> Any:
        """Return a value as it is sent. A stand-in becomes its object again, or else a copy."""
        if not issubclass(type(value), RemoteObject):
            return value
        is_here = (value._remote_ref.pool, value._remote_ref.env_id) == (self.pool, self.env_id)
        return value._remote_ref.address if is_here else copied(value)

    def _stand_in(self, value: Any, reply: "_Reply") -> Any:
        if type(value) is not _Mutable:
            return _map_items(partial(self._stand_in, reply=reply), value)
        ref = RemoteRef(self.pool, self.env_id, self.before_use, value.place, reply)
        if value.content is None:
            return RemoteObject(ref)
        content = _map_items(partial(self._stand_in, reply=reply), value.content)
        plain: Any = type(content)
        kind = _container_class(plain)
        if plain is np.ndarray:
            container = content.copy().view(kind)
            # A write through a view or NumPy's `out=` would not reach the worker.
            container.flags.writeable = False
        else:
            container = kind(content)
        container._remote_ref = ref
        return container


class _Reply:
    def __init__(self) -> None:
        self.key = secrets.randbits(63)


class RemoteObject:
    """Stands in for an object in a worker. Every use reaches the object as it is then."""

    _remote_ref: RemoteRef

    def __init__(self, ref: RemoteRef) -> None:
        vars(self)["_remote_ref"] = ref

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The object's class, which `isinstance` looks at."""
        return type(self) if self._remote_ref.pool.closed else self._remote_ref.fetch(type)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._remote_ref.run(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_ref.change("__setattr__", name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._remote_ref.change("__setitem__", key, value)

    def __getitem__(self, key: Any) -> Any:
        return self._remote_ref.run(operator.getitem, key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._remote_ref.run(operator.call, *args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self._remote_ref.run(tuple))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((copied(self),), 0)

    def _fetch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._remote_ref.fetch(function, *args, **kwargs)

    __bool__, __len__ = partialmethod(_fetch, bool), partialmethod(_fetch, len)
    __contains__, __float__ = partialmethod(_fetch, operator.contains), partialmethod(_fetch, float)
    __eq__, __hash__ = partialmethod(_fetch, operator.eq), partialmethod(_fetch, hash)
    __repr__, __array__ = partialmethod(_fetch, repr), partialmethod(_fetch, np.array)


def copied(value: Any) -> Any:
    """Return a copy of a stand-in's object, and any other value as it is."""
    return (
        value._remote_ref.fetch(copy.deepcopy) if issubclass(type(value), RemoteObject) else value
    )


class _RemoteContainer:
    """A list, dict, set or array as it was when read. A change to it is made in the worker too."""

    _remote_ref: RemoteRef | None = None
    """`None` in an array that was derived from one, such as a slice or a copy."""

    def _change(self: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._remote_ref is None:
            return getattr(super(), name)(*args, **kwargs)
        result = self._remote_ref.change(name, *args, **kwargs)
        now = self._remote_ref.run(_itself)
        plain: Any = type(self).__bases__[1]
        if plain is np.ndarray:
            self.base[...] = now
        else:
            plain.clear(self)
            plain.__init__(self, now)
        return self if name in _IN_PLACE else result

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        plain = np.array if isinstance(self, np.ndarray) else type(self).__bases__[1]
        return plain, (plain(self),)


@cache
def _container_class(kind: type) -> Any:
    names = [name for name in _CHANGING_METHODS if hasattr(kind, name)]
    methods: dict[str, Any] = {
        name: partialmethod(_RemoteContainer._change, name) for name in names
    }
    if kind is np.ndarray:  # Deep copies and the results of arithmetic are plain.
        methods["__deepcopy__"] = lambda self, _: np.array(self)
        methods["__array_wrap__"] = lambda _, result, *args: np.asarray(result)[()]
    return type(kind.__name__, (_RemoteContainer, kind), methods)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each item of a list, tuple or dict. Any other value is returned."""
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _itself(value: Any) -> Any:
    return value


def _call_method(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(target, name)(*args, **kwargs)


def _run(
    released: list[int], key: int | None, function: Any, args: Any, kwargs: Any, env: Any
) -> Any:
    """Call a function in the worker, and keep the mutable objects of its result under `key`."""

    def find(value: Any) -> Any:
        if type(value) is not _Address:
            return value
        if value.reply is None:
            return core_of(env) if value.place else env
        owner, objects = _kept.get(value.reply, (None, []))
        if owner is not env:
            raise ReferenceError("this object's environment has been replaced; read it again")
        return objects[value.place]

    def keep(value: Any) -> Any:
        if type(value) is tuple or isinstance(value, (*IMMUTABLE, frozenset, type)):
            return _map_items(keep, value)
        objects.append(value)
        is_numbers = type(value) is np.ndarray and not value.dtype.hasobject
        is_container = is_numbers or type(value) in (list, dict, set)
        return _Mutable(len(objects) - 1, _map_items(keep, value) if is_container else None)

    for each in released:
        _kept.pop(each, None)
    result = function(*map(find, args), **_map_items(find, kwargs))
    if key is None or inspect.isawaitable(result):
        return result
    objects: list[Any] = []
    _kept[key] = env, objects
    return keep(result)
