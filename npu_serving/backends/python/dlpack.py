"""Exchanges arrays by DLPack. NumPy does the work, but has no BF16, and no BOOL before 1.25.

So these two pass through NumPy as unsigned integers, and the type is rewritten in the capsule.
"""

import ctypes
import sys
from typing import Any

import numpy as np

from npu_serving.backends.python.errors import TritonModelException
from npu_serving.backends.python.messages import BF16

CPU = (1, 0)
_PINNED_HOST_MEMORY = 3
_UNSIGNED = 1
_DTYPES = {(4, 16): BF16, (6, 8): np.dtype(bool)}
_CODES = {dtype: code for (code, _), dtype in _DTYPES.items()}
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The first fields of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Exporter:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> Any:
        return self._capsule


def to_capsule(array: Any) -> Any:
    _check_numpy()
    if array.dtype.hasobject:
        raise TritonModelException("DLPack does not have support for string tensors.")
    if (code := _CODES.get(array.dtype)) is None:
        return array.__dlpack__()
    capsule = array.view(f"u{array.itemsize}").__dlpack__()
    _header_of(capsule).code = code
    return capsule


def to_array(source: Any) -> Any:
    """It shares the source's memory, unless that is on a device."""
    _check_numpy()
    header = _header_of(capsule := _capsule_on_host(source))
    if (dtype := _DTYPES.get((header.code, header.bits))) is None:
        return np.from_dlpack(_Exporter(capsule))
    header.code = _UNSIGNED
    return np.from_dlpack(_Exporter(capsule)).view(dtype)


def _capsule_on_host(source: Any) -> Any:
    """A tensor on a device is brought to the host by PyTorch, if the model has imported it."""
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        source = source.detach().cpu()
    if type(source).__name__ != "PyCapsule":
        if not (hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__")):
            raise TritonModelException(
                f"from_dlpack needs a DLPack capsule, or an object with __dlpack__ and "
                f"__dlpack_device__, not {type(source).__name__}"
            )
        source = source.__dlpack__()
    if _header_of(source).device_type in (CPU[0], _PINNED_HOST_MEMORY):
        return source
    if not torch:
        raise TritonModelException("this DLPack tensor is on a device; copy it to the host first")
    return torch.from_dlpack(source).cpu().__dlpack__()


def _header_of(capsule: object) -> _Header:
    try:
        return _Header.from_address(_pointer_in(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException("a DLPack capsule can be used only once") from None


def _check_numpy() -> None:
    if not hasattr(np, "from_dlpack"):
        raise TritonModelException(f"DLPack needs NumPy 1.23 or later, not {np.__version__}")
