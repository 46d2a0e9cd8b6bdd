import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import INFERENCE, RefusedError
from tests.support.wire import (
    TRANSPORTS,
    brpc_frame,
    brpc_replies,
    connected,
    encoded,
    first_floats,
    floats,
    over_http,
)

GOOD = floats(1, 2, 3, 4)
BAD_REQUEST = {"brpc": 1003, "http": 400, "grpc": 3}
MISTAKES = {
    "wrong name": ({"tensor": [floats(1, 2, 3, 4, name="z")]}, ["'z'", "['x']"]),
    "wrong type": (
        {"tensor": [{"name": "x", "shape": [1, 4], "int64_data": [1, 2, 3, 4]}]},
        ["'x'", "expected float32", "got int64"],
    ),
    "unknown type": ({"tensor": [{**GOOD, "elem_type": 77}]}, ["'x'", "float32", "77"]),
    "wrong shape": ({"tensor": [floats(1, 2, 3)]}, ["'x'", "[-1, 4]", "[1, 3]"]),
    "too few values": (
        {"tensor": [floats(1, 2, 3, shape=[1, 4])]},
        ["'x'", "expected 4 values", "got 3"],
    ),
    "huge shape": (
        {"tensor": [floats(1, 2, 3, 4, shape=[2**29, 4])]},
        ["'x'", "got 4 values"],
    ),
    "no rows": ({"tensor": [floats(shape=[0, 4])]}, ["'x'", "empty"]),
    "missing feed": ({"tensor": []}, ["missing input ['x']"]),
    "sent twice": ({"tensor": [GOOD, GOOD]}, ["'x'", "twice"]),
    "bad lod": ({"tensor": [{**GOOD, "lod": [0, 7]}]}, ["'x'", "1 rows", "[0, 7]"]),
    "unknown fetch": (
        {"tensor": [GOOD], "fetch_var_names": ["tripled"]},
        ["'tripled'", "['doubled', 'negated']"],
    ),
}


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_in_the_callers_own_protocol(affine_server, transport, mistake):
    request, parts = MISTAKES[mistake]
    runs_before = affine_server.status()["models"][0]["requests"]
    body = encoded(*request["tensor"], fetch_var_names=request.get("fetch_var_names"))

    with pytest.raises(RefusedError) as refusal:
        TRANSPORTS[transport](affine_server, body)

    assert refusal.value.status == BAD_REQUEST[transport]
    assert all(part in refusal.value.message for part in parts), refusal.value.message
    assert affine_server.status()["models"][0]["requests"] == runs_before


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_in_json(affine_server, mistake):
    request, parts = MISTAKES[mistake]

    status, reply = affine_server.post_json(request)

    assert status == 400
    assert all(part in reply["error"] for part in parts), reply


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_cut_off_protobuf_is_refused(affine_server, transport):
    with pytest.raises(RefusedError, match="cut off"):
        TRANSPORTS[transport](affine_server, encoded(GOOD)[:-3])


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ('{"tensor": [', "malformed"),
        ("", "malformed"),
        ("[" * 64, "malformed"),
        ("[1]", '"tensor" list'),
        ('{"tensor": [{"float_data": [1, "two", 3, 4]}]}', "flat list of float32"),
        ('{"tensor": [{"float_data": [[1, 2, 3, 4]]}]}', "flat list of float32"),
        ('{"tensor": [{"float_data": [1, null, 3, 4]}]}', "flat list of float32"),
        ('{"tensor": [{"data": ["a", "b", "c", "d"]}]}', "but got string"),
    ],
    ids=range(8),
)
def test_malformed_json_is_refused(affine_server, body, complaint):
    status, reply = affine_server.request("POST", INFERENCE, body)

    assert status == 400
    assert complaint in json.loads(reply)["error"]


def test_an_empty_tensor_or_text_beside_a_good_request_fails_alone(affine_server):
    text = {"name": "x", "elem_type": 20, "shape": [1, 4], "data": [b"a"] * 4}
    bodies = [encoded(floats(shape=[0, 4])), encoded(GOOD), encoded(text)]

    with connected(affine_server) as connection:
        connection.sendall(b"".join(brpc_frame(body, id) for id, body in enumerate(bodies)))
        replies = brpc_replies(connection, 3)

    codes = {meta.correlation_id: meta.response.error_code for meta, _ in replies}
    assert codes == {0: 1003, 1: 0, 2: 1003}


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)
FIELDS = [*GOOD, "lod", "data", "tensor_content", "int64_data", "alias_name", "bool_data"]


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(FIELDS), JSON_VALUES, max_size=2))
def test_no_json_tensor_is_the_servers_fault(affine_server, changes):
    status, reply = affine_server.post_json({"tensor": [GOOD | changes]})

    assert status in (200, 400), reply


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(0, len(encoded(GOOD)) - 1), st.binary(min_size=1, max_size=3))
def test_no_damaged_protobuf_is_the_servers_fault(affine_server, at, noise):
    body = encoded(GOOD)
    headers = {"Content-Type": "application/proto"}

    status, reply = affine_server.request(
        "POST", INFERENCE, body[:at] + noise + body[at + 1 :], headers
    )

    assert status in (200, 400), reply


def test_good_requests_are_unharmed_by_a_stream_of_bad_ones(affine_server):
    def ask(value):
        if value % 2:
            return affine_server.post_json({"tensor": [floats(1)]})[0]
        return first_floats(over_http(affine_server, encoded(floats(*[value] * 4))))[0]

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, range(200)))

    assert answers == [400 if value % 2 else 2 * value for value in range(200)]
