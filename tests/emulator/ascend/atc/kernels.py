"""The kernels of each chip: the types and open shapes that they take, and how NMS differs."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .errors import AtcError, unsupported
from .graphs import all_graphs, all_nodes, inferred_values, live_tensors, replace_nodes, shape_of

MATRIX_OPERATORS = ("Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul")

_FAMILIES = (r"310", r"310B\d", r"310P\d", r"910(A|B|Pro.|PremiumA)", r"910(B\d|_).*")
_LETTERS = {
    getattr(TensorProto, name): letter
    for name, letter in zip(
        ("FLOAT16", "FLOAT", "DOUBLE", "INT8", "UINT8", "INT32", "INT64", "BOOL"),
        "hfdbuil?",
        strict=True,
    )
}
_MOST_BOXES_A_CLASS = 700


class Kernel(NamedTuple):
    name: str
    core_types: str
    takes_open_shapes: bool
    cpu_types: str


def has_fp32_matrix_unit(soc):
    return bool(re.fullmatch(f"Ascend{_FAMILIES[-1]}", soc))


def kernels_of(soc):
    column = next(n for n, family in enumerate(_FAMILIES) if re.fullmatch(f"Ascend{family}", soc))
    lines = Path(__file__).with_name("kernels.txt").read_text().splitlines()
    kernels = {}
    for operator, name, *chips, cpu in (line.split() for line in lines if line[0] != "#"):
        # tbe/impl/util/util_conv2d.py and its kin allow float32 only where the matrix unit has it.
        has_fp32 = operator not in MATRIX_OPERATORS or has_fp32_matrix_unit(soc)
        core = chips[column].replace("*", "hfbuil?" if has_fp32 else "hb")
        kernels[operator] = Kernel(name, core, "+" in core, cpu)
    return kernels


def check_kernels(model, soc, mode, is_dynamic):
    """`is_dynamic` says that shapes which inference leaves open stay so until a run."""
    kernels, values, live = kernels_of(soc), inferred_values(model), live_tensors(model.graph)
    for node in all_nodes(model.graph):
        if not live.intersection(node.output):
            continue  # It is folded on the host.
        _check_limits(node, mode)
        kernel, value = kernels.get(node.op_type), values.get(node.input[0])
        letter = value and _LETTERS.get(value.type.tensor_type.elem_type)
        if not (kernel and letter):
            continue
        on_core = letter in kernel.core_types or _may_convert(letter, mode) in kernel.core_types
        on_cpu = letter in kernel.cpu_types
        if not (on_core or on_cpu):
            raise _no_kernel(node, kernel, "the data type of its input is not supported")
        is_open = is_dynamic and min(shape_of(value) or [-1]) < 0
        if is_open and not (kernel.takes_open_shapes or on_cpu):
            raise _no_kernel(node, kernel, "it does not support dynamic shapes on this chip")


def _may_convert(letter, mode):
    """The other type that a node may run in (ge, atc_tools/CLI_options/--precision_mode.md)."""
    return {"h": "f", "f": "f" if mode == "must_keep_origin_dtype" else "h"}.get(letter, letter)


def _check_limits(node, mode):
    """EinsumPass turns two inputs into a MatMul, and no chip's table has a HardMax kernel."""
    if node.op_type == "Einsum" and len(node.input) != 2:
        raise unsupported("Einsum", f"op [{node.name}] does not have two inputs.")
    if node.op_type == "Hardmax" and mode != "allow_fp32_to_fp16":
        raise unsupported("Hardmax", f"op [{node.name}] needs allow_fp32_to_fp16.")


def _no_kernel(node, kernel, reason):
    text = f"No supported Ops kernel and engine are found for [{node.name}]"
    return AtcError("EZ3003", f"{text}, optype [{kernel.name}]: {reason}.")


def fix_the_size_of_nms(model):
    """NMS gives a row for every box that it may keep, and fills those it does not with -1.

    See CANN 8.1.RC1's tbe/impl/non_max_suppression_v7.py, and for the limit ops-cv's
    objdetect/non_max_suppression_v6/docs/aclnnNonMaxSuppression.md.
    """
    for graph in all_graphs(model.graph):
        constants = {tensor.name: tensor for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            nodes.append(node)
            if node.op_type == "NonMaxSuppression":
                limit = constants.get(node.input[2]) if node.input[2:] else None
                most = None if limit is None else numpy_helper.to_array(limit).item()
                if most is None or most > _MOST_BOXES_A_CLASS:
                    reason = f"op [{node.name}] needs a constant limit of at most 700 boxes."
                    raise unsupported("NonMaxSuppressionV7", reason)
                nodes += _padding(node, most, graph)
        if len(nodes) > len(graph.node):
            replace_nodes(graph, nodes)


def _padding(node, most, graph):
    name = node.output[0]
    node.output[0] = f"{name}/found"
    numbers = {"0": [0], "1": [1], "3": [3], "most": [most], "-1": [-1]}
    for key, value in numbers.items():
        graph.initializer.append(numpy_helper.from_array(np.array(value), f"{name}/{key}"))
    steps = [
        ("Shape", [node.input[1]], "shape", {}),
        ("Gather", ["/shape", "/0"], "images", {}),
        ("Gather", ["/shape", "/1"], "classes", {}),
        ("Mul", ["/images", "/classes"], "lists", {}),
        ("Mul", ["/lists", "/most"], "rows", {}),
        ("Concat", ["/rows", "/3"], "size", {"axis": 0}),
        ("Expand", ["/-1", "/size"], "filler", {}),
        ("Concat", ["/found", "/filler"], "long", {"axis": 0}),
        ("Slice", ["/long", "/0", "/rows", "/0"], "cut", {}),
    ]
    nodes = []
    for number, (kind, inputs, output, settings) in enumerate(steps):
        own = [name + each if number else each for each in inputs]
        nodes.append(helper.make_node(kind, own, [f"{name}/{output}"], **settings))
    return [*nodes, helper.make_node("Reshape", [f"{name}/cut", f"{name}/size"], [name])]
