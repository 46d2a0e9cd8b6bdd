"""A pipeline's requests, as far as the dict that its first op gets."""

import warnings
from io import BytesIO

import numpy as np
from google.protobuf import json_format

from npu_serving.pipeline.ends import unpack_query
from npu_serving.protocols.pipeline.codec import query_from_json, query_from_protobuf
from npu_serving.protocols.pipeline.messages import Request, Tensor
from npu_serving.protocols.pipeline.tensors import read_npy, write_tensor
from tests.fuzz.mutations import reshaping_json, reshaping_protobuf
from tests.fuzz.oracles import CALLERS_FAULT, unless_refused
from tests.fuzz.targets import Form

NAMES = [*Request.DESCRIPTOR.fields_by_name, *Tensor.DESCRIPTOR.fields_by_name, "x"]
_VALUES = ["text", np.ones((2, 1), "f"), np.arange(2, dtype="i1"), np.ones((1, 2), "u4").T]


def _unpacked(query):
    """A worker's contract is ValueError, as for users' own ops."""
    try:
        return query is not None and unpack_query(query) is not None
    except ValueError as error:
        assert str(error).startswith(("tensor ", "the request has ")), error
        return False


def _check_json(body):
    return _unpacked(unless_refused(CALLERS_FAULT, query_from_json, body, "name", "method"))


def _check_protobuf(body):
    return _unpacked(unless_refused(CALLERS_FAULT, query_from_protobuf, body))


def _check_npy(data):
    """What we accept, NumPy's own loader reads alike."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of headers that Python 2 wrote.
        try:
            ours = unless_refused(CALLERS_FAULT, read_npy, data)
        except ValueError:
            return False
        if ours is not None:
            theirs = np.load(BytesIO(data))
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.dtype.names or ours.tobytes() == theirs.tobytes()
    return ours is not None


def _reshape_npy(data, random):
    descr = random.choice(["<f4", "|u1", ">i2", "<U1", "|S0", ("<i2", (2,)), [("a", "<i2")], "O"])
    shape = tuple(random.choices([0, 1, 1, 2, -1, True, 2**62], k=random.choice([0, 1, 2, 3, 70])))
    header = repr({"descr": descr, "fortran_order": random.random() < 0.5, "shape": shape})
    body = random.randbytes(random.choice([0, 2, 4, 8]))
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + body


def _request(value):
    request = Request(key=["k"], value=["v"], logid=3)
    write_tensor(request.tensors.add(name="x", lod=[0, 2]), value)
    return request


_REQUESTS = [Request(key=["k"], value=["v"]), *map(_request, _VALUES)]
FORMS = [
    Form(
        _check_json,
        [json_format.MessageToJson(each, True, True, None).encode() for each in _REQUESTS],
        reshaping_json(NAMES),
    ),
    Form(
        _check_protobuf,
        [each.SerializeToString() for each in _REQUESTS],
        reshaping_protobuf(Request, NAMES),
    ),
    Form(_check_npy, [_REQUESTS[-1].tensors[0].byte_data], _reshape_npy),
]
