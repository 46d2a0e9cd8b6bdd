"""Loads a model's files on a card, and says why when they do not fit or will not load."""

import logging
from contextlib import ExitStack
from pathlib import Path

from npu_serving.backends.ascend.memory import Buffers, MemoryQuota, megabytes
from npu_serving.backends.ascend.model import BufferedOm, LoadSize, memory_to_load
from npu_serving.backends.ascend.session import AclSession
from npu_serving.cann.acl import AclError
from npu_serving.cann.codes import Fault
from npu_serving.compiler.om_manifest import CompiledModel
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, NoRoom, ServingError, unsupported
from npu_serving.core.spec import ModelSpec

log = logging.getLogger(__name__)


class OmLoader:
    """Loads one instance's files. `cleanup` unloads them first, and then frees their buffers."""

    def __init__(
        self, spec: ModelSpec, device: Device, session: AclSession, cleanup: ExitStack
    ) -> None:
        self._name, self._device, self._session, self._cleanup = spec.name, device, session, cleanup
        self._quota = MemoryQuota(spec, device)
        cleanup.callback(self._quota.close)
        self._buffers = Buffers(session, self._quota)
        cleanup.callback(self._buffers.free)
        self._free, self._total = session.acl.memory()

    def load(self, compiled: CompiledModel) -> list[BufferedOm]:
        sizes = {path: memory_to_load(self._session.acl, path) for path in compiled.files}
        models, refusals = [], []
        for path, size in sizes.items():
            try:
                models.append(self._load_file(path, size, needed=sum(map(sum, sizes.values()))))
            except ServingError as error:
                # A folder may supply a file for each of several chips.
                if not (compiled.is_supplied and error.cause is Cause.UNSUPPORTED):
                    raise
                refusals.append(error)
        if not models:
            raise refusals[0]
        for refusal in refusals:
            log.warning("leaving out a file: %s", refusal)
        self._allocate(models)
        return models

    def _load_file(self, path: Path, sizes: LoadSize, needed: int) -> BufferedOm:
        size = sum(sizes)
        with ExitStack() as cleanup:
            self._quota.take(size)
            cleanup.callback(lambda: self._quota.give_back(size))
            try:
                model = BufferedOm(self._session, self._buffers, path, cleanup)
            except AclError as error:
                # The graph engine often reports a lack of memory as a failure of its own.
                fault = error.meaning.fault
                if fault is Fault.MEMORY or (fault is Fault.MODEL_FILE and size > self._free):
                    raise self._no_room(needed, error) from None
                raise error.at_load(f"cannot load {path} on {self._device}") from None
            except ServingError as error:
                raise unsupported(f"cannot use {path}: {error}") from None
            if self._session.acl.has_small_workspace:  # Only now are the tensors' sizes known.
                left_out = min(sum(model.buffer_sizes.values()), sizes.work)
                self._quota.give_back(left_out)
                size -= left_out
            self._cleanup.push(cleanup.pop_all())
        return model

    def _allocate(self, models: list[BufferedOm]) -> None:
        largest: dict[tuple[str, int], int] = {}
        for model in models:
            for key, size in model.buffer_sizes.items():
                largest[key] = max(size, largest.get(key, 0))
        needed = self._quota.taken + sum(largest.values())
        try:
            for key, size in largest.items():
                self._buffers.get(*key).reserve(size)
                self._buffers.get(*key).reserve_host(size)
        except AclError as error:
            if error.meaning.fault is Fault.MEMORY and error.call == "aclrtMalloc":
                raise self._no_room(needed, error) from None
            raise
        for model in models:
            model.attach()

    def _no_room(self, needed: int, error: AclError) -> ServingError:
        return NoRoom(
            Cause.UNAVAILABLE,
            f"model {self._name!r} needs {megabytes(needed)} an instance on {self._device}, and "
            f"{self._free >> 20} MB of {megabytes(self._total)} were free ({error.call} gave "
            f"{error.code}); use another card, fewer instances or smaller gears",
        )
