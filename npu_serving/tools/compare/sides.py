"""What answers for one side: a loaded model, simulated fp16, or answers that were saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from npu_serving.compiler.examples import Example
from npu_serving.compiler.onnx_session import Run
from npu_serving.compiler.references import read_references
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import Tensors, lod_key
from npu_serving.tools.running import Running
from npu_serving.tools.simulating import SimulatedGraph


class Side(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def precision(self) -> str | None:
        """That its answers can be held to. None if it cannot be told."""

    def run(self, inputs: Tensors) -> Tensors: ...


class Simulated:
    label, precision = "fp16, simulated on the CPU", "fp16"

    def __init__(self, graph: SimulatedGraph, kept: Sequence[str]) -> None:
        self._graph, self._kept = graph, kept
        self._run: Run | None = None

    def run(self, inputs: Tensors) -> Tensors:
        self._run = self._run or self._graph.halved(inputs, self._kept)
        return self._run(inputs)


class Saved:
    precision = None

    def __init__(self, path: Path) -> None:
        self.examples: list[Example]
        self.examples, label = read_references(path)
        self.label = f"{path.name} ({label})"

    def run(self, inputs: Tensors) -> Tensors:
        for each in self.examples:
            if each.inputs is inputs:
                return each.outputs
        raise bad_setup(f"{self.label} has answers to its own inputs only")


class OtherModel:
    """Such as a converted one, whose tensors are matched by alias, by name, or else in order."""

    def __init__(
        self, running: Running, like: Signature, path: Path, precision: str | None
    ) -> None:
        self.label, self._running = f"{path.name}, {running.label}", running
        self.precision = precision
        own = running.signature
        self._inputs = _matched(like.inputs, own.inputs, f"the inputs of {path}")
        self._outputs = _matched(own.outputs, like.outputs, f"the outputs of {path}")

    def run(self, inputs: Tensors) -> Tensors:
        return _renamed(self._running.run(_renamed(inputs, self._inputs)), self._outputs)


def _matched(these: Sequence[TensorSpec], those: Sequence[TensorSpec], what: str) -> dict[str, str]:
    known = {name: spec.name for spec in those for name in (spec.name, spec.public_name)}
    found = {spec.name: known.get(spec.public_name) or known.get(spec.name, "") for spec in these}
    if all(found.values()) or len(set(filter(None, found.values()))) == len(those):
        return found
    if len(these) != len(those):
        raise bad_setup(f"{what} do not match: {list(found)} and {[each.name for each in those]}")
    return {this.name: that.name for this, that in zip(these, those, strict=True)}


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    every = names | {lod_key(old): lod_key(new) for old, new in names.items() if new}
    return {every[name]: values for name, values in tensors.items() if every.get(name)}
