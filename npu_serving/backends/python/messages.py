"""Packs what crosses the channel between the server and a Python model.

The two ends may differ in Python and NumPy, so a message holds only built-in types. An error is a
dict, and no other value of a message's top level is. A response is a pair: tensors and parameters.
"""

from collections.abc import Iterable
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np

from npu_serving.core.errors import Cause, ServingError

BF16 = np.dtype("V2")
"""NumPy has no such type, so a worker holds each value as two opaque bytes."""


class Options(NamedTuple):
    """Holds what a request has beside its tensors. It is sent as a plain tuple."""

    id: str
    outputs: "tuple[str, ...]"
    timeout: int
    """In microseconds."""
    sequence: "int | str"
    flags: int
    parameters: "dict[str, Any]"
    trace: str
    """The context of its span, or empty if it is not traced."""


def pack_tensors(arrays: Iterable[tuple[str, Any]]) -> list[Any]:
    """Numbers are not copied until the message is pickled."""
    return [(name, each.dtype.str, each.shape, _data_of(each)) for name, each in arrays]


def _data_of(array: Any) -> object:
    if array.dtype.hasobject:
        return array.ravel().tolist()
    flat = array.ravel()
    return PickleBuffer(flat.view(np.uint16) if flat.dtype.kind == "V" else flat)


def unpack_tensors(packed: list[Any]) -> dict[str, Any]:
    return {
        name: (text_array(data) if type(data) is list else np.frombuffer(data, kind)).reshape(shape)
        for name, kind, shape, data in packed
    }


def text_array(texts: list[bytes]) -> Any:
    """Avoids NumPy's fixed-width strings, which would lose trailing NULs."""
    array = np.empty(len(texts), object)
    array[:] = texts
    return array


def pack_error(cause: Cause, message: str) -> dict[str, str]:
    return {"cause": cause.name, "message": message}


def unpack_error(value: Any) -> Any:
    """Any other value is returned as it is."""
    return ServingError(Cause[value["cause"]], value["message"]) if type(value) is dict else value
