"""Decodes a reply as the stock clients return it: arrays, a protobuf Response, or a dict."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import orjson
from google.protobuf.message import DecodeError

from npu_serving.client.transports.errors import malformed_reply
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.paddle_types import DTYPE_OF_NUMBER
from npu_serving.core.tensors import Array, lod_key
from npu_serving.protocols.paddle import json_codec, proto_codec
from npu_serving.protocols.paddle.envelope import SentTensor
from npu_serving.protocols.paddle.messages import EXACT, PACKED


def read_arrays(body: bytes) -> dict[str, Any]:
    with _reading():
        response = PACKED["Response"].FromString(body)
        outputs = [
            (output.engine_name, _arrays(map(proto_codec.read_tensor, output.tensor)))
            for output in response.outputs
        ]
    _check(response.err_no, response.err_msg)
    return _by_engine_if_several(outputs)


def read_protobuf(body: bytes, kind: Any = EXACT["Response"]) -> Any:
    with _reading():
        response = kind.FromString(body)
    _check(response.err_no, response.err_msg)
    return response


def read_json(body: bytes) -> Any:
    with _reading():
        response = orjson.loads(body)
        code, message = response.get("err_no", 0), response.get("err_msg", "")
    _check(code, message)
    return response


def to_arrays(reply: Any) -> dict[str, Any]:
    """What `HttpClient.predict` returned, in the form that `Client.predict` returns."""
    if not isinstance(reply, dict):
        return read_arrays(reply.SerializeToString())
    with _reading():
        outputs = [
            (output.get("engine_name", ""), _arrays(map(json_codec.read_tensor, output["tensor"])))
            for output in reply["outputs"]
        ]
    return _by_engine_if_several(outputs)


def _by_engine_if_several(outputs: list[tuple[str, dict[str, Array]]]) -> dict[str, Any]:
    return outputs[0][1] if len(outputs) == 1 else dict(outputs)


def _arrays(tensors: Iterable[SentTensor]) -> dict[str, Array]:
    arrays = {}
    for tensor in tensors:
        name = tensor.alias or tensor.name
        arrays[name] = _values(tensor).reshape(tensor.shape)
        if tensor.lod:
            arrays[lod_key(name)] = np.array(tensor.lod, np.int32)
    return arrays


def _values(tensor: SentTensor) -> Array:
    """A copy, since a view of the reply would be read-only."""
    values, dtype = tensor.values, DTYPE_OF_NUMBER[tensor.type_number]
    if not isinstance(values, np.ndarray):
        return np.frombuffer(values, dtype).copy() if values else np.empty(0, dtype)
    # The field tells the type even where `elem_type` is left out, but int16 has no field.
    return values.astype(dtype if dtype == np.int16 else values.dtype)


def _check(code: int, message: str) -> None:
    if code:
        raise ServingError(Cause.INTERNAL, f"the server answered with err_no {code}: {message}")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (DecodeError, ServingError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise malformed_reply("a Paddle Serving response", error) from None
