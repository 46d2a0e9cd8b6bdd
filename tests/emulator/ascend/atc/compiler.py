"""From flags and an ONNX file to the description and the graph of an .om."""

import hashlib
from pathlib import Path

import onnx
from onnx import TensorProto

from . import graphs, ports
from .errors import AtcError, bad_value
from .flags import precision_mode
from .inference import ShapeFinder
from .kernels import check_kernels, fix_the_size_of_nms
from .parser import check_external_data, parse
from .precision import apply_precision, cast
from .shapes import OPEN, plan_shapes

_WORK_PER_TENSOR_BYTE = 8
_OUTPUT_TYPES = {
    "FP32": TensorProto.FLOAT,
    "FP16": TensorProto.FLOAT16,
    "UINT8": TensorProto.UINT8,
    "INT8": TensorProto.INT8,
}


def compile_model(flags, version, faults):
    """The description, the graph, and a name for each kernel that it needs."""
    model, soc, mode = _read(flags["model"]), flags["soc_version"], precision_mode(flags)
    graph = model.graph
    plan = plan_shapes(flags, {value.name: graphs.shape_of(value) for value in graph.input})
    check_external_data(flags["model"], version)
    parse(model, version)
    kept = _kept(flags, graph)
    graphs.normalise(graph)
    for value in graph.input:
        graphs.set_shape(value, plan.declared(value.name))
    _check_faults(graph, plan.mechanism, soc, faults)
    if mode == faults.get("mode"):
        raise AtcError("EZ3002", "An operator has no kernel for this precision mode.")
    if (data_dependent := graphs.data_dependent_operator(graph)) or faults.get("drop_gears"):
        plan = _without_gears(plan)
    check_kernels(model, soc, mode, is_dynamic=bool(data_dependent) or not plan.gears)
    kernels = _kernel_names(graph, plan, mode)
    fix_the_size_of_nms(model)
    output_names = ports.output_names(graph, plan)
    output_shapes = _output_shapes(model, plan, data_dependent)
    apply_precision(model, flags, mode, kept)
    _retype(graph, flags)
    description = ports.describe(graph, flags, plan, output_names, output_shapes)
    content = model.SerializeToString()
    tensor_bytes = sum(port["bytes"] for port in description["inputs"] + description["outputs"])
    description |= {
        "soc": soc,
        "is_virtual": flags.get("virtual_type") == "1",
        "has_open_outputs": description["has_open_outputs"] or bool(data_dependent),
        "weight_bytes": len(content),
        "work_bytes": _WORK_PER_TENSOR_BYTE * tensor_bytes,
    }
    digest = hashlib.sha1(content)
    digest.update(repr(description["inputs"]).encode())
    return {**description, "digest": digest.hexdigest()}, content, kernels


def _check_faults(graph, mechanism, soc, faults):
    # The 310B has no shape ranges (ge, atc_tools/CLI_options/--input_shape.md).
    if mechanism == "range" and (faults.get("ranges") or "310B" in soc):
        raise AtcError("E19999", f"Inner Error! A shape range is not supported on {soc}.")
    if mechanism not in ("range", "static") and faults.get("gears"):
        raise AtcError("E19999", "Inner Error! Failed to process the multi-batch graph.")
    for node in graphs.all_nodes(graph):
        if node.op_type in faults.get("operators", ()):
            text = f"No supported Ops kernel and engine are found for [{node.name}]"
            raise AtcError("EZ3003", f"{text}, optype [{node.op_type}].")


def _without_gears(plan):
    """Gears are not refused where a shape depends on data. The model becomes a dynamic one.

    See github.com/hicann/ge, compiler/graph/partition/dynamic_shape_partition.cc, and the file
    that github.com/AISBench/benchmark/issues/422 got.
    """
    return plan if plan.mechanism == "static" else plan._replace(mechanism="range", gears=[])


def _kernel_names(graph, plan, mode):
    """Coarser than the real ones, which go by each node's own shapes and attributes."""
    operators = {node.op_type for node in graphs.all_nodes(graph)}
    gears = [hashlib.sha1(f"{shapes}{mode}".encode()).hexdigest() for _, shapes in plan.gears]
    return [f"te_{kind.lower()}_{gear}" for gear in gears or ["dynamic"] for kind in operators]


def _read(path):
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # From the file system, protobuf or ONNX itself.
        raise AtcError("E10041", f"Failed to load the model from [{path}]: {error}") from None
    if not model.graph.output:
        raise AtcError("E10041", f"Failed to load the model from [{path}]: it has no graph.")
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    # ONNX may write a newer version than ONNX Runtime reads; these opsets need nothing of it.
    model.ir_version = 8
    return model


def _kept(flags, graph):
    """--keep_dtype: a file with a node's name, or OpType::TYPE, on each line."""
    if "keep_dtype" not in flags:
        return set()
    try:
        lines = set(filter(None, map(str.strip, Path(flags["keep_dtype"]).read_text().split("\n"))))
    except OSError as error:
        raise bad_value("keep_dtype", flags["keep_dtype"], f"{error.strerror}.") from None
    nodes = [(node.name, f"OpType::{node.op_type}") for node in graphs.all_nodes(graph)]
    for line in lines.difference(*nodes):
        raise bad_value("keep_dtype", line, "it is no operator of the model.")
    return {node[0] for node in nodes if lines.intersection(node)}


def _output_shapes(model, plan, data_dependent):
    """For each gear, each output's shape. For a range: as declared, then at any top."""
    finder = ShapeFinder(model)
    finder.check_kernels()
    if plan.gears and not data_dependent:
        return [finder.exact(shapes) for _, shapes in plan.gears]
    declared = finder.symbolic({})
    top = {name: [most for _, most in bounds] for name, bounds in plan.bounds.items()}
    is_bounded = not data_dependent and all(OPEN not in shape for shape in top.values())
    return [declared, finder.exact(top)] if is_bounded else [declared]


def _retype(graph, flags):
    """--input_fp16_nodes and --output_type."""
    inputs = {value.name: value for value in graph.input}
    for name in filter(None, flags.get("input_fp16_nodes", "").split(";")):
        if name not in inputs or inputs[name].type.tensor_type.elem_type != TensorProto.FLOAT:
            raise bad_value("input_fp16_nodes", name, "it is no float input of the model.")
        for node in graphs.all_nodes(graph):
            node.input[:] = [f"{name}/widened" if each == name else each for each in node.input]
        graph.node.insert(0, cast(name, f"{name}/widened", TensorProto.FLOAT))
        inputs[name].type.tensor_type.elem_type = TensorProto.FLOAT16
    for value in graph.output if "output_type" in flags else ():
        if value.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16):
            wanted = value.type.tensor_type.elem_type = _OUTPUT_TYPES[flags["output_type"]]
            graph.node.append(cast(value.name, f"{value.name}/retyped", wanted))
            value.name += "/retyped"
