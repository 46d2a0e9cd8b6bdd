"""What each precision mode rounds. A value that is rounded to fp16 may overflow.

The modes are those of github.com/hicann/ge, docs/zh/user_guides/atc_tools/CLI_options:
--precision_mode.md, --op_precision_mode.md and --allow_hf32.md.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .errors import bad_value
from .graphs import all_graphs, inferred_values, is_large, live_tensors, replace_nodes
from .kernels import MATRIX_OPERATORS, has_fp32_matrix_unit, kernels_of

# Their other inputs are settings, which the compiler reads at full precision.
_ONLY_FIRST_INPUT = ("Resize",)
_HF32_BY_DEFAULT = {"Conv": "Conv2D", "ConvTranspose": "Conv2DTranspose"}
_SPLITTER = 2.0**12 + 1
"""Veltkamp's factor that leaves 11 bits after a float32's leading one."""


def apply_precision(model, flags, mode, kept):
    """`kept` names the nodes of --keep_dtype."""
    values, live = inferred_values(model), live_tensors(model.graph)
    floats = {n for n in values if values[n].type.tensor_type.elem_type == TensorProto.FLOAT}
    rounding = _rounding(flags, mode, kept)
    # Innermost first, since rewriting a graph copies the graphs inside it.
    for number, graph in reversed(list(enumerate(all_graphs(model.graph)))):
        _round_graph(graph, floats, live, f"/fp16.{number}", rounding)


def _rounding(flags, mode, kept):
    """A function that says what a node rounds: "all", "fp16 inputs", "hf32 inputs" or None."""
    soc = flags["soc_version"]
    kernels, exact = kernels_of(soc), _without_hf32(flags)

    def rounding(node):
        kernel = kernels.get(node.op_type)
        lacks_fp32 = kernel and "f" not in kernel.core_types and "h" in kernel.core_types
        if mode == "must_keep_origin_dtype" or node.name in kept:
            name = _HF32_BY_DEFAULT.get(node.op_type)
            if name and has_fp32_matrix_unit(soc) and name not in exact:
                return "hf32 inputs"
            # Where the AI CPU has no float32 kernel either, --keep_dtype cannot help.
            return "fp16 inputs" if lacks_fp32 and "f" not in kernel.cpu_types else None
        if node.op_type in MATRIX_OPERATORS:
            return "fp16 inputs" if mode == "force_fp32" else "all"
        return "all" if lacks_fp32 or mode not in ("force_fp32", "allow_fp32_to_fp16") else None

    return rounding


def _without_hf32(flags):
    if "op_precision_mode" not in flags:
        return set()
    try:
        lines = Path(flags["op_precision_mode"]).read_text().split()
    except OSError as error:
        raise bad_value("op_precision_mode", flags["op_precision_mode"], error.strerror) from None
    return {line.partition("=")[0] for line in lines if line.endswith("=enable_float_32_execution")}


def _round_graph(graph, floats, live, tag, rounding):
    exact = {name for node in graph.node if rounding(node) != "all" for name in node.input}
    nodes = _halve_weights(graph, tag, exact)
    rounded = {node.output[0]: node.output[0] for node in nodes}
    for number, node in enumerate(graph.node):
        how = rounding(node) if live.intersection(node.output) else None
        count = 1 if node.op_type in _ONLY_FIRST_INPUT else {"all": None, None: 0}.get(how, 2)
        for place, name in enumerate(node.input[: count if how else 0]):
            if name in floats and how == "hf32 inputs":
                node.input[place] = f"{name}{tag}/hf32.{number}.{place}"
                nodes += _to_hf32(name, node.input[place])
            elif name in floats:
                if name not in rounded:
                    rounded[name] = name + tag
                    nodes += _round_trip(name, name + tag)
                node.input[place] = rounded[name]
        nodes.append(node)
        for place, name in enumerate(node.output if how == "all" else ()):
            if name in floats:
                rounded[name], node.output[place] = name, f"{name}{tag}/exact"
                nodes += _round_trip(node.output[place], name)
    replace_nodes(graph, nodes)


def _to_hf32(source, target):
    factor = numpy_helper.from_array(np.array(_SPLITTER, np.float32))
    return [
        helper.make_node("Constant", [], [f"{target}/factor"], value=factor),
        helper.make_node("Mul", [source, f"{target}/factor"], [f"{target}/large"]),
        helper.make_node("Sub", [f"{target}/large", source], [f"{target}/rest"]),
        helper.make_node("Sub", [f"{target}/large", f"{target}/rest"], [target]),
    ]


def _halve_weights(graph, tag, exact):
    """Large weights are stored in fp16, so the file and its memory have a realistic size."""
    casts = []
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and is_large(tensor) and tensor.name not in exact:
            with np.errstate(over="ignore"):
                halves = numpy_helper.to_array(tensor).astype(np.float16)
            casts.append(cast(tensor.name + tag, tensor.name, TensorProto.FLOAT))
            tensor.CopyFrom(numpy_helper.from_array(halves, tensor.name + tag))
    return casts


def _round_trip(source, target):
    half = f"{target}/half"
    return [cast(source, half, TensorProto.FLOAT16), cast(half, target, TensorProto.FLOAT)]


def cast(source, target, element_type):
    return helper.make_node("Cast", [source], [target], to=element_type)
