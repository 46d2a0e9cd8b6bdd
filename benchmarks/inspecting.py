"""`npu-serving inspect` on models of 2 GB, which it must describe without loading."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.rounds import RunLength

_WIDTH, _LAYERS = 1024, 508
_MATRIX_BYTES = 4 * _WIDTH * _WIDTH
# With these, the graph has as many nodes as a large transformer's export.
_STEPS = ("Relu", "Neg", "Abs", "Sqrt", "Tanh", "Erf", "Sigmoid")
_MODEL_GRAPH, _GRAPH_INITIALIZER = 7, 5
# A child's peak counts the memory of the process that forked it, so a small one does the forking.
_TIMER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - started, peak * 1024)
"""


def measure(run_length: RunLength) -> None:
    size = _LAYERS * _MATRIX_BYTES
    print(f"\ninspect, {size / 1e9:.2f} GB of weights, {_LAYERS * (len(_STEPS) + 1):,} nodes")
    print(f"  {'':32}{'seconds':>12}{'peak MB':>10}")
    for name, write in (("weights inline", _write_inline), ("external data", _write_external)):
        with tempfile.TemporaryDirectory(prefix="inspecting-") as folder:
            path = Path(folder, "model.onnx")
            write(path)
            seconds, peaks = zip(
                *(_inspect(path, size) for _ in range(run_length.rounds)), strict=True
            )
        print(f"  {name:32}{median(seconds):12.2f}{max(peaks) / 1e6:10.0f}", flush=True)


def _inspect(path: Path, size: int) -> tuple[float, float]:
    command = [sys.executable, "-m", "npu_serving", "inspect", str(path), "--json"]
    output = subprocess.check_output([sys.executable, "-c", _TIMER, *command], text=True)
    document, _, figures = output.rstrip().rpartition("\n")
    assert json.loads(document)["weights"]["bytes"] == size
    seconds, peak = map(float, figures.split())
    return seconds, peak


def _write_inline(path: Path) -> None:
    """A matrix at a time, so that writing the file does not take gigabytes either."""
    model, values = _model(), _values()
    graph = model.graph.SerializeToString()
    model.ClearField("graph")

    def initializer(layer: int) -> bytes:
        tensor = _matrix(layer, raw_data=values).SerializeToString()
        return _field_head(_GRAPH_INITIALIZER, len(tensor)) + tensor

    with path.open("wb") as file:
        file.write(model.SerializeToString())
        file.write(_field_head(_MODEL_GRAPH, len(graph) + _LAYERS * len(initializer(0))) + graph)
        file.writelines(map(initializer, range(_LAYERS)))
    assert path.stat().st_size < 1 << 31


def _write_external(path: Path) -> None:
    model, values = _model(), _values()
    with path.with_suffix(".data").open("wb") as file:
        for layer in range(_LAYERS):
            place = {"location": "model.data", "offset": file.tell(), "length": len(values)}
            entries = [{"key": key, "value": str(value)} for key, value in place.items()]
            tensor = _matrix(layer, data_location=TensorProto.EXTERNAL, external_data=entries)
            model.graph.initializer.append(tensor)
            file.write(values)
    path.write_bytes(model.SerializeToString())


def _model() -> onnx.ModelProto:
    nodes, value = [], "x"
    for layer in range(_LAYERS):
        for kind in ("MatMul", *_STEPS):
            name, inputs = f"/layer.{layer}/{kind}", [value]
            inputs += [_matrix(layer).name] * (kind == "MatMul")
            value = f"{name}_output"
            nodes.append(helper.make_node(kind, inputs, [value], name))
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", _WIDTH])
        for name in ("x", value)
    )
    graph = helper.make_graph(nodes, "large", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def _matrix(layer: int, **fields: object) -> TensorProto:
    name = f"weight.{layer:03}"  # Of one length, so that every initializer is.
    return TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[_WIDTH] * 2, **fields)


def _values() -> bytes:
    return np.random.default_rng(0).random((_WIDTH, _WIDTH), np.float32).tobytes()


def _field_head(number: int, length: int) -> bytes:
    groups = [length >> 7 * at & 0x7F for at in range(math.ceil(length.bit_length() / 7))]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])
