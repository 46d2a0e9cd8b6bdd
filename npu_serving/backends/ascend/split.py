"""Runs a split model: its front on the card, and its tail in ONNX Runtime on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from npu_serving.backends.ascend.instance import AscendInstance
from npu_serving.compiler import detectors
from npu_serving.compiler.gears import Gears
from npu_serving.compiler.om_manifest import CompiledModel
from npu_serving.compiler.onnx_session import open_on_cpu, recoded
from npu_serving.core.device import Device
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import ModelSpec, TensorSpec
from npu_serving.core.tensors import Shapes, Tensors


@dataclass(frozen=True)
class AnyRows:
    """A `Coverage`: the front's gears, which take more rows than they hold in several runs."""

    gears: Gears

    @property
    def max_rows(self) -> int:
        return self.gears.max_rows

    @property
    def example(self) -> Shapes:
        return self.gears.example

    def why_not(self, shapes: Shapes, pad_rows: bool) -> str | None:
        rows = {shapes[name][0] for name in self.gears.batched}
        if pad_rows and len(rows) == 1 and max(rows) > self.max_rows:
            shapes = {**shapes, **{n: (self.max_rows, *shapes[n][1:]) for n in self.gears.batched}}
        return self.gears.why_not(shapes, pad_rows)

    def gear_for(self, shapes: Shapes) -> str:
        return self.gears.gear_for(shapes)


class SplitInstance:
    """The front takes a whole batch. The tail takes each request alone, so its outputs are free."""

    coverage: AnyRows | None = None

    def __init__(self, spec: ModelSpec, compiled: CompiledModel, device: Device) -> None:
        assert spec.signature and compiled.cut and compiled.tail
        self.signature = spec.signature
        self._tail = open_on_cpu(compiled.tail, spec.options.threads)
        self._front: AscendInstance | None = None
        if compiled.files:
            types = compiled.cut.tensors
            given = tuple(TensorSpec(name, np.dtype(types[name]), None) for name in types)
            front = replace(spec, signature=replace(spec.signature, outputs=given))
            self._front = AscendInstance(front, compiled, device)
            if isinstance(gears := self._front.coverage, Gears):
                self.coverage = AnyRows(gears)
            self.signature = replace(spec.signature, inputs=self._front.signature.inputs)
        changed = {each.name for each in self.signature.inputs if each not in spec.signature.inputs}
        for name in changed.intersection(compiled.cut.host_inputs):
            self.close()
            raise bad_setup(
                f"AIPP changes input {name!r}, which the host must read: {compiled.cut}"
            )

    def run(self, inputs: Tensors) -> Tensors:
        return self._finish({**inputs, **self._on_card(inputs)})

    def run_each(self, inputs: Tensors, rows: Sequence[int]) -> list[Tensors]:
        """The outputs of each request in a batch, given the rows that each has."""
        tensors = {**inputs, **self._on_card(inputs)}
        return [self._finish(_part(tensors, *span)) for span in pairwise([0, *accumulate(rows)])]

    def close(self) -> None:
        if self._front:
            self._front.close()

    def _on_card(self, inputs: Tensors) -> Tensors:
        if self._front is None:
            return {}
        gears = self.coverage and self.coverage.gears
        rows = gears.rows({name: values.shape for name, values in inputs.items()}) if gears else 0
        if not gears or rows <= gears.max_rows:
            return self._front.run(inputs)
        # The server lets more rows through than a gear holds only if they are independent.
        pieces, batched = [], {name: inputs[name] for name in gears.batched}
        for start in range(0, rows, gears.max_rows):
            outputs = self._front.run({**inputs, **_part(batched, start, start + gears.max_rows)})
            pieces.append({name: values.copy() for name, values in outputs.items()})
        return {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}

    def _finish(self, tensors: Tensors) -> Tensors:
        made = {**tensors, **self._tail(tensors)}
        outputs = {s.name: recoded(made[s.name], str.encode) for s in self.signature.outputs}
        inputs = {each.name: tensors[each.name] for each in self.signature.inputs}
        return detectors.with_offsets(self.signature, inputs, outputs)


def _part(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: values[start:stop] for name, values in tensors.items()}
