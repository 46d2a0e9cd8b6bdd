"""Builds KServe v2 requests, and reads a server's models, their inputs and their statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError

from npu_serving.client.transports.errors import malformed_reply
from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.http import Http
from npu_serving.client.transports.interface import ClientCall
from npu_serving.core.datatypes import dtype_named, name_of, to_raw
from npu_serving.core.errors import bad_setup, invalid, one_line, quoted
from npu_serving.core.json_writing import dumps
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import Array, Tensors, lod_key
from npu_serving.protocols.kserve.json_tensors import to_json
from npu_serving.protocols.kserve.messages import SERVICE, message
from npu_serving.tools.bench.target import Target, parsed

JSON_LENGTH = "inference-header-content-length"


def ready_models(target: Target) -> list[str]:
    with _reading():
        if target.protocol == "kserve-grpc":
            request = message("RepositoryIndexRequest")(ready=True)
            rows = _over_grpc(target, "RepositoryIndex", request).get("models", [])
        else:
            rows = parsed(target.send(target.json_call("/v2/repository/index", b'{"ready":true}')))
        return sorted({str(row["name"]) for row in rows})


def signature(target: Target) -> Signature:
    with _reading():
        inputs = _about_model(target, "ModelMetadata", "").get("inputs", [])
        specs = {spec.name: spec for spec in map(_spec, inputs)}
    # Our server lists a sequence's offsets as one more input, which must agree with it.
    offsets = specs.keys() & map(lod_key, specs)
    tensors = [each for each in specs.values() if each.name not in offsets]
    return Signature(tuple(replace(s, has_lod=lod_key(s.name) in offsets) for s in tensors), ())


def statistics(target: Target) -> list[Any]:
    """One entry a version. Over gRPC, numbers are text and zeros are left out."""
    with _reading():
        return list(_about_model(target, "ModelStatistics", "/stats")["model_stats"])


def raw_call(target: Target, body: bytes) -> ClientCall:
    return target.json_call(model_path(target, "/infer"), body)


def tensor_call(target: Target, inputs: Tensors) -> ClientCall:
    if target.form == "json":
        items = [
            _label(name, each) | {"data": to_json(name, each)} for name, each in inputs.items()
        ]
        return raw_call(target, dumps({"inputs": items}))
    if target.form == "grpc":
        request = message("ModelInferRequest")(
            model_name=target.model,
            inputs=[_label(name, values) for name, values in inputs.items()],
            raw_input_contents=[to_raw(values) for values in inputs.values()],
        )
        return target.call(Grpc, f"/{SERVICE}/ModelInfer", request.SerializeToString())
    body, json_length = binary_body(inputs)
    headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(json_length)}
    return target.call(Http, model_path(target, "/infer"), body, headers)


def binary_body(inputs: Tensors) -> tuple[bytes, int]:
    """An HTTP request with binary tensors, and the length of the JSON that it begins with."""
    labels, raws = [], []
    for name, values in inputs.items():
        label, raw = _label(name, values), to_raw(values)
        labels.append({**label, "parameters": {"binary_data_size": len(raw)}})
        raws.append(raw)
    head = dumps({"inputs": labels, "parameters": {"binary_data_output": True}})
    return b"".join([head, *raws]), len(head)


def model_path(target: Target, tail: str) -> str:
    return f"/v2/models/{quote(target.model, safe='')}{tail}"


def _label(name: str, values: Array) -> dict[str, Any]:
    if not (datatype := name_of(values.dtype)):
        raise invalid(f"input {quoted(name)} is {values.dtype}, which KServe v2 cannot carry")
    return {"name": name, "datatype": datatype, "shape": values.shape}


def _spec(tensor: Any) -> TensorSpec:
    if (dtype := dtype_named(tensor["datatype"])) is None:
        name, kind = quoted(tensor["name"]), quoted(tensor["datatype"])
        raise bad_setup(f"input {name} has the unknown type {kind}; give a request with --body")
    shape = tensor.get("shape", ())
    return TensorSpec(tensor["name"], dtype, None if shape is None else tuple(map(int, shape)))


def _about_model(target: Target, method: str, tail: str) -> Any:
    if target.protocol == "kserve-grpc":
        return _over_grpc(target, method, message("Named")(name=target.model))
    return parsed(target.get(model_path(target, tail)))


def _over_grpc(target: Target, method: str, request: Any) -> Any:
    reply = target.send(target.call(Grpc, f"/{SERVICE}/{method}", request.SerializeToString()))
    response = message(f"{method}Response").FromString(reply)
    return MessageToDict(response, preserving_proto_field_name=True)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (DecodeError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise malformed_reply("KServe v2", one_line(error, 100)) from None
