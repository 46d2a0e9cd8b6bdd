import json

import pytest
from google.protobuf.message import DecodeError

from npu_serving.core.bounds import BOUNDS
from npu_serving.core.errors import ServingError
from npu_serving.core.json_text import read_json
from npu_serving.core.protobuf_limits import weigh
from npu_serving.protocols.paddle.messages import EXACT

REQUEST, TENSOR = EXACT["Request"], EXACT["Tensor"]


@pytest.mark.parametrize("text", ["[" * 99, '"' + "{" * 99, "\\", '\\"[' * 99, "[," * 200_000])
def test_marks_in_a_string_are_neither_levels_nor_values(monkeypatch, text):
    monkeypatch.setattr(BOUNDS, "max_listed_values", 20)

    assert read_json(json.dumps([text, text]).encode()) == [text, text]


def test_closing_brackets_in_a_string_hide_no_level():
    with pytest.raises(ServingError, match="--max_nesting"):
        read_json(b'["]]\\\\",' * 65 + b"1" + b"]" * 65)


def test_depth_is_carried_through_a_long_text():
    with pytest.raises(ServingError, match="--max_nesting"):
        read_json(b"[" * 40 + b"0," * 200_000 + b"[" * 25 + b"]" * 65)


def test_many_shallow_lists_are_not_deep():
    assert read_json(json.dumps([[[1]]] * 9999).encode()) == [[[1]]] * 9999


@pytest.mark.parametrize(
    ("body", "weight"),
    [
        (TENSOR(int64_data=[1, -1, 300] * 1000).SerializeToString(), 3004),
        (TENSOR(float64_data=[1] * 3000).SerializeToString(), 4),
        (TENSOR(data=[b"abc"] * 3000).SerializeToString(), 12000),
        (TENSOR(tensor_content=bytes(3000)).SerializeToString(), 4),
        (b"\x15abcd" * 3000, 3000),
        (b"\x08\x01\x08\x81\x01" * 1500, 3000),
    ],
    ids=["varints", "doubles", "strings", "raw", "tagged floats", "tagged varints"],
)
def test_a_message_weighs_what_it_lists(body, weight):
    assert weigh(TENSOR.DESCRIPTOR, memoryview(body)) == weight


@pytest.mark.parametrize("body", [b"\x0a\x05ab", b"\x0a", b"\x0f", b"\x15ab", b"\xff" * 11])
def test_damage_ends_the_count_with_a_refusal(body):
    with pytest.raises(DecodeError):
        weigh(REQUEST.DESCRIPTOR, memoryview(body))
