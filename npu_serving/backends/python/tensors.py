"""Defines a Python model's `Tensor`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from npu_serving.backends.python import arguments, datatypes, dlpack
from npu_serving.backends.python.errors import TritonModelException
from npu_serving.backends.python.messages import BF16, pack_tensors, text_array, unpack_tensors


class Tensor:
    """A named array. It shares and copies memory exactly where Triton's does.

    Text and non-contiguous arrays are copied when the tensor is made. Other arrays are read when
    it is sent. For a tensor that was not made from an array, `as_numpy` gives a copy.
    """

    def __init__(self, name: str, array: Any) -> None:
        if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
            raise arguments.wrong_type(f"tensor {name!r}", "a plain NumPy array", array)
        self._name = _checked_name(name)
        self._array: Any = np.asarray(array, order="C")
        self._data = self._array
        if array.dtype.kind in "OS":
            self._data = text_array(datatypes.texts_of(self._array)).reshape(array.shape)
        elif array.dtype not in datatypes.NUMBER_OF:
            if array.dtype.name != "bfloat16":
                advice = "; for text, use dtype=object" if array.dtype.kind in "UT" else ""
                raise TritonModelException(
                    f"NumPy dtype is not supported: tensor {name!r} is {array.dtype}{advice}"
                )
            self._data = self._array.view(np.uint16).view(BF16)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Any:
        if self._array is None:
            self._array = self._numpy_view().copy()
        return self._array

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def triton_dtype(self) -> int:
        return datatypes.NUMBER_OF.get(self._data.dtype, datatypes.BF16_NUMBER)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        if not self._data.flags.writeable:
            self._data = self._data.copy()
        return dlpack.to_capsule(self._data)

    def __dlpack__(self, stream: object = None, **options: object) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        name, data = _checked_name(name), dlpack.to_array(source)
        if data.dtype not in datatypes.NUMBER_OF and data.dtype != BF16:
            raise TritonModelException(f"tensor {name!r} is {data.dtype}, which cannot be sent")
        if data.ndim > 1 and not data[:1].flags.c_contiguous:
            raise TritonModelException(f"DLPack tensor is not contiguous: {name!r} needs C order")
        return _holding(name, np.asarray(data, order="C"))

    def _numpy_view(self) -> Any:
        if self._data.dtype != BF16:
            return self._data
        if kind := datatypes.bfloat16():
            return self._data.view(np.uint16).view(kind)
        raise TritonModelException(
            f"tensor {self._name!r} is BF16, which NumPy lacks; use to_dlpack(), or install "
            "ml_dtypes in the model's environment"
        )


def _checked_name(name: object) -> str:
    if not (checked := arguments.text("a tensor's name", name)):
        raise TritonModelException("Tensor name cannot be an empty string.")
    return checked


def _holding(name: str, data: Any) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor._name, tensor._data, tensor._array = name, data, None
    return tensor


def checked_tensors(what: str, given: object) -> list[Tensor]:
    tensors = arguments.listed(what, given)
    for each in tensors:
        if each is None:
            raise TritonModelException(f"a tensor of {what} should not be empty, but is None")
        if not isinstance(each, Tensor):
            raise arguments.wrong_type(f"each of {what}", "a Tensor", each)
    return tensors


def as_tensors(packed: list[Any]) -> list[Tensor]:
    return [_holding(name, data) for name, data in unpack_tensors(packed).items()]


def packed_tensors(tensors: Iterable[Tensor]) -> list[Any]:
    return pack_tensors([(tensor._name, tensor._data) for tensor in tensors])
