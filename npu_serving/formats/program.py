"""Describes a Paddle program, in the same way for both of its forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Shape

NMS_KINDS = frozenset({"multiclass_nms3", "matrix_nms"})


@dataclass(frozen=True)
class Operator:
    """Names one operator of a program, and the variables that it reads and writes."""

    kind: str
    inputs: Mapping[str, tuple[str, ...]]
    """Variables by slot. A PIR operator's slots are "0", "1" and so on."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    """Holds a Paddle program's signature, operators and parameter names."""

    signature: Signature
    operators: tuple[Operator, ...]
    """In the order that they run, those of nested blocks included."""
    feeds: frozenset[str]
    """The variables that hold the inputs, as operators name them."""
    parameters: tuple[str, ...]
    """In name order, which is their order in a combined file."""
    has_only_dense_parameters: bool = True


@dataclass(frozen=True)
class Variable:
    """Describes one variable of a Paddle program."""

    name: str
    dtype: np.dtype[Any] | None = None
    """None if it is no dense tensor, or its type is not known."""
    shape: Shape = ()
    value: Any = None
    """The number or the list that a constant is filled with."""
    is_data: bool = False
    """Whether it depends on the values of the model's inputs, and not only on their shapes."""

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "i"


Slots = Mapping[str | int, tuple[Variable, ...]]
"""A protobuf program names an operator's slots, and PIR numbers them. A lookup gives both."""


@dataclass(frozen=True)
class OperatorNode:
    """Holds an operator with its attributes and its variables' types, for converting it."""

    kind: str
    index: int | None
    """Its index in the main block. None inside a branch or a loop."""
    attributes: Mapping[str, Any]
    inputs: Slots
    outputs: Slots

    def operands(self, slot: str, position: int) -> tuple[Variable, ...]:
        return self.inputs.get(slot) or self.inputs.get(position, ())

    def results(self, slot: str, position: int) -> tuple[Variable, ...]:
        return self.outputs.get(slot) or self.outputs.get(position, ())

    def setting(self, name: str, position: int) -> Any:
        """An attribute that PIR passes as an operand. None if that is no constant."""
        operands = self.inputs.get(position)
        return operands[0].value if operands else self.attributes.get(name)

    @property
    def x(self) -> Variable:
        """The first operand."""
        return (self.operands("X", 0) or self.inputs.get("Input") or (Variable(""),))[0]

    @property
    def all_inputs(self) -> list[Variable]:
        return [variable for slot in self.inputs.values() for variable in slot]

    @property
    def all_outputs(self) -> list[Variable]:
        return [variable for slot in self.outputs.values() for variable in slot]


@dataclass(frozen=True)
class ProgramCut:
    """Gives a program more inputs and outputs, at one operator of its main block.

    Both mappings go from a variable's name to the name of the new tensor.
    """

    fetched: Mapping[str, str]
    """Operands that become outputs, after the program's own."""
    fed: Mapping[str, str]
    """Operands that become inputs; or results, if the operator is removed."""
    removes: bool = False
