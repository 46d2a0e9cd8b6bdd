"""Reads the inputs, outputs and gears of a loaded `.om` from its model description."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import prod
from typing import Any, Literal

import numpy as np

from npu_serving.cann.abi import CONSTANTS, STRINGS, STRUCTURES
from npu_serving.cann.acl import Acl, decoded
from npu_serving.core.errors import unsupported
from npu_serving.core.tensors import OPEN, Shape

IODims = STRUCTURES["aclmdlIODims"]

_ALL_INPUTS = ctypes.c_size_t(-1).value
_TYPES = {
    "ACL_FLOAT": "float32",
    "ACL_FLOAT16": "float16",
    "ACL_DOUBLE": "float64",
    "ACL_BOOL": "bool",
    **{f"ACL_{sign}INT{n}": f"{sign.lower()}int{n}" for sign in ("", "U") for n in (8, 16, 32, 64)},
}
_DTYPES = {CONSTANTS[constant]: np.dtype(name) for constant, name in _TYPES.items()}


@dataclass(frozen=True)
class Port:
    """Describes one input or output of an `.om`."""

    index: int
    name: str
    acl_type: int
    shape: Shape
    size: int
    """Bytes at the top gear; 0 if there is no bound."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self.acl_type]


@dataclass(frozen=True)
class OmLayout:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    gear_input: Port | None
    gear_kind: Literal["batch", "image", "dims"] | None
    gears: tuple[tuple[Shape, ...], ...]
    """The inputs' shapes in each gear. A static file has one; a shape range has none."""

    @property
    def is_dynamic(self) -> bool:
        """Whether the outputs' shapes are known only after a run."""
        is_open = any(OPEN in port.shape for port in self.outputs)
        return not self.gears or (is_open and self.gear_kind is None)


def read_layout(acl: Acl, desc: int) -> OmLayout:
    ports, outputs = _ports(acl, desc, "Input"), _ports(acl, desc, "Output")
    if any(port.name.startswith(STRINGS["ACL_DYNAMIC_AIPP_NAME"]) for port in ports):
        raise unsupported("it has dynamic AIPP; compile it with aipp_mode: static")
    gear_input = next((p for p in ports if p.name == STRINGS["ACL_DYNAMIC_TENSOR_NAME"]), None)
    inputs = tuple(port for port in ports if port is not gear_input)
    if gear_input is None:
        is_static = not any(OPEN in port.shape for port in inputs)
        shapes = tuple(port.shape for port in inputs)
        layout = OmLayout(inputs, outputs, None, None, (shapes,) if is_static else ())
    elif gears := _batch_gears(acl, desc, inputs):
        layout = OmLayout(inputs, outputs, gear_input, "batch", gears)
    elif gears := _dims_gears(acl, desc, inputs):
        layout = OmLayout(inputs, outputs, gear_input, "dims", gears)
    elif gears := _image_gears(acl, desc, inputs):
        layout = OmLayout(inputs, outputs, gear_input, "image", gears)
    else:
        raise unsupported("it has an input for gears, but lists none")
    _check_sizes(layout)
    return layout


def shape_of(dims: Any) -> Shape:
    # -2 is a shape whose very rank is unknown.
    return tuple(max(size, OPEN) for size in dims.dims[: dims.dimCount])


def _ports(acl: Acl, desc: int, side: Literal["Input", "Output"]) -> tuple[Port, ...]:
    def call(template: str, *arguments: Any) -> Any:
        return getattr(acl, template.format(side))(desc, *arguments)

    ports = []
    for index in range(call("aclmdlGetNum{}s")):
        name = decoded(call("aclmdlGet{}NameByIndex", index))
        acl_type = call("aclmdlGet{}DataType", index)
        if acl_type not in _DTYPES:
            raise unsupported(f"{name!r} has AscendCL type {acl_type}, which NumPy lacks")
        dims = IODims()
        call("aclmdlGet{}Dims", index, dims)
        size = call("aclmdlGet{}SizeByIndex", index)
        ports.append(Port(index, name, acl_type, shape_of(dims), size))
    return tuple(ports)


def _batch_gears(acl: Acl, desc: int, inputs: tuple[Port, ...]) -> tuple[tuple[Shape, ...], ...]:
    batches = STRUCTURES["aclmdlBatch"]()
    acl.aclmdlGetDynamicBatch(desc, batches)
    return tuple(_filled(inputs, [rows]) for rows in batches.batch[: batches.batchCount])


def _image_gears(acl: Acl, desc: int, inputs: tuple[Port, ...]) -> tuple[tuple[Shape, ...], ...]:
    images = STRUCTURES["aclmdlHW"]()
    acl.aclmdlGetDynamicHW(desc, _ALL_INPUTS, images)
    return tuple(_filled(inputs, sides) for sides in images.hw[: images.hwCount])


def _filled(inputs: tuple[Port, ...], values: Sequence[int]) -> tuple[Shape, ...]:
    """Every input with open axes takes the same values."""
    sizes = cycle(values)
    return tuple(tuple(next(sizes) if n == OPEN else n for n in port.shape) for port in inputs)


def _dims_gears(acl: Acl, desc: int, inputs: tuple[Port, ...]) -> tuple[tuple[Shape, ...], ...]:
    count = ctypes.c_size_t()
    acl.aclmdlGetInputDynamicGearCount(desc, _ALL_INPUTS, count)
    if not count.value:
        return ()
    listed = (IODims * count.value)()
    acl.aclmdlGetInputDynamicDims(desc, _ALL_INPUTS, listed, count)
    # A gear lists every axis of every input, joined in order.
    joined = [iter(shape_of(dims)) for dims in listed]
    return tuple(tuple(tuple(islice(sizes, len(p.shape))) for p in inputs) for sizes in joined)


def _check_sizes(layout: OmLayout) -> None:
    """AscendCL's own check is weak, and a wrong size would go unnoticed."""
    for position, port in enumerate(layout.inputs):
        sizes = [prod(gear[position]) * port.dtype.itemsize for gear in layout.gears]
        if max(sizes, default=0) > port.size:
            raise unsupported(
                f"input {port.name!r} has {port.size} bytes, too few for {list(port.shape)} "
                f"{port.dtype}; if it uses AIPP, choose a packed input_format such as RGB888_U8"
            )
