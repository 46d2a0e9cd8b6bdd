"""Builds requests for Paddle Serving's two services: a model's, and a pipeline's."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

from google.protobuf import json_format

from npu_serving.client import replies, requests
from npu_serving.client.requests import feed_tensors
from npu_serving.client.transports.brpc import Brpc
from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.http import Http
from npu_serving.client.transports.interface import FULL_SERVICE, METHOD, ClientCall
from npu_serving.core.errors import invalid, one_line
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import STRING, Array, Tensors
from npu_serving.protocols.paddle.messages import PACKED, SERVICE
from npu_serving.protocols.pipeline.messages import RPC_PATH, Request, Response
from npu_serving.protocols.pipeline.text_arrays import array_text
from npu_serving.tools.bench.target import BenchWorkload, Target

_HTTP_PATH = f"/{SERVICE}/{METHOD}"
_FAILED = re.compile(rb'"err_no"\s*:\s*-?[1-9]')


def model_workload(target: Target, config: Signature, examples: Sequence[Tensors]) -> BenchWorkload:
    # The stock server wants the fetches named; with no client config we know of none.
    fetch = [spec.public_name for spec in config.outputs]
    feeds = [feed_tensors(config, inputs, batch=True) for inputs in examples]
    if target.form == "json":
        return model_workload_of_json(target, [requests.as_json(fed, fetch, 0) for fed in feeds])
    calls = [_protobuf_call(target, requests.as_protobuf(fed, fetch, 0)) for fed in feeds]
    return BenchWorkload(calls, partial(_check_message, PACKED["Response"]))


def model_workload_of_json(target: Target, bodies: Sequence[bytes]) -> BenchWorkload:
    return BenchWorkload([target.json_call(_HTTP_PATH, body) for body in bodies], _check_json)


def pipeline_body(inputs: Tensors) -> dict[str, list[str]]:
    """Each array as the text that `PipelineClient` would send."""
    return {"key": list(inputs), "value": [_as_text(values) for values in inputs.values()]}


def pipeline_workload(target: Target, bodies: Sequence[bytes]) -> BenchWorkload:
    if target.form == "http":
        path = f"/{quote(target.model, safe='')}/prediction"
        return BenchWorkload([target.json_call(path, body) for body in bodies], _check_json)
    try:
        messages = [json_format.Parse(body, Request(name=target.model)) for body in bodies]
    except json_format.ParseError as error:
        raise invalid(f"--body is not a pipeline's request: {one_line(error, 200)}") from None
    calls = [target.call(Grpc, RPC_PATH, each.SerializeToString()) for each in messages]
    return BenchWorkload(calls, partial(_check_message, Response))


def _protobuf_call(target: Target, body: bytes) -> ClientCall:
    if target.form == "http":
        return target.call(Http, _HTTP_PATH, body, {"content-type": "application/proto"})
    return target.call(Grpc if target.form == "grpc" else Brpc, f"/{FULL_SERVICE}/{METHOD}", body)


def _as_text(values: Array) -> str:
    if values.dtype == STRING and values.size == 1:
        return bytes(values.item()).decode(errors="replace")
    return array_text(values)


def _check_json(reply: bytes) -> int:
    """Only a failure is parsed: a large reply would cost the generator more than the server."""
    if _FAILED.search(reply):
        replies.read_json(reply)
    return 0


def _check_message(kind: Any, reply: bytes) -> int:
    replies.read_protobuf(reply, kind)
    return 0
