"""Holds one loaded `.om` file: its id, its description, and the datasets of its buffers."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from npu_serving.backends.ascend.layout import IODims, Port, read_layout, shape_of
from npu_serving.backends.ascend.memory import Buffers
from npu_serving.backends.ascend.session import AclSession, release
from npu_serving.cann.acl import Acl, AclError
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.tensors import OPEN, Shape


class LoadSize(NamedTuple):
    """Holds the bytes that a file takes on a card when it is loaded the plain way."""

    work: int
    weights: int


def memory_to_load(acl: Acl, path: Path) -> LoadSize:
    """Asks AscendCL for a file's needs. Where it cannot tell, the file is mostly weights."""
    work = weights = 0
    with suppress(AclError):
        work, weights = acl.model_sizes(path)
    with suppress(OSError):  # The load will say what is wrong.
        weights = weights if work or weights else path.stat().st_size
    return LoadSize(work, weights)


def created(handle: int | None, what: str) -> int:
    if not handle:
        raise ServingError(Cause.ENGINE, f"AscendCL could not create a {what}")
    return handle


class Dataset:
    """An entry for each input, or for each output, in index order."""

    def __init__(self, acl: Acl, count: int, cleanup: ExitStack) -> None:
        self._acl = acl
        self.handle = created(acl.aclmdlCreateDataset(), "dataset")
        cleanup.callback(release, acl.aclmdlDestroyDataset, self.handle)
        self._entries: list[int] = []
        self._targets: list[tuple[int | None, int]] = [(None, 0)] * count
        for _ in range(count):
            entry = created(acl.aclCreateDataBuffer(None, 0), "data buffer")
            cleanup.callback(release, acl.aclDestroyDataBuffer, entry)
            acl.aclmdlAddDatasetBuffer(self.handle, entry)
            self._entries.append(entry)

    def point(self, index: int, address: int | None, size: int) -> None:
        if self._targets[index] != (address, size):
            self._acl.aclUpdateDataBuffer(self._entries[index], address, size)
            self._targets[index] = (address, size)

    def address(self, index: int) -> int | None:
        address: int | None = self._acl.aclGetDataBufferAddr(self._entries[index])
        return address

    def free_allocated(self, index: int) -> None:
        """Free what an execution allocated for an entry that pointed nowhere."""
        if address := self.address(index):
            release(self._acl.aclrtFree, address)
            release(self._acl.aclUpdateDataBuffer, self._entries[index], None, 0)


class LoadedOm:
    def __init__(self, session: AclSession, path: Path, cleanup: ExitStack) -> None:
        self.session = session
        acl = session.acl
        self.id = acl.load_model(path)
        cleanup.callback(release, acl.aclmdlUnload, self.id)
        self._desc = created(acl.aclmdlCreateDesc(), "model description")
        cleanup.callback(release, acl.aclmdlDestroyDesc, self._desc)
        acl.aclmdlGetDesc(self._desc, self.id)
        self.layout = layout = read_layout(acl, self._desc)
        all_inputs = (*layout.inputs, *filter(None, [layout.gear_input]))
        self.inputs = Dataset(acl, len(all_inputs), cleanup)
        self.outputs = Dataset(acl, len(layout.outputs), cleanup)
        sides = {"input": all_inputs, "output": layout.outputs}
        self.buffer_sizes = {(side, p.index): p.size for side in sides for p in sides[side]}
        self._output_shapes: dict[int, Sequence[Shape]] = {}

    def output_shapes(self) -> list[Sequence[Shape]]:
        """The outputs' shapes in each gear."""
        if self.layout.is_dynamic:
            return [[port.shape for port in self.layout.outputs]]
        return [self.select_gear(gear) for gear in range(len(self.layout.gears))]

    def select_gear(self, gear: int) -> Sequence[Shape]:
        """Choose a gear, and give the outputs' shapes in it. No run may be pending."""
        acl, layout = self.session.acl, self.layout
        if layout.gear_input is None:
            return [port.shape for port in layout.outputs]
        where = (self.id, self.inputs.handle, layout.gear_input.index)
        sizes = [size for shape in layout.gears[gear] for size in shape]
        declared = [size for port in layout.inputs for size in port.shape]
        chosen = [size for size, own in zip(sizes, declared, strict=True) if own == OPEN]
        if layout.gear_kind == "batch":
            acl.aclmdlSetDynamicBatchSize(*where, chosen[0])
        elif layout.gear_kind == "image":
            acl.aclmdlSetDynamicHWSize(*where, *chosen[:2])
        else:
            dims = IODims(dimCount=len(sizes))
            dims.dims[: len(sizes)] = sizes
            acl.aclmdlSetInputDynamicDims(*where, dims)
        if gear not in self._output_shapes:
            self._output_shapes[gear] = [self._current_shape(port) for port in layout.outputs]
        return self._output_shapes[gear]

    def _current_shape(self, port: Port) -> Shape:
        dims = IODims()
        self.session.acl.aclmdlGetCurOutputDims(self._desc, port.index, dims)
        return shape_of(dims)


class BufferedOm(LoadedOm):
    """Adds a buffer on the card and one on the host for each of the file's tensors."""

    def __init__(
        self, session: AclSession, buffers: Buffers, path: Path, cleanup: ExitStack
    ) -> None:
        super().__init__(session, path, cleanup)
        self.buffers = buffers

    def attach(self) -> None:
        """Point the datasets at buffers of the sizes that the description gives."""
        for (side, index), size in self.buffer_sizes.items():
            if size:
                buffer = self.buffers.get(side, index)
                buffer.reserve(size)
                buffer.reserve_host(size)
                dataset = self.inputs if side == "input" else self.outputs
                dataset.point(index, buffer.address, size)
