from types import SimpleNamespace

import numpy as np
import pytest

from npu_serving.core.request import NO_OPTIONS
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.fast_path.response_template import ResponseTemplateCache
from npu_serving.protocols.kserve import grpc_codec, http_codec
from npu_serving.protocols.kserve.inference import InferRequest, RequestedOutput
from npu_serving.protocols.paddle.binding import Binding
from npu_serving.protocols.paddle.forms import HTTP_JSON, RPC, ReplySpec

SERVED = SimpleNamespace(name="model", version="1")
COUNT = 12


def paddle(form, dtype):
    specs = tuple(TensorSpec(name, np.dtype(dtype), None) for name in "ab")
    spec = ReplySpec(Binding("model", Signature((), specs)).fetches(("b", "a")), "engine", 0, 0)
    return lambda outputs: (form.encode(spec.reply(outputs, [1, 2])), None)


def kserve_http(*wanted, is_binary=False):
    ask = InferRequest({}, NO_OPTIONS, wanted, is_binary)
    return lambda outputs: http_codec.encode(SERVED, ask, outputs)


ENCODERS = {
    "paddle-json": lambda dtype: paddle(HTTP_JSON, dtype),
    "paddle-proto": lambda dtype: paddle(RPC, dtype),
    "kserve-json": lambda dtype: kserve_http(),
    "kserve-binary": lambda dtype: kserve_http(is_binary=True),
    "kserve-one": lambda dtype: kserve_http(RequestedOutput("b")),
    "kserve-grpc": lambda dtype: (
        lambda outputs: (
            grpc_codec.encoded(SERVED, InferRequest({}, NO_OPTIONS, ()), outputs),
            None,
        )
    ),
}


def outputs_of(dtype, seed=0):
    numbers = np.random.default_rng(seed).uniform(0, 120, (COUNT, 2, 4))
    return {"a": numbers.astype(dtype), "b": numbers[:, :1, ::2].astype(dtype)}


def one_by_one(encode, stacked):
    return [encode({name: each[at] for name, each in stacked.items()}) for at in range(COUNT)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "uint8", "bool"])
@pytest.mark.parametrize("form", ENCODERS)
def test_replies_are_byte_for_byte_those_of_the_protocols_own_encoder(form, dtype):
    responses, encode = ResponseTemplateCache(), ENCODERS[form](dtype)

    for stacked in (outputs_of(dtype), outputs_of(dtype, seed=1)):
        assert responses.replies(encode, stacked, COUNT) == one_by_one(encode, stacked)


@pytest.mark.parametrize("form", ENCODERS)
def test_a_known_template_costs_one_encoding_for_all(form):
    responses, encode, calls = ResponseTemplateCache(), ENCODERS[form]("float32"), []
    responses.replies(encode, outputs_of("float32"), COUNT)

    responses.replies(lambda o: calls.append(o) or encode(o), outputs_of("float32", 1), COUNT)

    assert len(calls) == 1


@pytest.mark.parametrize(
    "encode",
    [
        kserve_http(),
        kserve_http(RequestedOutput("a"), RequestedOutput("b", is_binary=True)),
        paddle(HTTP_JSON, "float32"),
        paddle(HTTP_JSON, "float64"),
        paddle(RPC, "float64"),
    ],
)
@pytest.mark.parametrize("odd", [0.1, np.nan, -np.inf])
def test_casts_mixed_forms_and_values_that_json_lacks_come_out_as_ever(encode, odd):
    stacked = outputs_of("float32")
    stacked["a"][5, 1, 2] = odd

    assert ResponseTemplateCache().replies(encode, stacked, COUNT) == one_by_one(encode, stacked)
