"""Reading and writing in pieces gives what the libraries give in one call."""

import asyncio
import base64
import json

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.core import json_text, json_writing, long_json, long_protobuf
from npu_serving.core.bounds import BOUNDS
from npu_serving.core.errors import Cause, ServingError, quoted
from npu_serving.core.json_writing import dumps, number_list, text_list
from npu_serving.core.long_json import LongList, LongText
from npu_serving.core.long_protobuf import LongMessage, read_long_message
from npu_serving.core.offload import offload, result_of
from npu_serving.core.pieces import from_base64, pieces_of
from npu_serving.core.request import InternalCaller
from npu_serving.protocols.kserve.messages import message
from npu_serving.protocols.paddle.messages import EXACT

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
TEXTS = st.text('ab"\\/,[]{}\n\0é中😀u', max_size=60)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=20,
)


@pytest.fixture(autouse=True, scope="module")
def tiny_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_json, "PIECE", 32)
        patch.setattr(json_text, "LONG_BYTES", 0)
        patch.setattr(json_text, "is_long_json", lambda body: True)
        for module in (json_writing, long_protobuf):
            patch.setattr(module, "LONG_BYTES", 5)
            patch.setattr(module, "MANY_VALUES", 3)
        yield


def plain(value):
    if isinstance(value, LongText):
        return value.encode().decode()
    if isinstance(value, list | LongList):
        items = [plain(each) for each in value]
        assert len(value) == len(items)
        return items
    return {key: plain(value[key]) for key in value} if isinstance(value, dict) else value


@QUICK
@given(DOCUMENTS, st.booleans(), st.sampled_from([None, 1, 40]), st.booleans())
def test_json_reads_alike_wherever_it_is_cut(document, is_ascii, indent, is_tensor):
    body = json.dumps(document, ensure_ascii=is_ascii, indent=indent).encode()

    assert plain(json_text.read_json(body, lambda path: is_tensor)) == document


@QUICK
@given(DOCUMENTS, st.integers(0, 999), st.sampled_from([b"", *pieces_of(b'",:[]{}\\ 1', 1)]))
def test_damaged_json_is_refused_alike(document, place, mark):
    body = json.dumps([document, [1] * 20]).encode()
    body = body[: (at := place % len(body))] + mark + body[at + 1 :]

    def outcome(read):
        try:
            return read(body)
        except ServingError:
            return "refused"

    assert outcome(json_text.read_json) == outcome(json_text.read_whole_json)


@QUICK
@given(st.lists(TEXTS, max_size=30), st.lists(st.integers(0, 9), max_size=30))
def test_json_is_written_alike_in_pieces(texts, numbers):
    document = {
        "texts": text_list(np.array([text.encode() for text in texts], object), "strict"),
        "numbers": number_list(np.array(numbers, int), lambda piece: piece),
    }

    assert json.loads(dumps(document)) == {"texts": texts, "numbers": numbers}


def test_a_reply_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(BOUNDS, "max_body_size", 100)

    with pytest.raises(ServingError, match=r"reply has too many bytes.*--max_body_size"):
        dumps(number_list(np.zeros(100), lambda piece: piece))
    with pytest.raises(ServingError, match=r"reply has too many bytes.*--max_body_size"):
        long_protobuf.delimited(1, [bytes(60)] * 2)


def test_outputs_that_wait_to_be_encoded_are_bounded(monkeypatch):
    monkeypatch.setattr(BOUNDS, "max_queued_bytes", 100)
    outputs, ends = {"y": np.zeros(5)}, []

    async def encode_three():
        for _ in range(3):
            offload(
                InternalCaller(),
                lambda: "sent",
                ends.append,
                lambda e: ends.append(e.cause),
                outputs,
            )
        await result_of(InternalCaller(), int)

    asyncio.run(encode_three())
    assert ends == ["sent", "sent", Cause.OVERLOADED]


@QUICK
@given(st.binary(max_size=30), st.integers(1, 9))
def test_base64_reads_alike_wherever_it_is_cut(data, size):
    assert from_base64(pieces_of(base64.b64encode(data).decode(), size)) == data
    with pytest.raises(ValueError, match="padding"):
        from_base64(pieces_of("AA==" + base64.b64encode(data + b"more").decode(), size))


def fields_of(value):
    if isinstance(value, LongMessage) or hasattr(value, "ListFields"):
        return {field.name: fields_of(each) for field, each in value.ListFields()}
    if isinstance(value, str | bytes | memoryview) or not hasattr(value, "__len__"):
        return value
    if hasattr(value, "items"):
        return {key: fields_of(each) for key, each in value.items()}
    return [fields_of(each) for each in value]


TENSORS = st.fixed_dictionaries(
    {},
    optional={
        "int64_data": st.lists(st.integers(-(2**63), 2**63 - 1)),
        "int_data": st.lists(st.integers(-(2**31), 2**31 - 1)),
        "bool_data": st.lists(st.booleans()),
        "float_data": st.lists(st.floats(width=32, allow_nan=False)),
        "float64_data": st.lists(st.floats(allow_nan=False)),
        "data": st.lists(st.binary()),
        "tensor_content": st.binary(),
        "shape": st.lists(st.integers(-1, 300)),
        "name": TEXTS,
    },
)
TAGGED = [b"", b"\x15abcd" * 1030, b"\x08\x01\x08\x81\x01" * 9, b"\x21abcdefgh", b"\xf8\x07\x01"]


@QUICK
@given(TENSORS, TENSORS, st.sampled_from(TAGGED))
def test_a_message_reads_alike_in_pieces(first, second, tagged):
    kind = EXACT["Tensor"]
    body = kind(**first).SerializeToString() + tagged + kind(**second).SerializeToString()

    assert fields_of(read_long_message(kind, body)) == fields_of(kind.FromString(body))


def test_maps_and_inner_messages_read_alike():
    parameters = {"": {"bool_param": True}, "long": {"string_param": "text"}}
    tensor = {"name": "x", "contents": {"uint_contents": [1, 300]}, "parameters": parameters}
    request = message("ModelInferRequest")(inputs=[tensor, {}], raw_input_contents=[b"", b"a" * 9])

    assert fields_of(read_long_message(type(request), request.SerializeToString())) == fields_of(
        request
    )


@pytest.mark.parametrize(
    "body", [b"\x12\x03abc", b"\x0a\x02\x01\x81", b"\x6a\x01\xff", b"\x0b\x0c"]
)
def test_a_damaged_message_is_refused(body):
    with pytest.raises(DecodeError):
        read_long_message(EXACT["Tensor"], body)


@QUICK
@given(DOCUMENTS)
def test_a_quoted_value_is_the_start_of_its_repr(document):
    whole = repr(value := (document,))

    assert quoted(value, 500) == (whole if len(whole) <= 500 else whole[:497] + "...")
