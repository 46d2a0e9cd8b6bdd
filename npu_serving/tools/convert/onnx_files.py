"""Reads and writes ONNX files of any size."""

from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, TensorProto

from npu_serving.compiler import onnx_nodes
from npu_serving.tools.convert.staging import data_file

LARGEST_INLINE = (2 << 30) - (64 << 20)
"""Protobuf holds 2 GiB, and the graph needs some of that."""
_PAGE = 4096


def load_graph(path: Path) -> ModelProto:
    """With the weights that are inside the file."""
    return onnx.load(path, "protobuf", load_external_data=False)


def load_weights(model: ModelProto, folder: Path) -> None:
    """Unlike onnx's own loader, it follows the links that a hub's cache is made of."""
    for tensor in onnx_nodes.all_tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            with (folder / place["location"]).open("rb") as file:
                file.seek(int(place.get("offset", 0)))
                tensor.raw_data = file.read(int(place.get("length", -1)))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def is_large(model: ModelProto) -> bool:
    tensors = onnx_nodes.all_tensors(model.graph)
    return sum(len(tensor.raw_data) for tensor in tensors) > LARGEST_INLINE


def save(model: ModelProto, path: Path) -> None:
    """A large model's weights go beside it, and `model` is left without them."""
    data_file(path).unlink(missing_ok=True)
    if is_large(model):
        _move_weights(model, data_file(path))
    onnx.save(model, path, "protobuf")


def hoist_constants(graph: GraphProto) -> None:
    """Paddle's converter gives weights as Constant nodes, and other tools want initializers."""
    outputs = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        is_tensor = node.op_type == "Constant" and node.attribute[0].HasField("t")
        if is_tensor and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def unlist_weights(model: ModelProto) -> None:
    """Old exporters list weights among the inputs, where nothing may change their type."""
    weights, inputs = {tensor.name for tensor in model.graph.initializer}, model.graph.input
    for index in reversed(range(len(inputs))):
        if inputs[index].name in weights:
            del inputs[index]
    model.ir_version = max(model.ir_version, 4)


def _move_weights(model: ModelProto, path: Path) -> None:
    with path.open("wb") as file:
        for tensor in onnx_nodes.all_tensors(model.graph):
            if len(values := tensor.raw_data) >= _PAGE:
                offset = file.seek(-(-file.tell() // _PAGE) * _PAGE)
                place = {"location": path.name, "offset": offset, "length": file.write(values)}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = TensorProto.EXTERNAL
                tensor.ClearField("raw_data")
