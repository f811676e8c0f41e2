"""Recognises a `call` that changes a setting, as trainers' callbacks make for a curriculum."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stepwell._pool.storage.plain_data import Encoder, NotPlainError

_SETTER = re.compile(r"set[_A-Z]")


def is_setter(name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> bool:
    """Return whether a call is named like `set_level`, with arguments that a file can hold."""
    if not (_SETTER.match(name) and (args or kwargs)):
        return False
    try:
        Encoder().encode([tuple(args), dict(kwargs or {})])
    except NotPlainError:
        return False
    return True
