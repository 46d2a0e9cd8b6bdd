"""Copies a user's op object, so that each request in flight has its own."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

_Object = TypeVar("_Object")


def own_copy(original: _Object, shared: Iterable[object] = ()) -> _Object:
    """Deep, except for `shared` and for attributes that cannot be copied, such as locks."""
    twin = copy.copy(original)
    copied: dict[int, object] = {id(each): each for each in shared} | {id(original): twin}
    for name, value in vars(original).items():
        with suppress(Exception):
            # A copy that fails half way must leave nothing for the next attribute to find.
            attempt = dict(copied)
            vars(twin)[name] = copy.deepcopy(value, attempt)
            copied = attempt
    return twin
