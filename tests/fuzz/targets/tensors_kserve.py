"""KServe's requests: JSON, JSON with bytes after it, a bare tensor, `/generate` and gRPC."""

import json
from dataclasses import astuple
from functools import partial
from types import SimpleNamespace

from google.protobuf import text_format

from npu_serving.formats.triton.schema import new_config
from npu_serving.models.contract import Contract
from npu_serving.protocols.kserve import generate, grpc_codec, http_codec
from npu_serving.protocols.kserve.messages import message, parse
from npu_serving.protocols.kserve.shared_memory import Regions
from tests.fuzz.mutations import reshaping_json, reshaping_protobuf
from tests.fuzz.oracles import CALLERS_FAULT, described, unless_refused
from tests.fuzz.request_templates import against_templates
from tests.fuzz.targets import Form

_Request = message("ModelInferRequest")
_REGIONS = Regions(is_allowed=False, largest_span=0)
_TYPES = ("FP32", "FP16", "BF16", "FP64", "INT8", "INT64", "UINT16", "UINT64", "BOOL", "BYTES")
NAMES = [
    *_TYPES,
    *("inputs", "outputs", "parameters", "id", "name", "datatype", "shape", "data", "x", "text"),
    *("binary_data_size", "binary_data", "binary_data_output", "classification", "priority"),
    *("timeout", "sequence_id", "sequence_start", "shared_memory_region", "sampling_parameters"),
]


def _served(*inputs, language=None):
    listed = "".join(
        f'input {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} optional: true }}'
        for name, kind, dims in inputs
    )
    config = text_format.Parse(f"max_batch_size: 4 {listed}", new_config())
    kind = SimpleNamespace(generates_text=bool(language))
    contract = Contract(config, True, ())
    return SimpleNamespace(name="m", version="1", labels_of={}.get, contract=contract, kind=kind)


_NUMBERS, _TEXT = ("x", "FP32", [-1, 2]), ("text", "STRING", [1])
_MODEL = _served(_NUMBERS)


def _echoed(encode, ask):
    """The inputs are answered as outputs, and held to a model's contract."""
    unless_refused(CALLERS_FAULT, encode, _MODEL, ask, ask.inputs)
    unless_refused(CALLERS_FAULT, _MODEL.contract.layout_of, ask.inputs)
    return ask.inputs


def _from_json(body):
    return _echoed(http_codec.encode, http_codec.decode(body, None, _MODEL.contract, _REGIONS))


def _from_binary(data):
    """The JSON ends at the first line break. Its second reading is from the known headers."""
    length = b"%d" % (data.find(b"\n") + 1 or len(data))
    first, second = (http_codec.decode(data, length, _MODEL.contract, _REGIONS) for _ in range(2))
    assert described(first.inputs) == described(second.inputs)
    assert (astuple(first.options), first.wanted) == (astuple(second.options), second.wanted)
    return _echoed(http_codec.encode, first)


def _from_bare(body):
    return http_codec.decode(body, b"0", _MODEL.contract, _REGIONS).inputs


def _reshape_header(data, random):
    header, _, binary = data.partition(b"\n")
    return reshaping_json(NAMES)(header, random) + b"\n" + binary


def _from_grpc(body):
    return _echoed(grpc_codec.encoded, grpc_codec.decode(parse(_Request.__name__, body), _REGIONS))


def _check_generate(served, body):
    if ask := unless_refused(CALLERS_FAULT, generate.decode, body, served, False):
        _echoed(generate.encode, ask)
    return ask


_X = {"name": "x", "datatype": "FP32", "shape": [1, 1, 2]}
_OPTIONS = {"id": "a", "outputs": [{"name": "x", "parameters": {"classification": 2}}]}
_JSON = [
    json.dumps(document).encode()
    for document in [
        {"inputs": [{**_X, "data": [[[1.5, 2.5]]]}], **_OPTIONS, "parameters": {"priority": 1}},
        *({"inputs": [{**_X, "datatype": kind, "data": [1, 0]}]} for kind in _TYPES[:-1]),
        {"inputs": [{**_X, "datatype": "BYTES", "data": ["a", "é"]}]},
    ]
]
_RAWS = {"FP32": b"abcdefgh", "BF16": b"abcd", "BOOL": b"\0\2", "BYTES": b"\1\0\0\0a\0\0\0\0"}
_BARE = [b"eight..."]
_BINARY = [
    b"%b\n%b" % (json.dumps({"inputs": [tensor]}).encode(), raw)
    for kind, raw in _RAWS.items()
    for tensor in [{**_X, "datatype": kind, "parameters": {"binary_data_size": len(raw)}}]
]
_CONTENTS = {"FP32": "fp32", "INT8": "int", "UINT16": "uint", "BOOL": "bool", "UINT64": "uint64"}
_GRPC = [
    request.SerializeToString()
    for request in [
        *(
            _Request(inputs=[{**_X, "datatype": kind}], raw_input_contents=[raw])
            for kind, raw in _RAWS.items()
        ),
        *(
            _Request(
                inputs=[{**_X, "datatype": kind, "contents": {f"{field}_contents": [1, 0]}}],
                outputs=[{"name": "x", "parameters": {"classification": {"int64_param": 1}}}],
                parameters={"sequence_id": {"string_param": "a"}},
            )
            for kind, field in _CONTENTS.items()
        ),
    ]
]
_LANGUAGE = _served(_TEXT, ("sampling_parameters", "STRING", [1]), language=True)
FORMS = [
    Form(against_templates(_from_json, _JSON), _JSON, reshaping_json(NAMES)),
    Form(against_templates(_from_binary, _BINARY), _BINARY, _reshape_header),
    Form(against_templates(_from_bare, _BARE), _BARE),
    Form(against_templates(_from_grpc, _GRPC), _GRPC, reshaping_protobuf(_Request, NAMES)),
    Form(
        partial(_check_generate, _served(_NUMBERS, _TEXT)),
        [b'{"x": [1, 2, 3, 4], "text": {"a": 1}, "id": "a", "parameters": {"timeout": 5}}'],
        reshaping_json(NAMES),
    ),
    Form(
        partial(_check_generate, _LANGUAGE),
        [b'{"text": "a", "stop": ["b"], "sampling_parameters": "{\\"top_k\\": 1}"}'],
        reshaping_json(NAMES),
    ),
]
