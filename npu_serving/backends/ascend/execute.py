"""Runs a loaded model once: copies inputs to the card, executes, and copies results back.

Results are views of pinned memory, good until the next run.
"""

import ctypes
from collections.abc import Container, Sequence
from contextlib import ExitStack, suppress
from math import prod

import numpy as np

from npu_serving.backends.ascend.layout import Port
from npu_serving.backends.ascend.model import BufferedOm, created
from npu_serving.cann.abi import CONSTANTS
from npu_serving.cann.acl import AclError
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.tensors import OPEN, Array, Shape

_MOST_AXES = 32


def run_in_gear(
    model: BufferedOm,
    gear: int,
    inputs: Sequence[Array],
    fillers: Sequence[int],
    left_on_card: Container[int] = (),
) -> list[Array]:
    """Everything is queued and waited for once, so another stream can use the card meanwhile.

    Of the outputs whose indices are `left_on_card`, only the shape means anything.
    """
    session, layout = model.session, model.layout
    model.attach()  # A file beside it may have outgrown a buffer that they share.
    output_shapes = model.select_gear(gear)
    try:
        for given in zip(layout.inputs, inputs, layout.gears[gear], fillers, strict=True):
            _send(model, *given)
        session.acl.aclmdlExecuteAsync(
            model.id, model.inputs.handle, model.outputs.handle, session.stream
        )
        outputs = []
        for port, shape in zip(layout.outputs, output_shapes, strict=True):
            source = model.buffers.get("output", port.index).address
            outputs.append(_receive(model, port, shape, source, port.index not in left_on_card))
    except ServingError:
        _drain_stream(model)
        raise
    session.wait()
    return outputs


def run_dynamic(
    model: BufferedOm, inputs: Sequence[Array], fillers: Sequence[int], shapes: Sequence[Shape]
) -> list[Array]:
    """For a shape range, or a graph whose shapes depend on its data."""
    session, layout = model.session, model.layout
    with ExitStack() as cleanup:
        for port in layout.outputs:
            if not port.size:
                cleanup.callback(model.outputs.free_allocated, port.index)
        try:
            model.attach()
            given = zip(layout.inputs, inputs, shapes, fillers, strict=True)
            for port, values, shape, filler in given:
                _describe(model, port, shape, cleanup)
                _send(model, port, values, shape, filler)
            session.wait()
            # Only the blocking call allocates outputs whose size has no bound.
            session.acl.aclmdlExecute(model.id, model.inputs.handle, model.outputs.handle)
            outputs = [
                _receive(model, port, _shape_after(model, port), model.outputs.address(port.index))
                for port in layout.outputs
            ]
            session.wait()
        except ServingError:
            _drain_stream(model)
            if not layout.gears:
                model.buffers.free()  # An input that was too large must not keep what it took.
            raise
    return outputs


def _drain_stream(model: BufferedOm) -> None:
    """Copies that are still queued must not outlive a failed run, and land in the next."""
    with suppress(AclError):
        model.session.wait()


def _send(model: BufferedOm, port: Port, values: Array, shape: Shape, filler: int) -> None:
    _check_range(port, values)
    buffer = model.buffers.get("input", port.index)
    staged = buffer.view(port.dtype, shape)
    if values.shape == shape:
        staged[...] = values
    else:
        if values.shape[1:] != shape[1:]:
            staged[: len(values)] = filler
        staged[tuple(map(slice, values.shape))] = values
        # A copy of a real row is valid for any model, as a row of zeros need not be.
        staged[len(values) :] = staged[len(values) - 1]
    buffer.send(staged.nbytes)


def _check_range(port: Port, values: Array) -> None:
    if port.dtype.kind in "iu" and not np.can_cast(values.dtype, port.dtype):
        limits = np.iinfo(port.dtype)
        if values.min() < limits.min or values.max() > limits.max:
            raise _refused(f"input {port.name!r} has values that do not fit the .om's {port.dtype}")


def _receive(
    model: BufferedOm, port: Port, shape: Shape, source: int | None, is_wanted: bool = True
) -> Array:
    size = prod(shape) * port.dtype.itemsize
    if OPEN in shape or size > port.size > 0 or (size and not source):
        raise _refused(f"output {port.name!r} is {list(shape)}, which its buffer does not hold")
    buffer = model.buffers.get("output", port.index)
    values = buffer.view(port.dtype, shape)
    if is_wanted:
        buffer.receive(source, size)
    return values


def _describe(model: BufferedOm, port: Port, shape: Shape, cleanup: ExitStack) -> None:
    acl, size = model.session.acl, prod(shape) * port.dtype.itemsize
    fixed_axes_agree = len(shape) == len(port.shape) and all(
        own in (OPEN, given) for own, given in zip(port.shape, shape, strict=True)
    )
    if not size or not fixed_axes_agree or size > port.size > 0:
        raise _refused(f"input {port.name!r} is {list(shape)}, outside the .om's shape range")
    buffer = model.buffers.get("input", port.index)
    buffer.reserve(size)
    model.inputs.point(port.index, buffer.address, port.size or size)
    dims = (ctypes.c_int64 * len(shape))(*shape)
    desc = acl.aclCreateTensorDesc(port.acl_type, len(shape), dims, CONSTANTS["ACL_FORMAT_ND"])
    cleanup.callback(acl.aclDestroyTensorDesc, created(desc, "tensor description"))
    acl.aclmdlSetDatasetTensorDesc(model.inputs.handle, desc, port.index)


def _shape_after(model: BufferedOm, port: Port) -> Shape:
    acl = model.session.acl
    desc = acl.aclmdlGetDatasetTensorDesc(model.outputs.handle, port.index)
    if not desc:
        return port.shape
    rank = acl.aclGetTensorDescNumDims(desc)
    if rank > _MOST_AXES:
        return (OPEN,)  # ACL_UNKNOWN_RANK
    shape, size = [], ctypes.c_int64()
    for axis in range(rank):
        acl.aclGetTensorDescDimV2(desc, axis, size)
        shape.append(max(size.value, OPEN))
    return tuple(shape)


def _refused(reason: str) -> ServingError:
    return ServingError(Cause.ENGINE, reason)
