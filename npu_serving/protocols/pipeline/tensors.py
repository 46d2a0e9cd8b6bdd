"""Converts tensor messages to and from arrays. Nothing here unpickles."""

import math
from io import BytesIO
from typing import Any

import numpy as np
from numpy.lib import format as npy

from npu_serving.core.bounds import check_elements
from npu_serving.core.errors import ServingError, one_line, quoted
from npu_serving.core.tensors import Array

_TEXT = 12
_NPY_FILE = 13
_FORMS = {
    0: ("int64", "int64_data"),
    1: ("float32", "float_data"),
    2: ("int32", "int_data"),
    3: ("float64", "float64_data"),
    4: ("int16", "int_data"),
    5: ("float16", "float_data"),
    6: ("uint16", "uint32_data"),
    7: ("uint8", "uint32_data"),
    8: ("int8", "int_data"),
    9: ("bool", "bool_data"),
}
_NUMBER_OF = {dtype: number for number, (dtype, _) in _FORMS.items()}


def read_tensor(tensor: Any) -> Array | str:
    """Raises ValueError."""
    try:
        if tensor.elem_type == _TEXT:
            return "".join(tensor.str_data)
        if tensor.elem_type == _NPY_FILE:
            return read_npy(tensor.byte_data, tensor.name)
        return _from_field(tensor)
    except (ValueError, ServingError) as error:
        raise ValueError(f"tensor {quoted(tensor.name)}: {one_line(error)}") from None


def _from_field(tensor: Any) -> Array:
    if tensor.elem_type not in _FORMS:
        raise ValueError(f"expected an elem_type of 0 to 9, 12 or 13, but got {tensor.elem_type}")
    dtype, field = _FORMS[tensor.elem_type]
    values = getattr(tensor, field)
    check_elements(tensor.name, [len(values)])
    is_float = field.startswith("float")  # As a list, they would take eight times the bytes.
    array = np.fromiter(values, dtype, len(values)) if is_float else np.array(values[:])
    try:
        return array.astype(dtype, copy=False).reshape(tensor.shape[:])
    except ValueError:
        shape = quoted(tensor.shape[:])
        raise ValueError(f"its {len(values)} values in {field} do not fill {shape}") from None


def read_npy(data: bytes, name: str = "") -> Array:
    """NumPy's own loader would allocate whatever size the header claims."""
    file = BytesIO(data)
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except Exception as error:  # The header is Python's syntax, which fails in many ways.
        raise ValueError(f"expected a .npy file: {error}") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if dtype.shape or bool in map(type, shape):
        raise ValueError("expected a .npy file, but NumPy writes no such header")
    check_elements(name, shape)
    held, needed = len(data) - file.tell(), math.prod(shape) * dtype.itemsize
    if held != needed or not dtype.itemsize or min(shape, default=0) < 0:
        raise ValueError(f"expected {needed} bytes for shape {quoted(shape)}, but got {held}")
    flat = np.frombuffer(data, dtype, offset=file.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C").copy()


def write_tensor(tensor: Any, value: Array | str, as_npy: bool = False) -> None:
    if isinstance(value, str):
        tensor.elem_type = _TEXT
        tensor.str_data.append(value)
        return
    tensor.shape.extend(value.shape)
    if as_npy or value.dtype.name not in _NUMBER_OF:
        np.save(file := BytesIO(), value, allow_pickle=False)
        tensor.elem_type, tensor.byte_data = _NPY_FILE, file.getvalue()
    else:
        tensor.elem_type = _NUMBER_OF[value.dtype.name]
        getattr(tensor, _FORMS[tensor.elem_type][1]).extend(value.ravel().tolist())
