"""Keeps requests' bodies out of the log. Any error that a request causes may quote its body."""

import logging
import os
import traceback
from typing import Any

from npu_serving.core.errors import Cause, ServingError

log = logging.getLogger(__name__)

_SWITCH = "_NPU_SERVING_LOG_BODIES"  # In the environment, so that every worker inherits it.
_LEFT_OUT = "(--log_bodies shows the message)"
# These are about a call's headers or its timing.
_NEVER_QUOTE = (
    *(Cause.UNAUTHENTICATED, Cause.FORBIDDEN),
    *(Cause.OVERLOADED, Cause.DEADLINE, Cause.TOO_SLOW),
)


def start_logging_bodies() -> None:
    os.environ[_SWITCH] = "1"


def logs_bodies() -> bool:
    return _SWITCH in os.environ


def redacted(error: BaseException) -> str:
    """What the log may say of an error."""
    if isinstance(error, ServingError):
        # A subclass, such as a pipeline's, may carry a user's text under any cause.
        is_shown = (type(error) is ServingError and error.cause in _NEVER_QUOTE) or logs_bodies()
        return error.message if is_shown else f"{error.cause.name.lower()} {_LEFT_OUT}"
    name = type(error).__name__
    return f"{name}: {error}" if logs_bodies() else f"{name} {_LEFT_OUT}"


def redacted_traceback(error: BaseException) -> str:
    """It has the frames of the error and of its causes, and none of their messages."""
    if logs_bodies():
        return "".join(traceback.format_exception(type(error), error, error.__traceback__)).rstrip()
    parts: dict[int, str] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in parts:
        frames = "".join(traceback.format_tb(link.__traceback__))
        parts[id(link)] = f"Traceback (most recent call last):\n{frames}{redacted(link)}"
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return "\nThat led to:\n".join(reversed(parts.values()))


def log_loop_error(loop: object, context: dict[str, Any]) -> None:
    """The event loop's own report would show a callback's arguments, such as tensors."""
    if (error := context.get("exception")) is None:
        log.error("%s", context["message"])
    else:
        log.error("a callback or task failed", extra={"traceback": redacted_traceback(error)})
