"""Runs a Paddle detector whose NMS is inside its `.om`, as in a user's own file.

Such a file takes one image a run and gives no offsets.
"""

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

    coverage: Coverage | None

    def __init__(self, open_files: Callable[[Device], Instance], device: Device) -> None:
        self._files = files = open_files(device)
        self.signature = files.signature
        example = files.coverage.example if files.coverage else next(likely_shapes(self.signature))
        self.coverage = OneImage(files.coverage, example)

    def run(self, inputs: Tensors) -> Tensors:
        return detectors.with_offsets(self.signature, inputs, self._files.run(inputs))

    def close(self) -> None:
        self._files.close()


def _has_several(shapes: Shapes) -> bool:
    return any(shape and shape[0] > 1 for shape in shapes.values())
