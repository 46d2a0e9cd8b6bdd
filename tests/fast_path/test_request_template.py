import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.fast_path.request_template import make_template
from npu_serving.protocols.kserve import grpc_codec, http_codec
from npu_serving.protocols.kserve.messages import message, parse
from npu_serving.protocols.kserve.shared_memory import Regions
from npu_serving.protocols.paddle import json_codec, proto_codec
from npu_serving.protocols.paddle.binding import Binding
from tests.support.server import as_json
from tests.support.wire import encoded, floats

SPECS = (TensorSpec("x", np.dtype("float32"), (-1, 2)), TensorSpec("ids", np.dtype("int32"), (-1,)))
BINDING, REGIONS = Binding("model", Signature(SPECS, ())), Regions(False, 0)
HEADS = [
    {"name": "x", "datatype": "FP32", "shape": [1, 2]},
    {"name": "ids", "datatype": "INT32", "shape": [1]},
]
BINARY_JSON = json.dumps(
    {
        "inputs": [
            h | {"parameters": {"binary_data_size": n}} for h, n in zip(HEADS, (8, 4), strict=True)
        ]
    }
).encode()


def feed(x=(1.5, 2.0), ids=7):
    return {"x": np.array([x], "float32"), "ids": np.array([ids], "int32")}


def kserve_json(arrays):
    inputs = [each | {"data": arrays[each["name"]].tolist()} for each in HEADS]
    return json.dumps({"inputs": inputs}).encode()


def paddle_proto(arrays):
    ids = {"name": "ids", "elem_type": 2, "shape": [1], "tensor_content": arrays["ids"].tobytes()}
    return encoded(floats(*arrays["x"].flat), ids)


def raws(arrays):
    return [each.tobytes() for each in arrays.values()]


FORMS = {
    "paddle-json": (
        lambda arrays: json.dumps(as_json(arrays, ["y"])).encode(),
        lambda body: BINDING.inputs(json_codec.decode_request(body).tensors),
    ),
    "paddle-proto": (
        paddle_proto,
        lambda body: BINDING.inputs(proto_codec.decode_request(body).tensors),
    ),
    "kserve-json": (kserve_json, lambda body: http_codec.decode(body, None, None, REGIONS).inputs),
    "kserve-binary": (
        lambda arrays: b"".join([BINARY_JSON, *raws(arrays)]),
        lambda body: http_codec.decode(body, b"%d" % len(BINARY_JSON), None, REGIONS).inputs,
    ),
    "kserve-grpc": (
        lambda arrays: message("ModelInferRequest")(
            inputs=HEADS, raw_input_contents=raws(arrays)
        ).SerializeToString(),
        lambda body: grpc_codec.decode(parse("ModelInferRequest", body), REGIONS).inputs,
    ),
}


def taught(form, arrays):
    write, decode = FORMS[form]
    return make_template(write(arrays), decode(write(arrays)), decode)


def read(template, *bodies):
    matches = list(map(template.match, bodies))
    return template.read([each.groups() for each in matches]) if all(matches) else None


def plain(inputs):
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in inputs.items()}


@pytest.mark.parametrize("first", [feed(), feed((0, 0), 0)], ids=["numbers", "zeros"])
@pytest.mark.parametrize("form", FORMS)
def test_requests_that_differ_only_in_their_numbers_are_read_together(form, first):
    others = [feed((-3.0, 1e10), 2**30), feed((0.25, 9.0), -1)]

    stacked = read(taught(form, first), *map(FORMS[form][0], others))

    assert plain(stacked) == plain({name: np.stack([o[name] for o in others]) for name in first})


@pytest.mark.parametrize("numbers", [b"7, 8", b"", b"7.5", b'"7"', b"null", b"3000000000", b"[7"])
def test_one_bad_filling_sends_all_back_to_the_usual_path(numbers):
    good = kserve_json(feed())

    assert (
        read(taught("kserve-json", feed()), good, good.replace(b"[7]", b"[%b]" % numbers)) is None
    )


def test_no_request_can_lend_another_its_spare_number():
    good = kserve_json(feed())
    long, short = good.replace(b"1.5", b"1.5, 1"), good.replace(b"1.5, ", b"")

    assert read(taught("kserve-json", feed()), long, short) is None


def test_a_list_that_only_looks_like_the_values_makes_no_template():
    decode = FORMS["kserve-json"][1]
    body = kserve_json(feed()).replace(b'"data": [7]', b'"d\\u0061ta": [7], "metadata": [7]')

    assert make_template(body, decode(body), decode) is None


def test_small_varints_that_look_like_raw_bytes_make_no_template():
    decode = FORMS["kserve-grpc"][1]
    for name in "abcdefgh":
        tensor = {"name": name, "datatype": "UINT8", "shape": [1]}
        inputs = [tensor | {"contents": {"uint_contents": [5]}}]
        body = message("ModelInferRequest")(inputs=inputs).SerializeToString()

        assert make_template(body, decode(body), decode) is None


def test_the_start_of_a_negative_varint_makes_no_template():
    decode = FORMS["kserve-grpc"][1]
    for name in "abcdefgh":
        tensor = {"name": name, "datatype": "INT8", "shape": [2]}
        inputs = [tensor | {"contents": {"int_contents": [1, -1]}}]
        body = message("ModelInferRequest")(inputs=inputs).SerializeToString()

        assert make_template(body, decode(body), decode) is None


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.integers(0, 60), st.integers(0, 5), st.text('0123456789.,-e[]{}": tn', max_size=4), st.data()
)
def test_whatever_a_template_takes_the_usual_path_reads_alike(form, back, cut, put, data):
    write, decode = FORMS[form]
    body = write(feed())
    at = data.draw(st.sampled_from([max(len(body) - back, 0), body.find(b"1.5") + back % 10]))
    changed = body[:at] + put.encode() + body[at + cut :]

    if stacked := read(taught(form, feed()), changed):
        assert plain({name: each[0] for name, each in stacked.items()}) == plain(decode(changed))
