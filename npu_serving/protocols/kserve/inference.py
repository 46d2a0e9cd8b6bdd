"""Defines an inference request and its outputs, whichever transport carried it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npu_serving.core.bounds import check_elements, check_strings
from npu_serving.core.checks import MAX_RANK
from npu_serving.core.datatypes import dtype_named, name_of, text_array, to_raw
from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.labels import Labels
from npu_serving.core.pieces import LONG_BYTES, Bytes, pieces_of
from npu_serving.core.request import NO_OPTIONS, RequestOptions
from npu_serving.core.tensors import Array, Shape, Tensors
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.shared_memory import Regions, RegionSpan

_MOST_CLASSES = 1_000_000
_LONGEST_NAME = 4096
_NUMBERS = frozenset({int})
_SCALARS = (bool, int, float, str)
_LONGEST_ID = 128
_EMPTY_FINAL = "triton_enable_empty_final_response"
SCHEDULING: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
}
"""The parameters that are for the scheduler, with their types."""


def classify(name: str, values: Array, count: int, labels: Labels | None, has_rows: bool) -> Array:
    """Returns an output's highest classes, each as `value:index` or `value:index:label`."""
    if values.dtype.kind not in "iuf" or values.dtype == np.float16:
        raise invalid(
            f"class result not available for output {name!r}, which is {name_of(values.dtype)}"
        )
    has_rows = has_rows and values.ndim > 0
    rows = values.reshape(len(values) if has_rows else 1, -1 if values.size else 0)
    if rows.shape[1] > _MOST_CLASSES:
        raise invalid(f"output {name!r} has {rows.shape[1]} classes; the limit is {_MOST_CLASSES}")
    names = labels.names(rows.shape[1]) if labels and rows.size else []
    kept = min(count, rows.shape[1])
    check_strings(len(rows) * kept)
    best = np.empty((len(rows), kept), np.intp)
    step = _MOST_CLASSES // max(rows.shape[1], 1)  # Sorting takes eight bytes for each value.
    for some, places in zip(pieces_of(rows, step), pieces_of(best, step), strict=True):
        # Inverting the bits reverses whole numbers' order, and unlike negation cannot overflow.
        falling = -some if values.dtype.kind == "f" else ~some
        places[:] = np.argsort(falling, axis=1, kind="stable")[:, :kept]
    texts = [
        _formatted(row[index].item(), index, names)
        for row, indexes in zip(rows, best, strict=True)
        for index in indexes.tolist()
    ]
    return text_array(texts, best.shape if has_rows else (best.size,))


def _formatted(value: float, index: int, labels: Sequence[str]) -> bytes:
    label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
    return f"{value:{'f' if isinstance(value, float) else 'd'}}:{index}{label}".encode()


class RequestedOutput(NamedTuple):
    name: str
    is_binary: bool = False
    classes: int = 0
    span: RegionSpan | None = None


class InferOutput(NamedTuple):
    wanted: RequestedOutput
    values: Array
    parameters: dict[str, Any] | None = None
    """Set where the values have gone to shared memory."""


@dataclass(slots=True)
class InferRequest:
    """Holds a decoded KServe request: its inputs, options and requested outputs."""

    inputs: dict[str, Array]
    options: RequestOptions
    wanted: Sequence[RequestedOutput]
    """Empty is every output."""
    is_binary: bool = False
    wants_empty_final: bool = False

    @property
    def raw_kinds(self) -> str:
        """The kinds of NumPy type that its reply only copies."""
        if not self.wanted:
            return "biufV" * self.is_binary
        return "biufV" * all(each.is_binary and not each.classes for each in self.wanted)

    def with_inputs(self, inputs: dict[str, Array]) -> "InferRequest":
        """As `dataclasses.replace`, which is several times slower."""
        return InferRequest(
            inputs, self.options, self.wanted, self.is_binary, self.wants_empty_final
        )

    def give(self, served: ServedModel, outputs: Tensors) -> list[InferOutput]:
        if not self.wanted:
            return [
                InferOutput(RequestedOutput(name, self.is_binary), each)
                for name, each in outputs.items()
            ]
        return [
            _given(served, each, outputs[each.name]) for each in self.wanted if each.name in outputs
        ]


def _given(served: ServedModel, wanted: RequestedOutput, values: Array) -> InferOutput:
    if wanted.classes:
        labels = served.labels_of(wanted.name)
        values = classify(wanted.name, values, wanted.classes, labels, served.contract.max_rows > 0)
    if wanted.span:
        return InferOutput(wanted, values, wanted.span.write(wanted.name, to_raw(values)))
    return InferOutput(wanted, values)


def checked_tensor(name: Any, datatype: Any, shape: Any) -> tuple[np.dtype[Any], Shape]:
    """Nothing is allocated for a shape until its data has proved to be that long."""
    if type(name) is not str:
        raise invalid(f"each input needs a name, but got {quoted(name)}")
    if len(name) > _LONGEST_NAME:
        raise invalid(f"the name of input {quoted(name)} has over {_LONGEST_NAME} characters")
    dtype = dtype_named(datatype) if type(datatype) is str else None
    if dtype is None:
        raise invalid(f"input {quoted(name)}: {quoted(datatype)} is not a datatype, such as FP32")
    is_list = (
        type(shape) is list and len(shape) <= MAX_RANK and _NUMBERS.issuperset(map(type, shape))
    )
    if not is_list or min(shape, default=0) < 0:
        raise invalid(
            f"input {quoted(name)}: expected a shape of up to {MAX_RANK} whole numbers, none "
            f"negative, but got {quoted(shape)}"
        )
    check_elements(name, shape)
    return dtype, tuple(shape)


def check_short(body: Bytes) -> None:
    """For the calls that carry neither tensors nor files, and are read on the event loop."""
    if len(body) > LONG_BYTES:
        message = f"this call takes a body of up to {LONG_BYTES} bytes, but got {len(body)}"
        raise ServingError(Cause.TOO_LARGE, message)


def add_input(inputs: dict[str, Array], name: str, values: Array) -> None:
    if name in inputs:
        raise invalid(f"input {quoted(name)} already exists in the request")
    inputs[name] = values
    if values.dtype.hasobject:
        check_strings(sum(v.size for v in inputs.values() if v.dtype.hasobject))


def wanted_output(
    name: str, parameters: Mapping[str, Any], is_binary: bool, regions: Regions
) -> RequestedOutput:
    if not parameters:
        return RequestedOutput(name, is_binary)
    span, classes = regions.span(name, parameters), whole(parameters, "classification")
    if span and classes:
        raise invalid(
            f"output {quoted(name)} can't set both 'shared_memory_region' and 'classification'"
        )
    return RequestedOutput(name, is_binary, classes, span)


def make_infer_request(
    inputs: dict[str, Array],
    request_id: str,
    parameters: Mapping[str, Any],
    wanted: Sequence[RequestedOutput],
) -> InferRequest:
    outputs = tuple([each.name for each in wanted])
    if len(set(outputs)) < len(outputs):
        first = {each.name: each for each in reversed(wanted)}
        outputs = tuple(dict.fromkeys(outputs))
        wanted = [first[name] for name in outputs]
    if not parameters:
        options = RequestOptions(request_id, outputs) if request_id or outputs else NO_OPTIONS
        return InferRequest(inputs, options, wanted)
    options = RequestOptions(
        request_id,
        outputs,
        whole(parameters, "priority"),
        whole(parameters, "timeout") / 1e6,
        _sequence_id(parameters),
        flag(parameters, "sequence_start"),
        flag(parameters, "sequence_end"),
        {name: scalar(name, value) for name, value in parameters.items() if _is_for_model(name)},
    )
    return InferRequest(inputs, options, wanted, wants_empty_final=flag(parameters, _EMPTY_FINAL))


def _sequence_id(parameters: Mapping[str, Any]) -> int | str:
    if type(sequence := parameters.get("sequence_id")) is not str:
        return whole(parameters, "sequence_id")
    if len(sequence) > _LONGEST_ID:
        raise invalid(f"string correlation ID cannot be longer than {_LONGEST_ID} characters")
    return sequence


def whole(parameters: Mapping[str, Any], name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise invalid(
            f"parameter {name!r} is a whole number, not negative, but got {quoted(value)}"
        )
    return value


def flag(parameters: Mapping[str, Any], name: str) -> bool:
    value = parameters.get(name, False)
    if type(value) is not bool:
        raise invalid(f"parameter {name!r} is true or false, but got {quoted(value)}")
    return value


def is_reserved(name: str) -> bool:
    return name.startswith("triton_") or name in (*SCHEDULING, "binary_data_output", "headers")


def _is_for_model(name: str) -> bool:
    if name.startswith("triton_") and name != _EMPTY_FINAL:
        raise invalid(f"parameter keys starting with 'triton_' are reserved, as {quoted(name)} is")
    return name not in SCHEDULING and name != _EMPTY_FINAL


def scalar(name: str, value: Any) -> Any:
    if type(value) not in _SCALARS:
        raise invalid(
            f"parameter {quoted(name)} is a bool, a number or a string, not {quoted(value)}"
        )
    return value
