"""Reading an ONNX graph: its nodes, and which of its tensors depend on the inputs' values."""

import copy
from math import prod

import onnx
from onnx import helper

_LARGE = 1024
_SHAPE_BY_RESULT = ("NonZero", "Unique", "Compress")
_SHAPE_BY_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "OneHot", "Split"), (1,)),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    "ConstantOfShape": (0,),
    "Resize": (2, 3),
}


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph):
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph):
    return [node for each in all_graphs(graph) for node in each.node]


def attributes_of(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_attribute(node, name, value):
    for attribute in [each for each in node.attribute if each.name == name]:
        node.attribute.remove(attribute)
    node.attribute.append(helper.make_attribute(name, value))


def replace_nodes(graph, nodes):
    copies = helper.make_graph(nodes, "", [], []).node
    del graph.node[:]
    graph.node.extend(copies)


def shape_of(value):
    """-1 for an open axis; None if even the rank is unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return [max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in dims]


def set_shape(value, shape):
    sizes = [f"{value.name}.{axis}" if n < 0 else n for axis, n in enumerate(shape)]
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))


def normalise(graph):
    """Make every constant an initializer, and drop the shapes that the exporter assumed."""
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[place]
    constants = {tensor.name for tensor in graph.initializer}
    for place in reversed(range(len(graph.input))):
        if graph.input[place].name in constants:
            del graph.input[place]
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")


def is_large(tensor):
    return prod(tensor.dims) > _LARGE


def skeleton(model):
    """The model with its large weights made inputs, which is quick to copy and to analyse."""
    graph = model.graph
    weights = [t for t in graph.initializer if is_large(t)]
    inputs = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights]
    small = [t for t in graph.initializer if not is_large(t)]
    bare = helper.make_graph(graph.node, "skeleton", [*graph.input, *inputs], graph.output, small)
    return helper.make_model(bare, opset_imports=model.opset_import, ir_version=model.ir_version)


def with_shapes(model, shapes):
    model = copy.deepcopy(model)
    for value in model.graph.input:
        if value.name in shapes:
            set_shape(value, shapes[value.name])
    return model


def inferred_values(model):
    """The type and shape of each tensor, by name, as far as inference finds them."""
    values = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(skeleton(model)).graph):
        values |= {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            values[tensor.name] = value
    return values


def live_tensors(graph, outer=frozenset()):
    """Those that a compiler cannot fold, even when it knows every input's shape."""
    live = {*outer, *(value.name for value in graph.input)}
    for node in graph.node:
        for inner in subgraphs(node):
            live |= live_tensors(inner, live)
        is_fed = subgraphs(node) or live.intersection(node.input)
        if is_fed and node.op_type not in ("Shape", "Size"):
            live.update(filter(None, node.output))
    return live


def data_dependent_operator(graph):
    """The first operator whose output's shape depends on the inputs' values, if there is one."""
    live = live_tensors(graph)
    for node in all_nodes(graph):
        places = (
            (0,) if node.op_type in _SHAPE_BY_RESULT else _SHAPE_BY_INPUTS.get(node.op_type, ())
        )
        if any(name in live for place, name in enumerate(node.input) if place in places):
            return node.op_type
    return None
