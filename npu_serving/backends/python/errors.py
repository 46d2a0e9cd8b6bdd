"""Defines the errors that a Python model raises and receives, and maps them to ours."""

from enum import IntEnum

from npu_serving.core.errors import Cause, ServingError


def as_text(value: object) -> str:
    """Triton takes bytes wherever it takes text, and models pass it a tensor's elements."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.encode(errors="replace").decode()


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class _Code(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


_CAUSE_OF = {code: Cause[code.name.replace("ARG", "INPUT")] for code in _Code}
_CODE_OF = {cause: code for code, cause in _CAUSE_OF.items()} | {
    Cause.OVERLOADED: _Code.UNAVAILABLE,
    Cause.DEADLINE: _Code.UNAVAILABLE,
}


class TritonError:
    (UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG) = list(_Code)[:4]
    (UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED) = list(_Code)[4:]

    def __init__(self, message: str, code: int = _Code.INTERNAL) -> None:
        self._message, self._code = as_text(message), _Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message


def for_server(error: TritonError | object) -> ServingError:
    """Models also pass plain text and exceptions as a response's error."""
    cause = _CAUSE_OF[_Code(error.code())] if isinstance(error, TritonError) else Cause.INTERNAL
    return ServingError(cause, as_text(error))


def for_model(error: ServingError) -> TritonError:
    return TritonError(error.message, _CODE_OF.get(error.cause, _Code.INTERNAL))
