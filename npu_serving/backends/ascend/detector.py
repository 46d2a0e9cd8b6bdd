"""Runs a detector that is wholly inside its `.om`, which gives no offsets for the boxes."""

from collections.abc import Callable
from dataclasses import dataclass

from npu_serving.backends.interface import Coverage, Instance
from npu_serving.compiler import detectors
from npu_serving.core.device import Device
from npu_serving.core.samples import likely_shapes
from npu_serving.core.tensors import Shapes, Tensors


@dataclass(frozen=True)
class OneImage:
    """A `Coverage`: that of the files, but for requests of several images."""

    files: Coverage | None
    example: Shapes
    max_rows: int = 1

    def why_not(self, shapes: Shapes, pad_rows: bool) -> str | None:
        if _has_several(shapes):
            return "on a card this detector takes one image a request"
        return self.files.why_not(shapes, pad_rows) if self.files else None

    def gear_for(self, shapes: Shapes) -> str:
        if self.files and not _has_several(shapes):
            return self.files.gear_for(shapes)
        return "--backend paddle"


class AscendDetector:
    """Runs such a file, and adds the offsets (LoD) of its boxes."""

    def __init__(self, open_files: Callable[[Device], Instance], device: Device) -> None:
        self._files = files = open_files(device)
        self.signature, self.coverage = files.signature, files.coverage

    def run(self, inputs: Tensors) -> Tensors:
        return detectors.with_offsets(self.signature, inputs, self._files.run(inputs))

    def close(self) -> None:
        self._files.close()


class OneImageDetector(AscendDetector):
    """Runs a file with NMS inside, as a user's own may be. It takes one image a run."""

    def __init__(self, open_files: Callable[[Device], Instance], device: Device) -> None:
        super().__init__(open_files, device)
        files = self.coverage
        example = files.example if files else next(likely_shapes(self.signature))
        self.coverage = OneImage(files, example)


def _has_several(shapes: Shapes) -> bool:
    return any(shape and shape[0] > 1 for shape in shapes.values())
