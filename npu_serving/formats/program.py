"""What the two forms of a Paddle program have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npu_serving.core.spec import Signature

NMS_KINDS = frozenset({"multiclass_nms3", "matrix_nms"})
CUT_PREFIX = "npu_serving_cut_"
CUT_SLOTS = {
    "multiclass_nms3": (("BBoxes", "Scores"), ("Out", "Index", "NmsRoisNum")),
    "matrix_nms": (("BBoxes", "Scores"), ("Out", "Index", "RoisNum")),
    "deformable_conv": (("Input", "Filter", "Offset", "Mask"), ("Output",)),
}
"""The input and output slots of each operator that may be cut out."""


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: Mapping[str, tuple[str, ...]]
    """Variables by slot. A PIR operator's slots are "0", "1" and so on."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    signature: Signature
    operators: tuple[Operator, ...]
    """In the order that they run, those of nested blocks included."""
    feeds: frozenset[str]
    """The variables that hold the inputs, as operators name them."""
    parameters: tuple[str, ...]
    """In name order, which is their order in a combined file."""
    has_only_dense_parameters: bool = True


@dataclass(frozen=True)
class CutOut:
    """An operator that was cut out of a program, since we convert it and the converter must not.

    The program fetches the operator's inputs, after its own fetches, and is fed its outputs.
    """

    name: str
    kind: str
    attributes: Mapping[str, Any]

    @property
    def inputs(self) -> list[str]:
        return [f"{self.name}_{slot}" for slot in CUT_SLOTS[self.kind][0]]

    @property
    def outputs(self) -> list[str]:
        return [f"{self.name}_{slot}" for slot in CUT_SLOTS[self.kind][1]]
