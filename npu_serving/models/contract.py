"""Checks each request against the inputs and outputs that a model's config declares."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import numpy as np

from npu_serving.core.datatypes import dtype_in_config, name_of
from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.request import ALONE, BatchLayout, Reply, with_parameters_of
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, Array, Shape, Tensors
from npu_serving.formats.triton.schema import Config, enum_name

_Sent = tuple[str, np.dtype[Any], Shape]
_Reshapes = Mapping[str, tuple[Shape, Shape]]
"""From which shape to which. The open axes of the first fill those of the second, in order."""


def clients_spec(config: Config, tensor: Config) -> TensorSpec:
    return spec_of(config, tensor.name, tensor, tensor.dims)


def models_spec(config: Config, tensor: Config) -> TensorSpec:
    dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
    return spec_of(config, tensor.name, tensor, dims)


def spec_of(config: Config, name: str, typed: Config, dims: Iterable[int]) -> TensorSpec:
    shape = (*[OPEN] * bool(config.max_batch_size), *dims)
    dtype = dtype_in_config(enum_name(typed, "data_type"))
    return TensorSpec(name, dtype, shape, optional=getattr(typed, "optional", False))


def fits(wanted: Shape, shape: Shape) -> bool:
    return len(wanted) == len(shape) and all(
        OPEN in pair or pair[0] == pair[1] for pair in zip(wanted, shape, strict=True)
    )


def has_complex_types(graph: Signature) -> bool:
    return any(spec.dtype.kind == "c" for spec in graph.inputs + graph.outputs)


class Contract:
    """Checks requests against a model's config, and applies its reshapes."""

    def __init__(
        self,
        config: Config,
        limits_rows: bool,
        of_any_rank: Collection[str],
        is_complex: bool = False,
    ) -> None:
        self.name: str = config.name
        self.max_rows: int = config.max_batch_size
        self.is_decoupled: bool = config.model_transaction_policy.decoupled
        self.inputs = {each.name: clients_spec(config, each) for each in config.input}
        self.outputs = {each.name: clients_spec(config, each) for each in config.output}
        self._limits_rows = limits_rows
        self._of_any_rank = of_any_rank
        self._is_complex = is_complex
        self._ragged = {each.name for each in config.input if each.allow_ragged_batch}
        self._inward = _reshapes(config, config.input)
        reshapes = _reshapes(config, config.output)
        self._outward = {name: (new, old) for name, (old, new) in reshapes.items()}
        self._layout = lru_cache(maxsize=1024)(self._work_out_layout)

    def layout_of(self, inputs: Tensors) -> BatchLayout:
        """Raises ServingError unless the model takes these inputs."""
        return self._layout(*[(name, each.dtype, each.shape) for name, each in inputs.items()])

    def check_outputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.outputs:
                raise invalid(
                    f"unexpected inference output {quoted(name)} for model {self.name!r}, "
                    f"which gives {list(self.outputs)}"
                )

    def for_model(self, inputs: Tensors) -> Tensors:
        return _reshaped(inputs, self._inward) if self._inward else inputs

    def for_caller(self, outputs: Tensors, asked: Iterable[str]) -> Tensors:
        """Only what was asked for: a sequence's state, for one, stays in the server."""
        kept = {name: outputs[name] for name in asked or self.outputs if name in outputs}
        if outputs and not kept and not isinstance(outputs, Reply):
            outputs = Reply()  # It is still a reply, and `{}` would only end a stream.
            outputs.parameters = {}
        try:
            reshaped = _reshaped(kept, self._outward) if self._outward else kept
            return with_parameters_of(outputs, reshaped)
        except ValueError:
            got = {name: list(kept[name].shape) for name in self._outward if name in kept}
            message = f"model {self.name!r} gave {got}, which its config's reshape does not fit"
            raise ServingError(Cause.ENGINE, message) from None

    def _work_out_layout(self, *sent: _Sent) -> BatchLayout:
        if self._is_complex:
            raise ServingError(Cause.UNSUPPORTED, "KServe v2 has no complex types")
        for each in sent:
            self._check_input(*each)
        names = [name for name, _, _ in sent]
        required = [name for name, spec in self.inputs.items() if not spec.optional]
        if missing := [name for name in required if name not in names]:
            raise invalid(
                f"model {self.name!r} got input(s) {names}, but missing required input(s) {missing}"
            )
        if not self.max_rows or not sent:
            return ALONE
        rows = {name: shape[0] for name, _, shape in sent}
        if len(set(rows.values())) > 1:
            raise invalid(
                f"an input's batch size does not match other inputs for {self.name!r}: {rows}"
            )
        count = rows[names[0]]
        if count == 0 or (count > self.max_rows and self._limits_rows):
            raise invalid(
                f"inference request batch-size must be <= {self.max_rows} for {self.name!r}, "
                f"and at least 1, but got {count}"
            )
        kind = sorted((name, () if name in self._ragged else shape[1:]) for name, _, shape in sent)
        return BatchLayout(count, tuple(kind), self.max_rows)

    def _check_input(self, name: str, dtype: np.dtype[Any], shape: Shape) -> None:
        if (spec := self.inputs.get(name)) is None:
            raise invalid(
                f"unexpected inference input {quoted(name)} for model {self.name!r}, "
                f"which takes {list(self.inputs)}"
            )
        if dtype != spec.dtype:
            raise invalid(
                f"inference input {name!r} data-type is {name_of(dtype)!r}, but model "
                f"{self.name!r} expects {name_of(spec.dtype)!r}"
            )
        if name not in self._of_any_rank and not fits(spec.shape or (), shape):
            hint = ", whose first axis is the batch" if self.max_rows else ""
            raise invalid(
                f"unexpected shape for input {name!r} for model {self.name!r}. "
                f"Expected {_formatted(spec.shape or ())}, got {_formatted(shape)}{hint}"
            )


def _formatted(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


def _reshapes(config: Config, tensors: Iterable[Config]) -> dict[str, tuple[Shape, Shape]]:
    return {
        each.name: (clients_spec(config, each).shape or (), models_spec(config, each).shape or ())
        for each in tensors
        if each.HasField("reshape")
    }


def _reshaped(tensors: Tensors, reshapes: _Reshapes) -> dict[str, Array]:
    result = dict(tensors)
    for name, (old, new) in reshapes.items():
        # A Python model may already give the shape that its callers get.
        if name in result and (fits(old, result[name].shape) or not fits(new, result[name].shape)):
            # As in Triton, an output of another rank will do if it has the right number of values.
            pairs = zip(old, chain(result[name].shape, repeat(1)), strict=False)
            sizes = iter([size for declared, size in pairs if declared == OPEN])
            result[name] = result[name].reshape([next(sizes) if s == OPEN else s for s in new])
    return result
