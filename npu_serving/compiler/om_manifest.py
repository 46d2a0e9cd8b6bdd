"""Stores what we know of compiled files, beyond what the card reads from them."""

import json
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from npu_serving.compiler.gears import Padding
from npu_serving.core.batching import Objection, Unbatchable
from npu_serving.core.tensors import Shapes

VERSION = 1
TAIL_FILE = "tail.bin"
"""An ONNX file. With the usual suffix, it would be taken for the source of a portable folder."""
_FILE = "om.json"


@dataclass(frozen=True)
class GraphSplit:
    """Says where a graph is split between the card and the host. `/status` shows it."""

    card_nodes: int
    host_nodes: int
    tensors: dict[str, str]
    """The type of each tensor that the card gives."""
    reason: str
    host_inputs: list[str]
    """The model's inputs that the host reads."""

    def __str__(self) -> str:
        total = self.card_nodes + self.host_nodes
        return f"the last {self.host_nodes} of its {total} nodes run on the host: {self.reason}"


@dataclass(frozen=True)
class CompiledModel:
    """Describes a model's `.om` files: their paths, precision, names, gears and proofs."""

    files: tuple[Path, ...]
    precision: str = "fp16"
    inputs: dict[str, str] = field(default_factory=dict)
    """The graph's name for each input of the files."""
    outputs: tuple[str, ...] = ()
    """The graph's outputs, in the order that `atc` saw them."""
    padding: Padding | None = None
    unbatchable: Unbatchable | None = None
    is_proved: bool = True
    """False for files of the first release, whose padding and batching were only tried."""
    fp16_inputs: tuple[str, ...] | None = None
    """The inputs whose values are rounded to fp16. None stands for every float input."""
    gears: tuple[str, ...] = ()
    """The shape flags that `atc` got for each file."""
    example: Shapes | None = None
    """The shapes of a gear of one row, if it has gears."""
    is_supplied: bool = False
    """The user's own files, of which we know nothing more."""
    is_portable: bool = False
    """From a folder that `convert` wrote."""
    cut: GraphSplit | None = None
    tail: Path | None = None
    """The ONNX file of the nodes after the cut."""
    is_exact: bool = False
    """Whether matrix products and convolutions keep all of fp32's bits."""
    host_cpu: str | None = None
    """The only kind of processor that can load the files, if they hold code for the host."""

    @property
    def all_files(self) -> tuple[Path, ...]:
        return (*self.files, *filter(None, [self.tail]))

    @property
    def judged_as(self) -> str:
        """The precision that its answers can be checked at."""
        return "fp16" if self.precision == "fp32" and not self.is_exact else self.precision

    @property
    def loads_here(self) -> bool:
        return self.host_cpu in (None, platform.machine())


def facts_of(compiled: CompiledModel) -> dict[str, Any]:
    names = {"files": [each.name for each in compiled.files], "tail": compiled.tail and TAIL_FILE}
    reason = {"why_not_batch": compiled.unbatchable and compiled.unbatchable.reason}
    return {"version": VERSION, **asdict(compiled), **names, **reason}


def write_manifest(folder: Path, compiled: CompiledModel) -> None:
    (folder / _FILE).write_text(json.dumps(facts_of(compiled), indent=1))


def read_manifest(folder: Path) -> CompiledModel:
    """The version is part of the cache key, and the cache has checked the file's bytes."""
    return from_facts(folder, json.loads((folder / _FILE).read_bytes()))


def from_facts(folder: Path, facts: dict[str, Any]) -> CompiledModel:
    example = {name: tuple(shape) for name, shape in (facts.get("example") or {}).items()}
    return CompiledModel(
        files=tuple(folder / Path(name).name for name in facts["files"]),
        precision=facts["precision"],
        inputs=facts["inputs"],
        outputs=tuple(facts["outputs"]),
        padding=facts["padding"] and Padding.from_json(facts["padding"]),
        unbatchable=_unbatchable(facts),
        is_proved="unbatchable" in facts,
        fp16_inputs=None if (rounded := facts.get("fp16_inputs")) is None else tuple(rounded),
        gears=tuple(facts.get("gears", ())),
        example=example or None,
        cut=GraphSplit(**facts["cut"]) if facts.get("cut") else None,
        tail=folder / TAIL_FILE if facts.get("cut") else None,
        is_exact=facts.get("is_exact", False),
        host_cpu=facts.get("host_cpu"),
    )


def _unbatchable(facts: dict[str, Any]) -> Unbatchable | None:
    if "unbatchable" in facts:
        return Unbatchable.from_json(facts["unbatchable"])
    if reason := facts["why_not_batch"]:
        return Unbatchable(Objection.UNPROVED, reason)
    return Unbatchable(Objection.NO_GRAPH, "an earlier release compiled it; convert it again")
