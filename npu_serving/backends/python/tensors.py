"""Defines a Python model's `Tensor`, and the helpers that convert its data types."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from npu_serving.backends.python.errors import TritonModelException, as_text
from npu_serving.core import datatypes
from npu_serving.core.tensors import STRING, Array, Tensors

_TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16"
_NUMBER_OF = {name: number for number, name in enumerate(_TYPES.split(), start=1)}
_CPU = (1, 0)


class Tensor:
    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray | np.generic):
            raise TritonModelException(f"tensor {name!r} needs a NumPy array, not {type(array)}")
        if array.dtype.kind not in "OSU" and not datatypes.name_of(array.dtype):
            raise TritonModelException(f"tensor {name!r} is {array.dtype}, which cannot be sent")
        self._name, self._array = as_text(name), np.asarray(array)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        if not self._array.flags.writeable:
            self._array = self._array.copy()
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: object = None, **options: Any) -> Any:
        return self.as_numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """A tensor on a device is brought to the host, by way of the PyTorch that made it."""
        if torch := sys.modules.get("torch"):
            is_torch = isinstance(source, torch.Tensor)
            source = (source if is_torch else torch.from_dlpack(source)).detach().cpu()
        exporter = source if hasattr(source, "__dlpack__") else _Capsule(source)
        return Tensor(name, np.from_dlpack(exporter))


class _Capsule:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> Any:
        return self._capsule


def as_tensors(arrays: Tensors) -> list[Tensor]:
    return [Tensor(name, array) for name, array in arrays.items()]


def as_arrays(tensors: Iterable[Tensor]) -> dict[str, Array]:
    """Text becomes plain bytes, so that none of the model's own classes reaches the server."""
    return {tensor.name(): _plain(tensor._array) for tensor in tensors}


def _plain(array: Array) -> Array:
    if array.dtype.kind not in "OSU":
        return array
    texts = [bytes(x) if isinstance(x, bytes) else str(x).encode() for x in array.flat]
    return datatypes.text_array(texts, array.shape)


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return datatypes.dtype_in_config(triton_type_string).type


TRITON_STRING_TO_NUMPY = {
    name: triton_string_to_numpy(name)
    for name in (f"TYPE_{each}".replace("BYTES", "STRING") for each in _TYPES.split()[:-1])
}


def triton_to_numpy_type(data_type: int) -> Any:
    dtype = datatypes.dtype_named(_TYPES.split()[data_type - 1])
    return None if dtype is None else dtype.type


def numpy_to_triton_type(data_type: Any) -> int:
    dtype = np.dtype(data_type)
    return _NUMBER_OF[datatypes.name_of(STRING if dtype.kind in "SU" else dtype)]


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return datatypes.to_raw(_plain(input_tensor))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    texts, at = [], 0
    while at < len(encoded_tensor):
        start = at + 4
        at = start + int.from_bytes(encoded_tensor[at:start], "little")
        texts.append(bytes(encoded_tensor[start:at]))
    return datatypes.text_array(texts, (len(texts),))
