"""Reads and writes an inference call's HTTP bodies: JSON, then any tensors sent as bytes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from npu_serving.core.bounds import check_elements, check_reply_size, check_tensor_count
from npu_serving.core.datatypes import from_raw, name_of, raw_view, text_array
from npu_serving.core.errors import invalid, quoted
from npu_serving.core.json_limits import is_long_json
from npu_serving.core.json_text import LISTS, read_json_object
from npu_serving.core.json_writing import dumps
from npu_serving.core.pieces import LONG_BYTES, LONG_RAW_BYTES, Bytes, as_bytes, joined
from npu_serving.core.request import NO_OPTIONS
from npu_serving.core.tensors import OPEN, STRING, Array, Shape, Tensors
from npu_serving.models.contract import Contract
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.inference import (
    InferRequest,
    RequestedOutput,
    add_input,
    checked_tensor,
    flag,
    make_infer_request,
    wanted_output,
    whole,
)
from npu_serving.protocols.kserve.json_tensors import from_json, member, to_json
from npu_serving.protocols.kserve.shared_memory import Regions

_LONGEST_HEADER = 2048
_MOST_REMEMBERED = 256
_IS_TENSOR = {("inputs",), ("inputs", "data")}.__contains__


class _Place(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    offset: int


class KnownHeaders:
    """Remembers the JSON before binary tensors. Clients repeat it, so it is parsed once."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], tuple[InferRequest, list[_Place]]] = {}

    def recall(self, header: bytes, binary: memoryview) -> InferRequest | None:
        if (known := self._known.get((header, len(binary)))) is None:
            return None
        infer_request, places = known
        views = {name: np.ndarray(shape, dtype, binary, at) for name, shape, dtype, at in places}
        inputs = {name: each if each.flags.aligned else each.copy() for name, each in views.items()}
        return infer_request.with_inputs(inputs)

    def remember(self, header: bytes, binary: memoryview, infer_request: InferRequest) -> None:
        """Only where any bytes are valid, and they hold all the values: no text, no region."""
        places, end = [], 0
        for name, values in infer_request.inputs.items():
            if values.dtype.kind not in "iuf" or not values.size:
                return
            places.append(_Place(name, values.shape, values.dtype, end))
            end += values.nbytes
        has_region = any(wanted.span for wanted in infer_request.wanted)
        if end != len(binary) or len(header) > _LONGEST_HEADER or has_region:
            return
        if len(self._known) == _MOST_REMEMBERED:
            self._known.clear()
        self._known[header, end] = infer_request.with_inputs({}), places


def is_slow_to_decode(body: Bytes, header_length: bytes | None) -> bool:
    """Numbers that come as bytes are only viewed. An escape could hide the word BYTES."""
    if len(body) > LONG_RAW_BYTES or not (header_length and header_length.isdigit()):
        return is_long_json(body)
    header = bytes(body[: min(int(header_length[:20]), LONG_BYTES + 1)])
    has_texts = len(body) > LONG_BYTES and (b"BYTES" in header or b"\\" in header)
    return has_texts or len(header) > LONG_BYTES


def decode(
    body: bytes | memoryview, header_length: bytes | None, contract: Contract, regions: Regions
) -> InferRequest:
    split = len(body) if header_length is None else _json_length(header_length, len(body))
    if header_length and not split:
        return InferRequest(_one_raw_tensor(body, contract), NO_OPTIONS, (), is_binary=True)
    binary = memoryview(body)[split:]
    if split > LONG_BYTES:
        return _read(memoryview(body)[:split], binary, regions)
    header = bytes(body[:split])
    if not binary:
        return _read(header, binary, regions)
    if (infer_request := _KNOWN.recall(header, binary)) is None:
        _KNOWN.remember(header, binary, infer_request := _read(header, binary, regions))
    return infer_request


def _read(header: Bytes, binary: memoryview, regions: Regions) -> InferRequest:
    document = read_json_object(header, _IS_TENSOR)
    if type(document.get("inputs")) not in LISTS:
        raise invalid(
            f'expected a JSON object with an "inputs" list, but got {quoted(header[:200])}'
        )
    asked = member(document, "outputs", list)
    check_tensor_count(len(document["inputs"]))
    check_tensor_count(len(asked), "outputs")
    inputs = _inputs(document["inputs"], binary, regions)
    parameters = member(document, "parameters", dict)
    is_binary = flag(parameters, "binary_data_output")
    parameters.pop("binary_data_output", None)
    wanted = [_wanted(each, regions) for each in asked]
    infer_request = make_infer_request(inputs, member(document, "id", str), parameters, wanted)
    infer_request.is_binary = is_binary
    return infer_request


def _wanted(item: Any, regions: Regions) -> RequestedOutput:
    """As in Triton, `binary_data_output` does not reach an output that is named."""
    name, parameters = member(item, "name", str), member(item, "parameters", dict)
    return wanted_output(name, parameters, flag(parameters, "binary_data"), regions)


def _json_length(header: bytes, whole_length: int) -> int:
    if not (header.isdigit() and len(header) < 20 and int(header) <= whole_length):
        raise invalid(
            f"Inference-Header-Content-Length must be from 0 to the body's {whole_length} bytes, "
            f"but got {quoted(header.decode('latin-1'))}"
        )
    return int(header)


def _inputs(items: Iterable[Any], binary: memoryview, regions: Regions) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    for item in items:
        parameters, name = member(item, "parameters", dict), item.get("name")
        dtype, shape = checked_tensor(name, item.get("datatype"), item.get("shape"))
        span = regions.span(name, parameters)
        is_binary = "binary_data_size" in parameters
        if is_binary + bool(span) + ("data" in item) > 1:
            raise invalid(
                f"input {quoted(name)} may have one of data, binary data and shared memory"
            )
        if is_binary:
            if (size := whole(parameters, "binary_data_size")) > len(binary):
                raise invalid(
                    f"input byte size mismatch for input {quoted(name)}: binary_data_size is "
                    f"{size}, but only {len(binary)} bytes are left in the body"
                )
            values, binary = from_raw(name, dtype, shape, binary[:size]), binary[size:]
        elif span:
            values = regions.read(name, span, dtype, shape)
        else:
            values = from_json(name, dtype, shape, item.get("data"))
        add_input(inputs, name, values)
    if binary:
        raise invalid(
            f"unexpected additional input data: {len(binary)} bytes follow the last tensor"
        )
    return inputs


def _one_raw_tensor(body: bytes | memoryview, contract: Contract) -> dict[str, Array]:
    specs = list(contract.inputs.values())
    shape = list(specs[0].shape or ()) if len(specs) == 1 else [OPEN, OPEN, OPEN]
    if contract.max_rows:
        shape[0] = 1
    if shape.count(OPEN) > 1:
        raise invalid(
            f"a raw body needs a model with one input that has at most one open axis, and "
            f"{contract.name!r} is not one; send a JSON header"
        )
    name, dtype = specs[0].name, specs[0].dtype
    if dtype == STRING:
        return {name: text_array([as_bytes(body)], (1,) * len(shape))}
    rest = abs(math.prod(shape)) * dtype.itemsize
    filled = tuple(len(body) // rest if size == OPEN else size for size in shape)
    check_elements(name, filled)
    return {name: from_raw(name, dtype, filled, body)}


def encode(
    served: ServedModel, infer_request: InferRequest, outputs: Tensors
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if bytes follow that."""
    described: list[dict[str, Any]] = []
    raws: list[Bytes] = []
    for wanted, values, parameters in infer_request.give(served, outputs):
        each = {"name": wanted.name, "datatype": name_of(values.dtype), "shape": values.shape}
        described.append(each)
        if parameters:
            described[-1]["parameters"] = parameters
        elif wanted.is_binary:
            raws.append(raw_view(values))
            described[-1]["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            described[-1]["data"] = to_json(wanted.name, values)
    document = head_of(served, infer_request)
    if own := getattr(outputs, "parameters", None):
        document["parameters"] = own
    document["outputs"] = described
    header = dumps(document)
    if not raws:
        return header, None
    check_reply_size(size := len(header) + sum(map(len, raws)))
    return (b"".join if size < LONG_RAW_BYTES else joined)([header, *raws]), len(header)


def head_of(served: ServedModel, infer_request: InferRequest) -> dict[str, Any]:
    head = {"model_name": served.name, "model_version": served.version}
    return {"id": infer_request.options.id, **head} if infer_request.options.id else head


_KNOWN = KnownHeaders()
