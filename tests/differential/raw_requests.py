"""Sends an inference request, right or wrong, in each encoding. The request is a JSON document."""

import json

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.utils import triton_to_np_dtype

from tests.differential.peer import Answer, Tensor

ENCODINGS = ("json", "binary", "raw", "typed")
"""The first two are HTTP's, and the others gRPC's."""
_CONTENTS_OF = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP64", "BYTES")},
}
_FIELD_OF = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def send(peer, encoding, document, model, version=""):
    if encoding in ("raw", "typed"):
        return peer.send(message_of(document, model, version, encoding))
    path = f"/v2/models/{model}{f'/versions/{version}' * bool(version)}/infer"
    return post(peer, path, *(binary_of(document) if encoding == "binary" else [dumps(document)]))


def dumps(document):
    return json.dumps(document).encode()


def bytes_of(tensor):
    if tensor["datatype"] == "BYTES":
        texts = [each.encode() for each in tensor["data"]]
        return b"".join(len(each).to_bytes(4, "little") + each for each in texts)
    return np.array(tensor["data"], triton_to_np_dtype(tensor["datatype"]) or "f").tobytes()


def binary_of(document):
    """The body and its headers."""
    raws, inputs = list(map(bytes_of, document["inputs"])), []
    for tensor, raw in zip(document["inputs"], raws, strict=True):
        described = {key: value for key, value in tensor.items() if key != "data"}
        inputs.append(described | {"parameters": {"binary_data_size": len(raw)}})
    header = dumps(document | {"inputs": inputs})
    return header + b"".join(raws), {"Inference-Header-Content-Length": str(len(header))}


def message_of(document, model, version="", encoding="raw"):
    request = ModelInferRequest(model_name=model, model_version=version, id=document.get("id", ""))
    _set_parameters(request, document)
    for each in document["inputs"]:
        tensor = request.inputs.add(**{key: each[key] for key in ("name", "datatype", "shape")})
        if encoding == "raw":
            request.raw_input_contents.append(bytes_of(each))
        else:
            values = [v.encode() if type(v) is str else v for v in each["data"]]
            field = _CONTENTS_OF.get(each["datatype"], "fp32_contents")
            getattr(tensor.contents, field).extend(values)
    for each in document.get("outputs", ()):
        _set_parameters(request.outputs.add(name=each["name"]), each)
    return request


def _set_parameters(owner, document):
    for name, value in document.get("parameters", {}).items():
        is_unsigned = type(value) is int and value >= 1 << 63
        field = "uint64_param" if is_unsigned else _FIELD_OF[type(value)]
        setattr(owner.parameters[name], field, value)


def post(peer, path, body, headers=None):
    status, reply = peer.server.request("POST", path, body, headers)
    if status != 200:
        return Answer(str(status), message=reply.decode(errors="replace"))
    _, end = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
    document, binary, outputs = json.loads(reply[:end]), reply[end:], {}
    for each in document.pop("outputs", ()):
        if (size := each.get("parameters", {}).get("binary_data_size")) is None:
            # One number has many spellings, so it is compared in its own type.
            values = repr(np.array(each["data"], triton_to_np_dtype(each["datatype"])).tolist())
        else:
            values, binary = binary[:size], binary[size:]
        outputs[each["name"]] = Tensor(each["datatype"], tuple(each["shape"]), values, values)
    return Answer(outputs=outputs, value=document)
