"""Converts the server's requests and outcomes to and from a Python model's messages."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npu_serving.backends.python import messages
from npu_serving.core.datatypes import dtype_in_config
from npu_serving.core.errors import ServingError
from npu_serving.core.request import Outcome, Reply, RequestOptions
from npu_serving.core.tensors import Array


def pack_options(options: RequestOptions) -> tuple[Any, ...]:
    """The fields are those of `messages.Options`."""
    timeout, flags = round(options.timeout * 1e6), options.starts + 2 * options.ends
    return (
        options.id,
        options.outputs,
        timeout,
        options.sequence,
        flags,
        options.parameters,
        options.trace,
    )


def unpack_options(packed: tuple[Any, ...]) -> RequestOptions:
    given = messages.Options(*packed)
    return RequestOptions(
        given.id,
        given.outputs,
        timeout=given.timeout / 1e6,
        sequence=given.sequence,
        starts=bool(given.flags & 1),
        ends=bool(given.flags & 2),
        parameters=given.parameters,
        trace=given.trace,
    )


def unpack_tensors(packed: list[Any]) -> dict[str, Array]:
    tensors = messages.unpack_tensors(packed)
    for name, values in tensors.items():
        if values.dtype.kind == "V":
            tensors[name] = values.view(np.uint16).view(dtype_in_config("TYPE_BF16"))
    return tensors


def pack_answer(value: object) -> object:
    """An answer is an outcome, or a plain value."""
    if isinstance(value, ServingError):
        return messages.pack_error(value.cause, value.message)
    if isinstance(value, Mapping):
        return messages.pack_tensors(value.items()), getattr(value, "parameters", {})
    return value


def unpack_outcome(packed: Any) -> Outcome:
    """None is a final flag that came alone."""
    if type(packed) is not tuple:
        return messages.unpack_error(packed) or {}
    outputs, parameters = unpack_tensors(packed[0]), packed[1]
    if outputs and not parameters:
        return outputs
    reply = Reply(outputs)
    reply.parameters = parameters
    return reply
