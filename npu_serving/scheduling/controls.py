"""The inputs that a server adds to a sequence's request: control signals, and its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npu_serving.core.errors import invalid
from npu_serving.core.request import RequestOptions
from npu_serving.core.tensors import STRING, Array, Shape, Tensors


@dataclass(frozen=True)
class Signal:
    name: str
    false_true: tuple[Array, Array]


@dataclass(frozen=True)
class SequenceState:
    input: str
    output: str
    initial: Array


@dataclass(frozen=True)
class Controls:
    shape: Shape = (1,)
    """Of one request's signal."""
    signals: Mapping[str, Signal] = field(default_factory=dict)
    """By kind: start, end or ready."""
    id_input: tuple[str, np.dtype[Any]] | None = None
    states: Sequence[SequenceState] = ()

    def check(self, options: RequestOptions, model: str) -> None:
        if self.id_input and self.id_input[1] != STRING and isinstance(options.sequence, str):
            raise invalid(
                f"sequence batching control {self.id_input[0]!r} of model {model!r} takes a "
                "number, but the request's sequence_id is a string"
            )

    def first_state(self) -> dict[str, Array]:
        return {state.input: state.initial for state in self.states}

    def next_state(self, outputs: Tensors) -> dict[str, Array]:
        """Copies, since a view would keep its whole batch alive."""
        return {s.input: outputs[s.output].copy() for s in self.states if s.output in outputs}

    def tensors(self, options: RequestOptions, is_ready: bool) -> dict[str, Array]:
        raised = {"start": options.starts, "end": options.ends, "ready": is_ready}
        tensors = {each.name: each.false_true[raised[kind]] for kind, each in self.signals.items()}
        if self.id_input:
            name, dtype = self.id_input
            if dtype == STRING:
                tensors[name] = np.full(self.shape, str(options.sequence or "").encode(), STRING)
            else:
                tensors[name] = np.full(self.shape, options.sequence, np.uint64).astype(dtype)
        return tensors
