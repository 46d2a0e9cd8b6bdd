"""Requests and replies, in protobuf and in the JSON of the stock server's gateway."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from npu_serving.core.bounds import check_elements, check_tensor_count
from npu_serving.core.checks import MAX_RANK
from npu_serving.core.errors import invalid, one_line, quoted
from npu_serving.core.json_text import read_json
from npu_serving.core.protobuf_census import read_message
from npu_serving.protocols.pipeline.messages import Request, Response


class Query(NamedTuple):
    """Most requests are only keys and values, and never need to become a protobuf message."""

    keys: list[str]
    values: list[str]
    name: str
    method: str
    log_id: int = 0
    others: bytes = b""
    """A serialized Request with the remaining fields."""

    @classmethod
    def taken_from(cls, request: Any) -> "Query":
        _check_bounds(request)
        usual = request.key[:], request.value[:], request.name, request.method, request.logid
        for field in ("key", "value", "name", "method", "logid"):
            request.ClearField(field)
        return cls(*usual, request.SerializeToString())

    def as_message(self) -> Any:
        request = Request(
            key=self.keys, value=self.values, name=self.name, method=self.method, logid=self.log_id
        )
        request.MergeFromString(self.others)
        return request


class Reply(NamedTuple):
    keys: list[str]
    values: list[str]
    err_no: int = 0
    err_msg: str = ""
    tensors: tuple[bytes, ...] = ()
    """Serialized. Only a user's ResponseOp gives any."""

    @classmethod
    def of(cls, response: Any) -> "Reply":
        tensors = tuple(tensor.SerializeToString() for tensor in response.tensors)
        return cls(response.key[:], response.value[:], response.err_no, response.err_msg, tensors)

    def as_message(self) -> Any:
        response = Response(
            err_no=self.err_no, err_msg=self.err_msg, key=self.keys, value=self.values
        )
        for tensor in self.tensors:
            response.tensors.add().ParseFromString(tensor)
        return response


def query_from_protobuf(body: bytes) -> Query:
    try:
        return Query.taken_from(read_message(Request, body))
    except DecodeError:
        raise invalid(
            f"expected a protobuf Request, but these {len(body)} bytes are cut off or damaged"
        ) from None


def query_from_json(body: bytes, name: str, method: str) -> Query:
    """The name and method are the URL's, and win over any in the body."""
    document = read_json(body or b"{}")
    if type(document) is not dict:
        got = quoted(body[:200])
        raise invalid(f'expected a JSON object with "key" and "value", but got {got}')
    keys, values = _pop_texts(document, "key"), _pop_texts(document, "value")
    check_tensor_count(pairs := max(len(keys), len(values)))
    if not document:
        return Query(keys, values, name, method)
    if type(tensors := document.get("tensors")) is list:
        check_tensor_count(pairs + len(tensors))
        for tensor in tensors:  # Protobuf would blame a huge size on its own 32 bits.
            if type(tensor) is dict and type(shape := tensor.get("shape")) is list:
                _check_shape(tensor.get("name", ""), [size for size in shape if type(size) is int])
    try:
        request = json_format.ParseDict(document, Request(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        raise invalid(f"the JSON is not a Request: {one_line(error)}") from None
    return Query.taken_from(request)._replace(keys=keys, values=values, name=name, method=method)


def _check_bounds(request: Any) -> None:
    tensors = request.tensors
    check_tensor_count(max(len(request.key), len(request.value)) + len(tensors))
    for tensor in tensors:
        _check_shape(tensor.name, tensor.shape)


def _check_shape(name: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise invalid(f"input {quoted(name)} has {len(shape)} axes; the limit is {MAX_RANK}")
    check_elements(name, shape)


def _pop_texts(document: dict[str, Any], name: str) -> list[str]:
    texts = document.pop(name, None) or []
    if type(texts) is not list or not {str}.issuperset(map(type, texts)):
        raise invalid(f'expected "{name}" to be a list of strings, but got {quoted(texts)}')
    return texts


def reply_as_json(reply: Reply) -> bytes:
    tensors = [
        json_format.MessageToDict(
            tensor, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for tensor in (reply.as_message().tensors if reply.tensors else ())
    ]
    return orjson.dumps(
        {
            "err_no": reply.err_no,
            "err_msg": reply.err_msg,
            "key": reply.keys,
            "value": reply.values,
            "tensors": tensors,
        }
    )
