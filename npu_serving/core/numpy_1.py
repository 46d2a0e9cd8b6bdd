"""Puts back the parts of NumPy 1 that Paddle Serving's scripts and Triton's models rely on."""

import contextvars
import ctypes
import gc
import math
import sys
from typing import Any

import numpy as np

_NEW_NAMES = {
    "float64": "float_",
    "complex128": "complex_ cfloat",
    "complex64": "singlecomplex",
    "longdouble": "longfloat",
    "clongdouble": "clongfloat longcomplex",
    "bytes_": "string_ bytes0",
    "str_": "unicode_ str0",
    "bool_": "bool8",
    "object_": "object0",
    "intp": "int0",
    "uintp": "uint0",
    "inf": "Inf Infinity infty PINF",
    "nan": "NaN NAN",
    "prod": "product",
    "cumprod": "cumproduct",
    "round": "round_",
    "all": "alltrue",
    "any": "sometrue",
    "asmatrix": "mat",
    "vstack": "row_stack",
    "trapezoid": "trapz",
}
_EXCEPTIONS = "AxisError ComplexWarning RankWarning TooHardError VisibleDeprecationWarning"
_FROM_TEXT = np.fromstring


def _fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    if sep:
        return _FROM_TEXT(string, dtype, count, sep=sep)
    data = string.encode() if isinstance(string, str) else string
    return np.frombuffer(data, dtype, count).copy()


def _asfarray(a: Any, dtype: Any = float) -> Any:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)


def _itemset(array: Any, *place_and_value: Any) -> None:
    *place, value = place_and_value
    index = place[0] if len(place) == 1 else tuple(place) or 0
    (array if isinstance(index, tuple) else array.flat)[index] = value


_REMOVED = {
    **{kind.__name__: kind for kind in (int, float, complex, object, str, bool)},
    "unicode": str,
    "NINF": -np.inf,
    "PZERO": 0.0,
    "NZERO": -0.0,
    "asscalar": np.ndarray.item,
    "asfarray": _asfarray,
    "in1d": lambda *arrays, **options: np.isin(*arrays, **options).ravel(),
    "msort": lambda a: np.sort(a, axis=0),
    "math": math,
    "issubclass_": lambda kind, bases: isinstance(kind, type) and issubclass(kind, bases),
    "sctypes": {
        "int": [np.int8, np.int16, np.int32, np.int64],
        "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
        "float": [np.float16, np.float32, np.float64, np.longdouble],
        "complex": [np.complex64, np.complex128, np.clongdouble],
        "others": [bool, object, bytes, str, np.void],
    },
}
_REMOVED_METHODS = {
    "tostring": np.ndarray.tobytes,
    "itemset": _itemset,
    "ptp": lambda array, *arguments, **options: np.ptp(array, *arguments, **options),
    "newbyteorder": lambda array, order="S": array.view(array.dtype.newbyteorder(order)),
}


def restore() -> None:
    restore_names()
    restore_printing()


def restore_names() -> None:
    """It adds only what this NumPy lacks."""
    names, exceptions = vars(np), getattr(np, "exceptions", np)
    old = {each: names.get(new) for new, listed in _NEW_NAMES.items() for each in listed.split()}
    old.update({name: getattr(exceptions, name, None) for name in _EXCEPTIONS.split()})
    names.update({**old, **_REMOVED, **names}, fromstring=_fromstring)
    # A built-in type takes no new attribute, except through the dict behind its proxy.
    [methods] = gc.get_referents(vars(np.ndarray))
    methods.update({k: v for k, v in _REMOVED_METHODS.items() if not hasattr(np.empty(0), k)})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))


def restore_printing() -> None:
    """A scalar prints as 0.9, not np.float32(0.9), and an abridged array does not add its shape."""
    np.set_printoptions(legacy="1.21")
    # From NumPy 2.1, a new thread starts with the defaults, and not with these options.
    if options := getattr(sys.modules.get("numpy._core.printoptions"), "format_options", None):
        contextvars.Context().run(options.get).update(options.get())
