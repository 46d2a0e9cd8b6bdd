"""Checks the arguments that a model passes to the API. It refuses those that Triton refuses."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

_Kind = TypeVar("_Kind")


def wrong_type(what: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {wanted}, not {type(value).__name__}")


def instance(what: str, value: object, kind: type[_Kind]) -> _Kind:
    if not isinstance(value, kind):
        raise wrong_type(what, f"a {kind.__name__.lstrip('_')}", value)
    return value


def text(what: str, value: object) -> str:
    """Triton takes bytes wherever it takes text, and models pass it a tensor's elements."""
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if not isinstance(value, (bytes, bytearray)):
        raise wrong_type(what, "a str or bytes", value)
    return value.decode(errors="replace")


def integer(what: str, value: Any, least: int, end: int) -> int:
    if isinstance(value, (float, str, bytes)) or not hasattr(value, "__int__"):
        raise wrong_type(what, "an int", value)
    if not least <= (number := int(value)) < end:
        raise TypeError(f"{what} must be from {least} to {end - 1}, not {number}")
    return number


def real(what: str, value: Any) -> float:
    if not hasattr(value, "__float__") or isinstance(value, (str, bytes)):
        raise wrong_type(what, "a number", value)
    return float(value)


def flag(what: str, value: object) -> bool:
    if value is None or not hasattr(value, "__bool__"):
        raise wrong_type(what, "a bool", value)
    return bool(value)


def listed(what: str, values: object) -> list[Any]:
    if type(values) is list:
        return values[:]
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise wrong_type(what, "a list", values)
    return list(values)
