"""Parses the user's choice of a side, and defines the sides that run in this process."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from npu_serving.cann.toolkit import find_toolkit
from npu_serving.compiler.examples import read_references
from npu_serving.compiler.onnx_session import Run
from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.spec import EngineOptions, Format, Signature, TensorSpec
from npu_serving.core.tensors import Tensors, lod_key
from npu_serving.deployment.plan import Placement
from npu_serving.devices.cuda import has_driver
from npu_serving.tools.local_model import LocalModel
from npu_serving.tools.simulating import SimulatedGraph

_PRECISIONS = ("fp32", "fp16", "bf16", "int8")
_ON_THE_CPU = Placement(fallback=False)
_DEVICE = re.compile(r"cpu|(npu|gpu|trt)(?::(\d+))?")


@dataclass(frozen=True)
class SideChoice:
    """Describes one side as the user named it: words, a file, or a server's address."""

    placement: Placement = _ON_THE_CPU
    precision: str | None = None
    use_trt: bool = False
    path: Path | None = None
    """Another model than the one that the command names, or saved answers."""
    url: str | None = None

    @property
    def is_saved(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".npz"

    @property
    def is_on_cpu(self) -> bool:
        return not (self.url or self.is_saved or self.placement.use_npu or self.placement.use_gpu)

    @property
    def is_simulated(self) -> bool:
        return self.is_on_cpu and self.precision == "fp16" and self.path is None

    def options(self, base: EngineOptions) -> EngineOptions:
        """A model file's own types are its precision, so a word beside one only sets tolerances."""
        precision = None if self.path and self.is_on_cpu else self.precision
        return replace(base, precision=precision, use_trt=self.use_trt)


def read_choice(text: str) -> SideChoice:
    if "://" in text:
        return SideChoice(url=text)
    choice = SideChoice()
    for word in [text] if Path(text).exists() else text.split(","):
        plain, placement = word.strip().lower(), choice.placement
        if plain in _PRECISIONS:
            choice = replace(choice, precision=plain)
        elif plain in ("paddle", "onnxruntime"):
            choice = replace(choice, placement=replace(placement, backend=plain))
        elif device := _DEVICE.fullmatch(plain):
            placement = _on(placement, *device.groups())
            choice = replace(choice, placement=placement, use_trt=device[1] == "trt")
        elif Path(word).exists():
            choice = replace(choice, path=Path(word))
        else:
            raise bad_setup(
                f"{quoted(word)} is no file, address, device (cpu, npu, gpu, trt), engine (paddle, "
                f"onnxruntime) or precision ({', '.join(_PRECISIONS)})"
            )
    return choice


def _on(placement: Placement, kind: str | None, number: str | None) -> Placement:
    if kind == "npu":
        return replace(placement, use_npu=True, npu_ids=number)
    return replace(placement, use_gpu=True, runtime_ids=(int(number or 0),)) if kind else placement


def own_engine(form: Format) -> SideChoice:
    is_paddle = form in (Format.PADDLE, Format.PIR)
    return SideChoice(Placement(backend="paddle" if is_paddle else None, fallback=False))


def what_would_serve(asked: Placement, options: EngineOptions) -> SideChoice:
    """By the server's flags, or with none, the best device that this host seems to have."""
    placement = replace(asked, fallback=False)
    if not (asked.use_npu or asked.use_gpu):
        placement = replace(asked, use_npu=find_toolkit() is not None, use_gpu=has_driver())
    return SideChoice(placement, options.precision, options.use_trt)


class Side(Protocol):
    """Gives the outputs of the reference or of the candidate."""

    @property
    def label(self) -> str: ...

    @property
    def precision(self) -> str | None:
        """The precision that sets the tolerance for its outputs. None if it is unknown."""

    def run(self, inputs: Tensors) -> Tensors: ...


class SimulatedSide:
    label, precision = "fp16, simulated on the CPU", "fp16"

    def __init__(self, graph: SimulatedGraph, kept: Sequence[str]) -> None:
        self._graph, self._kept = graph, kept
        self._run: Run | None = None

    def run(self, inputs: Tensors) -> Tensors:
        self._run = self._run or self._graph.in_fp16(inputs, self._kept)
        return self._run(inputs)


class SavedSide:
    precision = None

    def __init__(self, path: Path) -> None:
        self.examples, label = read_references(path)
        self.label = f"{path.name} ({label})"

    def run(self, inputs: Tensors) -> Tensors:
        for each in self.examples:
            if each.inputs is inputs:
                return each.outputs
        raise bad_setup(f"{self.label} has answers to its own inputs only")


class OtherModelSide:
    """Runs another model's file, whose tensors are matched by alias, by name, or in order."""

    def __init__(self, local: LocalModel, like: Signature, path: Path, precision: str) -> None:
        self.label, self._local = f"{path.name}, {local.label}", local
        self.precision = precision
        own = local.signature
        self._inputs = _matched(like.inputs, own.inputs, f"the inputs of {path}")
        self._outputs = _matched(own.outputs, like.outputs, f"the outputs of {path}")

    def run(self, inputs: Tensors) -> Tensors:
        return _renamed(self._local.run(_renamed(inputs, self._inputs)), self._outputs)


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
