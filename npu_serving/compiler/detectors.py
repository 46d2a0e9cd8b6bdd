"""Supports detectors that end in non-maximum suppression (NMS), as PaddleDetection's do.

Paddle 2 gave offsets (LoD) that divide the boxes among the images. Paddle 3 and ONNX do not.
"""

import numpy as np

from npu_serving.core.spec import Format, ModelSpec, Signature
from npu_serving.core.tensors import Array, Tensors, lod_key
from npu_serving.formats.paddle_model import is_detector
from npu_serving.formats.portable import read_portable


def gives_boxes(spec: ModelSpec) -> bool:
    """Whether the number and order of its outputs' rows depend on a threshold."""
    if spec.files.format is Format.OM:
        return bool((read_portable(spec.files.graph) or {}).get("gives_boxes"))
    if spec.files.format is not Format.ONNX:
        return is_detector(spec)
    from npu_serving.compiler.to_onnx import to_onnx

    return "NonMaxSuppression" in to_onnx(spec).operators


def count_images(inputs: Tensors) -> int:
    return max((len(values) for values in inputs.values() if values.ndim), default=1)


def with_offsets(signature: Signature, inputs: Tensors, outputs: Tensors) -> Tensors:
    """`outputs`, and the offsets that the signature promises, where they can be worked out."""
    images, added = count_images(inputs), {}
    for tensor in signature.outputs:
        if tensor.has_lod and outputs[tensor.name].ndim:
            counts = _counts(outputs[tensor.name], images, outputs)
            if counts is not None:
                added[lod_key(tensor.name)] = np.cumsum([0, *counts], dtype=np.int32)
    return {**added, **outputs}


def _counts(boxes: Array, images: int, outputs: Tensors) -> Array | None:
    """The boxes of each image, which a detector gives as one more output."""
    if images == 1:
        return np.array([len(boxes)])
    rows = 0 if boxes.size == 1 else len(boxes)  # With no box in any image, some give a lone -1.
    vectors = (v for v in outputs.values() if v.shape == (images,) and v.dtype.kind == "i")
    return next((vector for vector in vectors if vector.sum() == rows), None)
