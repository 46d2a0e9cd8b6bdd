"""A model that is split: its front runs on the card, and its tail in ONNX Runtime on the host."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from npu_serving.backends.ascend.instance import AscendInstance
from npu_serving.backends.interface import Coverage
from npu_serving.convert import detectors
from npu_serving.convert.om_manifest import Compiled
from npu_serving.convert.onnx_session import open_on_cpu
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import ModelSpec, TensorSpec
from npu_serving.core.tensors import STRING, Array, Tensors


class SplitInstance:
    """The front takes a whole batch. The tail takes each request alone, so its outputs are free."""

    coverage: Coverage | None = None

    def __init__(self, spec: ModelSpec, compiled: Compiled, device: Device) -> None:
        assert spec.signature and compiled.cut and compiled.tail
        self.signature = spec.signature
        self._tail = open_on_cpu(compiled.tail, spec.options.threads)
        self._front: AscendInstance | None = None
        if compiled.files:
            types = compiled.cut.tensors
            given = tuple(TensorSpec(name, np.dtype(types[name]), None) for name in types)
            front = replace(spec, signature=replace(spec.signature, outputs=given))
            self._front = AscendInstance(front, compiled, device)
            self.coverage = self._front.coverage
            self.signature = replace(spec.signature, inputs=self._front.signature.inputs)

    def run(self, inputs: Tensors) -> Tensors:
        return self._finish({**inputs, **self._on_card(inputs)})

    def run_each(self, inputs: Tensors, rows: Sequence[int]) -> list[Tensors]:
        """The outputs of each request in a batch, given the rows that each has."""
        tensors = {**inputs, **_with_rows(self._on_card(inputs), sum(rows))}
        return [self._finish(_part(tensors, *span)) for span in pairwise([0, *accumulate(rows)])]

    def close(self) -> None:
        if self._front:
            self._front.close()

    def _on_card(self, inputs: Tensors) -> Tensors:
        if self._front is None:
            return {}
        shapes = {name: values.shape for name, values in inputs.items()}
        if not (self.coverage and self.coverage.why_not(shapes, pad_rows=True)):
            return self._front.run(inputs)
        # The server lets more rows through than a gear holds only if they are independent.
        rows, step, pieces = detectors.count_images(inputs), self.coverage.max_rows, []
        for start in range(0, rows, step):
            outputs = self._front.run(_part(inputs, start, start + step))
            outputs = _with_rows(outputs, min(step, rows - start))
            pieces.append({name: values.copy() for name, values in outputs.items()})
        return {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}

    def _finish(self, tensors: Tensors) -> Tensors:
        made = {**tensors, **self._tail(tensors)}
        outputs = {each.name: _as_bytes(made[each.name]) for each in self.signature.outputs}
        inputs = {each.name: tensors[each.name] for each in self.signature.inputs}
        return detectors.with_offsets(self.signature, inputs, outputs)


def _part(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: values[start:stop] for name, values in tensors.items()}


def _with_rows(tensors: Tensors, rows: int) -> Tensors:
    for name, values in tensors.items():
        if values.shape[:1] != (rows,):
            message = f"the card's tensor {name!r} does not have one row for each input row"
            raise ServingError(Cause.ENGINE, message)
    return tensors


def _as_bytes(values: Array) -> Array:
    """ONNX Runtime gives text as `str`."""
    if values.dtype != STRING:
        return values
    return np.array([text.encode() for text in values.flat], STRING).reshape(values.shape)
