"""Requests for the `requests` family: right ones, and the changes that make them odd or wrong."""

import math

import numpy as np
from tritonclient.utils import triton_to_np_dtype

TYPES = ("BOOL", "BYTES", "FP16", "FP32", "FP64")
TYPES += tuple(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))


def tensor_of(rng, name, datatype, shape):
    """No two numbers are alike, so that the order of classes is fixed."""
    count = math.prod(shape)
    if datatype == "BYTES":
        data = rng.choices(["", "a", "汉字", 'q"\\\n', "x" * 300], k=count)
    elif datatype == "BOOL":
        data = rng.choices([True, False], k=count)
    elif datatype.startswith("FP"):
        data = [each / 8 for each in rng.sample(range(-900, 900), count)]
    else:
        limits = np.iinfo(triton_to_np_dtype(datatype))
        data = rng.sample([int(limits.min), int(limits.max), *range(1, count + 1)], count)
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def _input(**fields):
    return lambda document: document["inputs"][0].update(fields)


def _top(**fields):
    return lambda document: document.update(fields)


def _without(key):
    return lambda document: document["inputs"][0].pop(key)


def _added(name, datatype, shape, data):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "data": data}
    return lambda document: document["inputs"].append(tensor)


def _parameters(**given):
    return _top(parameters=given)


def _output(name="x_out", **given):
    return _top(outputs=[{"name": name, "parameters": given}])


# Each changes a right request, in which `x` is FP32 [2, 3]. The model takes up to 4 rows, and an
# optional `w`, which is INT32 [rows, any].
IN_EVERY_ENCODING = {
    "no inputs": _top(inputs=[]),
    "unknown input": _added("other", "FP32", [2, 1], [1, 2]),
    "name in another case": _input(name="X"),
    "empty name": _input(name=""),
    "input twice": _added("x", "FP32", [2, 3], [1] * 6),
    "only the optional input": _input(name="w", datatype="INT32", data=[1] * 6),
    "optional input": _added("w", "INT32", [2, 1], [1, 2]),
    "optional input is empty": _added("w", "INT32", [2, 0], []),
    "rows differ": _added("w", "INT32", [1, 2], [1, 2]),
    "other type": _input(datatype="FP64"),
    "unknown type": _input(datatype="FLOAT"),
    "type in lower case": _input(datatype="fp32"),
    "no batch axis": _input(shape=[3], data=[1, 2, 3]),
    "no axes": _input(shape=[], data=[1]),
    "further axis": _input(shape=[2, 3, 1]),
    "other width": _input(shape=[3, 2]),
    "most rows": _input(shape=[4, 3], data=[1] * 12),
    "too many rows": _input(shape=[5, 3], data=[1] * 15),
    "no rows": _input(shape=[0, 3], data=[]),
    "open axis": _input(shape=[-1, 3]),
    "too few values": _input(data=[1] * 5),
    "too many values": _input(data=[1] * 7),
    "no values": _input(data=[]),
    "not finite": _input(data=[math.nan, math.inf, -math.inf, -0.0, 1e-40, 3e38]),
    "empty id": _top(id=""),
    "id": _top(id="请求 1"),
    "no outputs": _top(outputs=[]),
    "unknown output": _top(outputs=[{"name": "other"}]),
    "output with no name": _top(outputs=[{"name": ""}]),
    "output twice": _top(outputs=[{"name": "x_out"}] * 2),
    "output that is not given": _top(outputs=[{"name": "w_out"}, {"name": "x_out"}]),
    "output's own parameter": _output(mine=1),
    "no classes": _output(classification=0),
    "too many classes": _output(classification=9),
    "negative classes": _output(classification=-1),
    "classes as text": _output(classification="2"),
    "binary output": _output(binary_data=True),
    "binary output as a number": _output(binary_data=1),
    "unknown region": _output(shared_memory_region="none", shared_memory_byte_size=24),
    "all outputs binary": _parameters(binary_data_output=True),
    "all outputs binary as text": _parameters(binary_data_output="true"),
    "all outputs binary, and one named": _top(
        parameters={"binary_data_output": True}, outputs=[{"name": "x_out"}]
    ),
    "own parameters": _parameters(flag=False, count=-3, share=0.25, text="汉字", none=""),
    "large parameter": _parameters(count=2**63 - 1),
    "unsigned parameter": _parameters(count=2**63),
    "reserved parameter": _parameters(triton_mine=True),
    "parameter named headers": _parameters(headers="a"),
    "priority": _parameters(priority=3),
    "largest priority": _parameters(priority=2**64 - 1),
    "negative priority": _parameters(priority=-1),
    "priority as text": _parameters(priority="1"),
    "timeout": _parameters(timeout=10**8),
    "negative timeout": _parameters(timeout=-1),
    "timeout as a fraction": _parameters(timeout=1e8),
    "sequence that is not needed": _parameters(sequence_id=5, sequence_start=True),
    "flags with no sequence": _parameters(sequence_start=True, sequence_end=True),
    "negative sequence": _parameters(sequence_id=-5),
    "sequence as a fraction": _parameters(sequence_id=1.5),
    "start as a number": _parameters(sequence_id=5, sequence_start=1),
    "long sequence id": _parameters(sequence_id="s" * 129),
}
IN_JSON = {
    **{f"no {key}": _without(key) for key in ("name", "datatype", "shape", "data")},
    **{f"null {key}": _top(**{key: None}) for key in ("id", "inputs", "outputs", "parameters")},
    "nested values": _input(data=[[1, 2, 3], [4, 5, 6]]),
    "unevenly nested values": _input(data=[[1, 2], [3, 4, 5, 6]]),
    "partly nested values": _input(data=[1, [2, 3], [[4], 5], 6]),
    "values as text": _input(data=["1"] * 6),
    "values as truths": _input(data=[True] * 6),
    "null values": _input(data=[None] * 6),
    "values past the type": _input(data=[1e39] * 6),
    "one bare value": _input(data=1),
    "shape as fractions": _input(shape=[2.0, 3.0]),
    "shape as text": _input(shape="2,3"),
    "fractions for whole numbers": _added("w", "INT32", [2, 1], [1.5, 2]),
    "round fractions for whole numbers": _added("w", "INT32", [2, 1], [1.0, 2.0]),
    "whole numbers past the type": _added("w", "INT32", [2, 1], [2**31, 1]),
    "empty input with no data": _top(
        inputs=[
            {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]},
            {"name": "w", "datatype": "INT32", "shape": [1, 0]},
        ]
    ),
    "id as a number": _top(id=7),
    "inputs as an object": _top(inputs={}),
    "outputs as names": _top(outputs=["x_out"]),
    "unknown key": _top(mine=[1]),
    "input's unknown key": _input(mine=1),
    "input's own parameter": _input(parameters={"mine": 1}),
    "data and a binary size": _input(parameters={"binary_data_size": 24}),
    "parameters as a list": _top(parameters=[1]),
    "list as a parameter": _parameters(stop=["a"]),
    "object as a parameter": _parameters(more={"a": 1}),
    "null as a parameter": _parameters(seed=None),
}
