"""Paddle Serving's requests, in JSON and in protobuf."""

import base64
import json

import numpy as np

from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, STRING
from npu_serving.protocols.paddle import json_codec, proto_codec
from npu_serving.protocols.paddle.binding import Binding
from npu_serving.protocols.paddle.forms import ReplySpec
from npu_serving.protocols.paddle.messages import EXACT
from tests.fuzz.mutations import reshaping_json, reshaping_protobuf
from tests.fuzz.request_templates import against_templates
from tests.fuzz.targets import Form

_Request = EXACT["Request"]
_SPECS = {
    spec.name: spec
    for spec in [
        TensorSpec("x", np.dtype("float32"), (OPEN, 2), alias="rows"),
        TensorSpec("ids", np.dtype("int64"), (OPEN, 1), has_lod=True, optional=True),
        TensorSpec("text", STRING, (OPEN,), declared_shape=(1,), optional=True),
        TensorSpec("raw", np.dtype("uint8"), (OPEN, 2), declared_shape=(2,), optional=True),
        TensorSpec("small", np.dtype("int16"), None, optional=True),
        TensorSpec("odd", np.dtype("uint64"), (), optional=True),
        TensorSpec("wave", np.dtype("complex64"), (1,), optional=True),
        TensorSpec("half", np.dtype("float16"), None, declared_dtype=np.dtype("f"), optional=True),
    ]
}
_BINDING = Binding("model", Signature(tuple(_SPECS.values()), tuple(_SPECS.values())))
NAMES = [
    *_SPECS,
    *_Request.DESCRIPTOR.fields_by_name,
    *EXACT["Tensor"].DESCRIPTOR.fields_by_name,
    *("rows", "NaN", "7"),
]
_X = {"name": "x", "elem_type": 1, "shape": [1, 2], "float_data": [1.5, 2.5]}
_OTHERS = [
    {"name": "ids", "shape": [3, 1], "int64_data": [1, 2, 3], "lod": [0, 2, 0, 1, 3]},
    {"name": "text", "elem_type": 20, "shape": [1], "data": [b"a", b"b"]},
    {"name": "raw", "elem_type": 7, "shape": [2], "tensor_content": b"abcd"},
    {"alias_name": "small", "shape": [-1, 2], "int_data": [1, -2]},
    {"name": "odd", "int64_data": [5]},
    {"name": "wave", "complex64_data": [1, 2]},
    {"name": "half", "shape": [1], "float_data": [0.5]},
]
_REQUESTS = [
    {"tensor": [_X], "fetch_var_names": ["rows"], "log_id": 7},
    *({"tensor": [_X, other]} for other in _OTHERS),
]


def _decoder(codec):
    def decode(body):
        envelope = codec.decode_request(body)
        fetches = _BINDING.fetches(envelope.fetch)
        inputs = _BINDING.inputs(envelope.tensors)
        for name, spec in _SPECS.items():
            if (values := inputs.get(name)) is not None:
                assert values.dtype == spec.dtype and values.size
                pairs = zip(spec.shape or (), values.shape, strict=spec.shape is not None)
                assert all(wanted in (OPEN, size) for wanted, size in pairs)
        echoed = tuple(fetch for fetch in fetches if fetch.spec.name in inputs)
        codec.encode_reply(ReplySpec(echoed, "", 0, envelope.log_id).reply(inputs, []))
        return inputs

    return decode


def _spelt(raw):
    return (raw if len(raw) == 1 else base64.b64encode(raw)).decode()


_JSON = [json.dumps(each, default=_spelt).encode() for each in _REQUESTS]
_PROTOBUF = [_Request(**each).SerializeToString() for each in _REQUESTS]
_PROTOBUF.append(b"\x0a\x0a\x15\0\0\x80\x3f\x15\0\0\0\x40")  # Each float tagged, as in proto2.
FORMS = [
    Form(against_templates(_decoder(json_codec), _JSON), _JSON, reshaping_json(NAMES)),
    Form(
        against_templates(_decoder(proto_codec), _PROTOBUF),
        _PROTOBUF,
        reshaping_protobuf(_Request, NAMES),
    ),
]
