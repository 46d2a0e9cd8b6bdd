"""The counts taken before parsing, against what the parsers then find."""

import json

from google.protobuf.message import DecodeError

from npu_serving.core.bounds import OBJECT_WEIGHT
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.json_text import read_json
from npu_serving.core.protobuf_limits import weigh
from npu_serving.protocols.paddle.messages import EXACT
from tests.fuzz.mutations import reshaping_json, reshaping_protobuf
from tests.fuzz.oracles import CALLERS_FAULT, bounded, unless_refused
from tests.fuzz.targets import Form

NAMES = ["[", "]}", '"', "\\", '\\"', ","]
_Request = EXACT["Request"]


def _depth(value):
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _size(value):
    return 1 + sum(map(_size, value)) if isinstance(value, list) else 1


def _is_too_large(body, **limits):
    try:
        with bounded(**limits):
            read_json(body)
    except ServingError as error:
        assert error.cause is Cause.TOO_LARGE
        return True
    return False


def _check_json(body):
    if unless_refused(CALLERS_FAULT, read_json, body) is None:
        return False
    tree = json.loads(body, object_pairs_hook=lambda pairs: [value for _, value in pairs])
    depth, size = _depth(tree), _size(tree)
    assert not _is_too_large(body, max_nesting=depth, max_listed_values=2 * OBJECT_WEIGHT * size)
    if depth:
        assert _is_too_large(body, max_nesting=depth - 1)
        assert _is_too_large(body, max_listed_values=size - 1)
    return True


def _is_float(field):
    """Packed, they count as raw bytes."""
    return field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)


def _check_protobuf(body):
    try:
        weight = unless_refused(CALLERS_FAULT, weigh, _Request.DESCRIPTOR, memoryview(body))
    except DecodeError:
        weight = -1
    try:
        request = _Request.FromString(body)
    except DecodeError:
        return False
    lists = [
        value
        for each in request.tensor
        for field, value in each.ListFields()
        if not _is_float(field)
    ]
    listed = len(request.tensor) + sum(len(each) for each in lists if hasattr(each, "append"))
    if weight == -1:
        # The parser passes over whatever an unknown group holds; no client sends one.
        assert any(byte & 7 == 3 for byte in body)
    else:
        assert weight >= listed if weight is not None else len(body) > 2048
    return weight != -1


_TENSOR = {"int64_data": [1, -1], "float_data": [1], "data": [b"a"], "name": "x", "elem_type": 1}
FORMS = [
    Form(_check_json, [b'{"a\\"[": [[1, "\\\\"], {"]": [NaN]}], "b": ","}'], reshaping_json(NAMES)),
    Form(
        _check_protobuf,
        [_Request(tensor=[_TENSOR] * 2).SerializeToString(), b"\x0a\x09\x15abcd\x08\x01\x08\x02"],
        reshaping_protobuf(_Request, NAMES),
    ),
]
