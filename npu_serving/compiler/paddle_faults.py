"""Lists the settings of Paddle operators that paddle2onnx converts wrongly, which Paddle runs.

Many are wrong only at some sizes or values, which a comparison on samples could miss.
"""

import math
import re
from collections.abc import Callable, Sequence

from npu_serving.compiler.paddle_operators import has_uneven_windows
from npu_serving.core.tensors import OPEN
from npu_serving.formats.program import OperatorNode


def known_fault(nodes: Sequence[OperatorNode]) -> str | None:
    for node in nodes:
        for kinds, applies, fault in _FAULTS:
            if re.fullmatch(kinds, node.kind) and applies(node):
                return f"its {node.kind} {fault}"
    return None


def _has_channels_last(node: OperatorNode) -> bool:
    layout = node.attributes.get("data_format") or node.attributes.get("data_layout")
    if node.kind == "prelu" and node.attributes.get("mode") != "channel":
        return False
    is_converted = node.kind == "pad3d" and 0 in node.inputs  # By the PIR converter.
    return layout in ("NHWC", "NDHWC", "NLC", "NWC") and len(node.x.shape) > 2 and not is_converted


def _is_same(node: OperatorNode) -> bool:
    return bool(node.attributes.get("padding_algorithm") == "SAME")


def _windows(node: OperatorNode) -> list[tuple[int, int, int, int, int]]:
    """For each axis of a plain pool: its size, the kernel, the stride and the two paddings."""
    settings = node.attributes
    kernel = node.setting("ksize", 1) or settings.get("kernel_size")
    if settings.get("adaptive") or settings.get("global_pooling") or not kernel:
        return []
    pads = settings["paddings"]
    before, after = (pads, pads) if len(pads) == len(kernel) else (pads[::2], pads[1::2])
    return list(zip(node.x.shape[2:], kernel, settings["strides"], before, after, strict=False))


def _may_pool_outside(node: OperatorNode) -> bool:
    """Paddle keeps a window that begins past the input, and ONNX drops it."""
    for size, kernel, stride, before, after in _windows(node):
        if _is_same(node):
            is_outside = stride > kernel
        elif not node.attributes.get("ceil_mode"):
            is_outside = False
        elif size == OPEN:
            is_outside = stride + after > kernel
        else:
            is_outside = -((kernel - size - before - after) // stride) * stride >= size + before
        if is_outside:
            return True
    return False


def _counts_uneven_padding(node: OperatorNode) -> bool:
    settings = node.attributes
    counts = settings.get("pooling_type") == "avg" and not settings.get("exclusive", 1)
    return counts and any(_is_same(node) or before != after for *_, before, after in _windows(node))


def _has_larger_output(node: OperatorNode) -> bool:
    """Than a transposed convolution gives by itself, because of its `output_size`."""
    sizes, settings = node.setting("output_size", 2), node.attributes
    if not sizes:
        return sizes is None and bool(node.inputs.get(2))
    pads, kernel = settings["paddings"], node.operands("Filter", 1)[0].shape[2:]
    pads = pads if len(pads) > len(sizes) else [each for each in pads for _ in range(2)]
    return any(
        size != (old - 1) * stride - pads[2 * n] - pads[2 * n + 1] + dilation * (kernel[n] - 1) + 1
        for n, (size, old, stride, dilation) in enumerate(
            zip(sizes, node.x.shape[2:], settings["strides"], settings["dilations"], strict=False)
        )
    )


def _may_round_a_half(node: OperatorNode) -> bool:
    """With aligned corners, only an odd size puts an output midway between two inputs."""
    scale = node.attributes.get("scale") or 1
    is_doubled = all(each % 2 == 0 for each in (scale if isinstance(scale, list) else [scale]))
    sizes = node.results("Out", 0)[0].shape[2:]
    is_even = is_doubled or all(size != OPEN and size % 2 == 0 for size in sizes)
    return bool(node.attributes.get("align_corners")) and not is_even


def _shrinks_to_one(node: OperatorNode) -> bool:
    """Paddle then takes the first value, and ONNX the middle one."""
    settings, sizes = node.attributes, node.results("Out", 0)[0].shape[2:]
    is_linear_from_0 = settings.get("align_mode") == 1 and "cubic" not in node.kind
    shrinks = any(new == 1 != old for old, new in zip(node.x.shape[2:], sizes, strict=False))
    return shrinks and not (settings.get("align_corners") or is_linear_from_0)


def _aligns_at_an_axis(node: OperatorNode) -> bool:
    """Paddle 1 could line an operand up with any axis, and not only with the last ones."""
    ranks = [len(each.shape) for each in node.all_inputs]
    if node.attributes.get("axis", -1) in (-1, max(ranks) - min(ranks)) or len(set(ranks)) == 1:
        return False
    is_converted = re.search("add|sub|mul|_div|max|min|pow", node.kind)
    return not (is_converted and len(node.x.shape) == max(ranks))


def _has_unordered_axes(node: OperatorNode) -> bool:
    axes = node.setting("axes", 1) or []
    return min(axes, default=0) >= 0 and axes != sorted(set(axes))


def _may_read_another_image(node: OperatorNode) -> bool:
    return node.x.shape[:1] != (1,) or bool(node.attributes.get("aligned"))


def _is_other_norm(node: OperatorNode) -> bool:
    is_flattened = node.attributes.get("asvector") and len(node.x.shape) > 1
    return is_flattened or abs(node.attributes.get("porder", 2)) in (0, math.inf)


def _transposes_beside_a_vector(node: OperatorNode) -> bool:
    transposes = any(value for name, value in node.attributes.items() if name.startswith("trans"))
    return transposes and any(len(each.shape) == 1 for each in node.all_inputs)


def _has_one_step(node: OperatorNode) -> bool:
    return node.setting("num", 2) == 1 or node.results("Out", 0)[0].shape == (1,)


def _sets(*names: str) -> Callable[[OperatorNode], bool]:
    return lambda node: any(map(node.attributes.get, names))


_HARD_SWISH = (("threshold", 6), ("scale", 6), ("offset", 3))
_POOLS, _TRANSPOSED = r"(max_)?pool[23]d(_with_index)?", r"(depthwise_)?conv[23]d_transpose"
_FAULTS: list[tuple[str, Callable[[OperatorNode], bool], str]] = [
    (
        r".*(conv[23]d|pool[23]d|_interp|(batch|group)_norm).*|prelu|affine_channel|pixel_shuffle"
        r"|temporal_shift|pad3d",
        _has_channels_last,
        "has the channels on the last axis",
    ),
    (
        r"(depthwise_)?conv[23]d",
        lambda node: _is_same(node) and set(node.attributes["dilations"]) != {1},
        "has SAME padding and a dilation",
    ),
    (_TRANSPOSED, _is_same, "has SAME padding"),
    (_TRANSPOSED, _has_larger_output, "has an output_size that adds to its result"),
    (_POOLS, _may_pool_outside, "may have a window that lies outside its input"),
    (_POOLS, _counts_uneven_padding, "counts padding that is uneven"),
    (
        _POOLS,
        lambda node: node.attributes.get("pooling_type") != "avg" and has_uneven_windows(node),
        "takes the maximum of adaptive windows that may differ in size",
    ),
    (r"nearest_interp.*", _may_round_a_half, "has align_corners, at a size that may be odd"),
    (r".*(linear|cubic)_interp.*", _shrinks_to_one, "shrinks an axis to one value"),
    ("roi_align", _may_read_another_image, "is aligned, or may get several images"),
    ("yolo_box", _sets("iou_aware"), "is iou_aware"),
    (
        "unfold",
        lambda node: "X" in node.inputs and len(set(node.attributes["paddings"])) > 1,
        "has paddings that differ",
    ),
    ("group_norm", lambda node: len(node.x.shape) != 4, "has an input without four axes"),
    ("p_norm", _is_other_norm, "has the order 0 or infinity, or is over all axes"),
    ("cumsum", _sets("exclusive", "reverse"), "is exclusive or reversed"),
    (
        "put_along_axis",
        lambda node: node.attributes.get("reduce") not in ("assign", "add"),
        "neither assigns nor adds",
    ),
    (
        "hard_swish",
        lambda node: any(node.attributes.get(name, usual) != usual for name, usual in _HARD_SWISH),
        "has settings that Paddle 3 ignores",
    ),
    ("round", _sets("decimals"), "has decimals"),
    ("thresholded_relu", _sets("value"), "has a value other than 0"),
    (r"unsqueeze2?", _has_unordered_axes, "has axes that are out of order"),
    ("linspace", _has_one_step, "has a single step"),
    (r"matmul(_v2)?", lambda node: node.x.is_integer and node.x.is_data, "multiplies integers"),
    (r"matmul(_v2)?", _transposes_beside_a_vector, "has a vector and a transposition"),
    (
        r"elementwise_.*|(less|greater)_.*|(not_)?equal",
        _aligns_at_an_axis,
        "broadcasts from an axis that it names",
    ),
]
"""The operators, whether one of them has the fault, and the end of a sentence about it."""
