"""Converts tensors to and from KServe's type names and raw bytes."""

import math
import struct
from typing import Any

import numpy as np

from npu_serving.core.bounds import check_strings
from npu_serving.core.errors import invalid, quoted
from npu_serving.core.pieces import LONG_RAW_BYTES, Bytes, as_bytes, joined
from npu_serving.core.tensors import STRING, Array, Shape

_NUMPY_NAMES = {
    "BOOL": "bool",
    **{
        f"{sign}INT{bits}": f"{sign}int{bits}".lower()
        for sign in ("U", "")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "object",
}
_DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(own) for name, own in _NUMPY_NAMES.items()}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH = struct.Struct("<I")


def dtype_named(name: str) -> np.dtype[Any] | None:
    if name == "BF16":
        import ml_dtypes

        half: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return half
    return _DTYPES.get(name)


def name_of(dtype: np.dtype[Any]) -> str:
    """Empty for a type that the protocol lacks."""
    return _NAMES.get(dtype) or ("BF16" if dtype.name == "bfloat16" else "")


def config_name_of(dtype: np.dtype[Any]) -> str:
    """As `config.pbtxt` writes it."""
    return "TYPE_" + (name_of(dtype).replace("BYTES", "STRING") or "INVALID")


def dtype_in_config(name: str) -> np.dtype[Any]:
    dtype = dtype_named(name.removeprefix("TYPE_").replace("STRING", "BYTES"))
    if dtype is None:
        raise KeyError(name)
    return dtype


def from_raw(name: str, dtype: np.dtype[Any], shape: Shape, data: bytes | memoryview) -> Array:
    """Sizes are checked before anything is allocated. The result may be a view of `data`."""
    count = math.prod(shape)
    if dtype == STRING:
        return text_array(_split_text(name, count, data), shape)
    if len(data) != count * dtype.itemsize:
        raise invalid(
            f"input byte size mismatch for input {quoted(name)}: shape {list(shape)} of "
            f"{name_of(dtype)} takes {count * dtype.itemsize} bytes, but got {len(data)}"
        )
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(dtype).reshape(shape)
    values = np.frombuffer(data, dtype).reshape(shape)
    return values if values.flags.aligned else values.copy()


def to_raw(values: Array) -> bytes:
    if values.dtype == STRING:
        return b"".join([_LENGTH.pack(len(text)) + text for text in values.flat])
    return values.tobytes()


def raw_view(values: Array) -> Bytes:
    """As `to_raw`, with no long copy in one call."""
    if values.dtype.hasobject:
        return joined(part for text in values.flat for part in (_LENGTH.pack(len(text)), text))
    if values.nbytes < LONG_RAW_BYTES:
        return values.tobytes()
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def text_array(texts: list[bytes], shape: Shape) -> Array:
    """Avoids NumPy's fixed-width strings, which would lose trailing NULs."""
    values = np.empty(len(texts), STRING)
    values[:] = texts
    return values.reshape(shape)


def _split_text(name: str, count: int, data: bytes | memoryview) -> list[bytes]:
    texts: list[bytes] = []
    at, end = 0, len(data)
    if count * _LENGTH.size <= end:
        check_strings(count)
        while len(texts) < count and at + _LENGTH.size <= end:
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            texts.append((bytes if at - start < LONG_RAW_BYTES else as_bytes)(data[start:at]))
    if len(texts) != count or at != end:
        raise invalid(
            f"input byte size mismatch for input {quoted(name)}: expected {count} string "
            f"elements, each a 4-byte length and that many bytes, but got {end} other bytes"
        )
    return texts
