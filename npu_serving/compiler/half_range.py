"""Bringing constants that are far past 65,504 within float16, with no change in the results."""

from typing import Any

import numpy as np
from onnx import numpy_helper

_LARGEST_VARIANCE = 16384
_DEFAULT_EPSILON = 1e-5
_MASKED = -30000.0


def shrink_variances(graph: Any) -> None:
    """With a variance past float16, as one of PP-OCRv4's is, a layer gives only its bias.

    It uses no more than scale / sqrt(variance + epsilon), so both can shrink together.
    """
    constants = _constants(graph)
    for index, node in enumerate(graph.node):
        is_inference = node.op_type == "BatchNormalization" and len(node.output) == 1
        tensors = [constants.get(name) for name in node.input[1::3]] if is_inference else [None]
        if any(tensor is None or tensor.external_data for tensor in tensors):
            continue
        scale, variance = (numpy_helper.to_array(tensor) for tensor in tensors if tensor)
        if variance.max(initial=0) <= _LARGEST_VARIANCE:
            continue
        epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), _DEFAULT_EPSILON)
        shrunk = np.minimum(variance, _LARGEST_VARIANCE)
        factor = np.sqrt((shrunk.astype(float) + epsilon) / (variance.astype(float) + epsilon))
        # Under new names, since another node may read the old ones.
        for place, values in [(1, (scale * factor).astype(scale.dtype)), (4, shrunk)]:
            node.input[place] = f"npu_serving_shrunk_{index}_{place}"
            graph.initializer.append(numpy_helper.from_array(values, node.input[place]))


def shrink_masks(graph: Any) -> None:
    """Transformers mask a score by adding (1 - mask) times float32's lowest value.

    In float16 that is 0 times infinity wherever nothing is masked. Softmax needs far less.
    """
    constants = _constants(graph)
    if not any(node.op_type == "Softmax" for node in graph.node):
        return
    for index, node in enumerate(graph.node):
        for place, name in enumerate(node.input if node.op_type == "Mul" else ()):
            tensor = constants.get(name)
            if tensor is None or tensor.external_data or np.prod(tensor.dims) != 1:
                continue
            value = numpy_helper.to_array(tensor)
            if value.dtype == np.float32 and value.item() <= -1e9:
                node.input[place] = shrunk = f"npu_serving_shrunk_{index}_{place}"
                graph.initializer.append(
                    numpy_helper.from_array(np.full_like(value, _MASKED), shrunk)
                )


def _constants(graph: Any) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].HasField("t")
    }
