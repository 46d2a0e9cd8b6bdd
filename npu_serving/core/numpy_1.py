"""Puts back the parts of NumPy 1 that scripts written for Paddle Serving rely on."""

import ctypes
import gc
from typing import Any

import numpy as np

_REMOVED = {
    "int": int,
    "float": float,
    "complex": complex,
    "object": object,
    "str": str,
    "unicode": str,
    "bool": bool,
    "float_": np.float64,
    "string_": np.bytes_,
    "unicode_": np.str_,
    "Inf": np.inf,
    "NaN": np.nan,
    "product": np.prod,
    "round_": np.round,
    "alltrue": np.all,
    "sometrue": np.any,
    "asscalar": np.ndarray.item,
}
_FROM_TEXT = np.fromstring


def _fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    if sep:
        return _FROM_TEXT(string, dtype, count, sep=sep)
    data = string.encode() if isinstance(string, str) else string
    return np.frombuffer(data, dtype, count).copy()


def restore() -> None:
    names = vars(np)
    names.update(_REMOVED | names, fromstring=_fromstring)
    # A scalar prints as 0.9, not np.float32(0.9), and an abridged array does not add its shape.
    np.set_printoptions(legacy="1.21")
    if not hasattr(np.ndarray, "tostring"):
        # A built-in type takes no new attribute, except through the dict behind its proxy.
        [methods] = gc.get_referents(vars(np.ndarray))
        methods["tostring"] = methods["tobytes"]
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))
