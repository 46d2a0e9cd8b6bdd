"""Defines the errors that a Python model raises and receives, and maps them to ours."""

from enum import IntEnum

from npu_serving.backends.python import arguments
from npu_serving.backends.python.messages import pack_error
from npu_serving.core.errors import Cause, ServingError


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
_CODE_OF = {
    **{cause: code for code, cause in _CAUSE_OF.items()},
    Cause.OVERLOADED: _Code.UNAVAILABLE,
    Cause.DEADLINE: _Code.UNAVAILABLE,
}


class TritonError:
    (UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG) = list(_Code)[:4]
    (UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED) = list(_Code)[4:]

    def __init__(self, message: str, code: _Code = _Code.INTERNAL) -> None:
        if not isinstance(code, _Code):
            raise arguments.wrong_type("an error's code", "such as TritonError.INTERNAL", code)
        self._message, self._code = arguments.text("an error's message", message), code

    def message(self) -> str:
        return self._message

    def code(self) -> _Code:
        return self._code

    def __str__(self) -> str:
        return self._message


def for_server(error: TritonError) -> dict[str, str]:
    return pack_error(_CAUSE_OF[error._code], error._message)


def for_model(error: ServingError) -> TritonError:
    return TritonError(error.message, _CODE_OF.get(error.cause, _Code.INTERNAL))
