"""Holds the helpers with which a Python model converts data types and text tensors."""

import struct
from typing import Any

import numpy as np

from npu_serving.backends.python.messages import text_array

_NUMPY_TYPES = {
    "BOOL": np.bool_,
    **{f"UINT{bits}": getattr(np, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    "STRING": np.object_,
}
_BY_NUMBER = dict(enumerate(_NUMPY_TYPES.values(), start=1))
NUMBER_OF = {np.dtype(kind): number for number, kind in _BY_NUMBER.items()}
BF16_NUMBER = 14
TRITON_STRING_TO_NUMPY = {f"TYPE_{name}": kind for name, kind in _NUMPY_TYPES.items()}
TRITON_STRING_TO_NUMPY["TYPE_BOOL"] = bool
_LENGTH = struct.Struct("<I")


def triton_string_to_numpy(triton_type_string: str) -> Any:
    if triton_type_string == "TYPE_BF16" and (kind := bfloat16()):
        return kind
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return bfloat16() if data_type == BF16_NUMBER else _BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    kind = np.object_ if data_type == np.bytes_ else data_type
    return next((number for number, each in _BY_NUMBER.items() if kind == each), None)


def bfloat16() -> Any:
    """None in an environment that lacks `ml_dtypes`."""
    try:
        import ml_dtypes
    except ImportError:
        return None
    return ml_dtypes.bfloat16


def texts_of(array: Any) -> list[bytes]:
    """Plain bytes, so that none of the model's own classes reaches the server."""
    return [bytes(x) if isinstance(x, bytes) else str(x).encode() for x in array.flat]


def serialize_byte_tensor(input_tensor: Any) -> bytes | tuple[()] | None:
    """As in Triton, an empty array gives `()`, and an array that is not of bytes gives None."""
    if input_tensor.size == 0:
        return ()
    if input_tensor.dtype.kind not in "OS":
        return None
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts_of(input_tensor))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Any:
    texts: list[bytes] = []
    at = 0
    while at < len(encoded_tensor):
        [size] = _LENGTH.unpack_from(encoded_tensor, at)
        texts += struct.unpack_from(f"{size}s", encoded_tensor, at + _LENGTH.size)
        at += _LENGTH.size + size
    return text_array(texts)
