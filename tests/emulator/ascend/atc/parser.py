"""atc's ONNX parser: the operators and opsets that it takes, and the attributes that it drops.

The plug-ins that are cited are the `*_onnx_plugin.cpp` files of github.com/hicann: ops-math
c41933244, ops-nn e5c3fa932 and ops-cv 6ae87653.
"""

import onnx
from onnx import helper

from ..install import release_of
from .errors import AtcError
from .graphs import all_graphs, all_nodes, attributes_of, set_attribute

# The standard operators up to opset 18 that no plug-in registers, and that Huawei's own map lacks
# (github.com/Ascend/msit, components/analyze/model_evaluation/data/map_conf/onnx.yaml).
_WITHOUT_PARSER = """
    BlackmanWindow CenterCropPad ConvInteger DFT DequantizeLinear DynamicQuantizeLinear
    GroupNormalization HammingWindow HannWindow Loop MatMulInteger MelWeightMatrix
    NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul QuantizeLinear RNN STFT Scan SequenceMap StringNormalizer TfIdfVectorizer
"""
_LAST_OPSETS = {"ReduceL1": 17, "ReduceL2": 17, "Scatter": 11, "Upsample": 16}
_RECURRENT = "activation_alpha activation_beta activations clip layout"
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
# Each operator's plug-in reads these never, or only to log a warning.
_DROPPED = {
    **dict.fromkeys(_REDUCTIONS, "noop_with_empty_axes"),
    "GRU": f"{_RECURRENT} linear_before_reset",
    "LSTM": f"{_RECURRENT} input_forget",
    "LpPool": "ceil_mode dilations",
    "Resize": "antialias axes cubic_coeff_a exclude_outside extrapolation_value "
    "keep_aspect_ratio_policy nearest_mode",
    "RoiAlign": "mode",
    "Shape": "start end",
    "Unique": "axis",
}


def check_external_data(path, version):
    """Older parsers have no external data, or misplace it (github.com/Ascend/parser, r1.8.0 on)."""
    if release_of(version) < (6, 3):
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
        if any(t.external_data for each in all_graphs(graph) for t in each.initializer):
            raise AtcError("E19999", "Inner Error! A weight's data does not match its shape.")


def parse(model, version):
    """Refuses what the parser refuses, and leaves the model as the parser understands it."""
    # github.com/hicann/ge, parser/parser/onnx/onnx_parser.cc. It has no code for functions.
    if len(model.opset_import) != 1:
        count = len(model.opset_import)
        raise AtcError(
            "E16005", f"The model has [{count}] domain versions, and only one is allowed."
        )
    opset = model.opset_import[0].version
    for node in all_nodes(model.graph):
        _check_registered(node, opset, version)
        _check_attributes(node)
        _drop_attributes(node)


def _check_registered(node, opset, version):
    # The plug-ins of August 2021 stop at opset 13. The map reaches 18 in May 2023, with CANN 6.3.
    newest = 13 if release_of(version) < (6, 3) else _LAST_OPSETS.get(node.op_type, 18)
    is_known = 11 <= opset <= newest and onnx.defs.has(node.op_type, opset, node.domain)
    if not is_known or node.op_type in _WITHOUT_PARSER.split():
        full_name = f"{node.domain or 'ai.onnx'}::{opset}::{node.op_type}"
        text = f"No parser is registered for Op [{node.name}, optype [{full_name}]]."
        raise AtcError("E19010", text)


def _check_attributes(node):
    """max_pool_onnx_plugin.cpp fails on indices, and on their order."""
    has_indices = any(node.output[1:]) or attributes_of(node).get("storage_order")
    if node.op_type == "MaxPool" and has_indices:
        text = f"Inner Error! Parsing op [{node.name}], optype [MaxPool] failed: it has Indices."
        raise AtcError("E19999", text)


def _drop_attributes(node):
    dropped, given = _DROPPED.get(node.op_type, "").split(), attributes_of(node)
    kept = [helper.make_attribute(name, given[name]) for name in given if name not in dropped]
    if len(kept) < len(given):
        del node.attribute[:]
        node.attribute.extend(kept)
    if node.op_type == "Resize" and given.get("mode", b"nearest") == b"nearest":
        _as_resize_nearest_neighbor(node, given.get("coordinate_transformation_mode"))
    elif node.op_type == "Mod":
        # The plug-in ignores fmod, and the kernel truncates (CANN 8.1.RC1, tbe/impl/mod.py).
        set_attribute(node, "fmod", 1)
    elif node.op_type == "AveragePool" and given.get("auto_pad") == b"SAME_LOWER":
        set_attribute(node, "auto_pad", "SAME_UPPER")  # The plug-in has one SAME, and warns.


def _as_resize_nearest_neighbor(node, coordinates):
    """resize_onnx_plugin.cpp makes ResizeNearestNeighborV2, which rounds as TensorFlow does."""
    if coordinates in (None, b"half_pixel", b"pytorch_half_pixel"):
        coordinates, rounding = "half_pixel", "round_prefer_ceil"
    elif coordinates == b"align_corners":
        rounding = "round_prefer_ceil"
    else:
        coordinates, rounding = "asymmetric", "floor"
    set_attribute(node, "coordinate_transformation_mode", coordinates)
    set_attribute(node, "nearest_mode", rounding)
