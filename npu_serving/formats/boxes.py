"""Finds the outputs that are a detector's boxes, whose offsets (LoD) the server can work out."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from npu_serving.core.spec import ModelSpec, Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.formats.paddle_model import is_detector

_COLUMNS = 6
"""Class, score and two corners."""


def with_box_offsets(spec: ModelSpec, among: Collection[str] | None = None) -> ModelSpec:
    """Gives LoD to a detector's boxes, which newer exports leave unmarked in the graph.

    `among` has the public names of the outputs that a config marks. That is evidence too, so the
    model then need not have NMS, if it has counts.
    """
    signature = spec.signature
    unmarked = [
        each
        for each in (signature.outputs if signature else ())
        if _may_be_boxes(each) and not each.has_lod and (among is None or each.public_name in among)
    ]
    if not (signature and unmarked and ((among and _has_counts(signature)) or is_detector(spec))):
        return spec
    outputs = (replace(e, has_lod=True) if e in unmarked else e for e in signature.outputs)
    return replace(spec, signature=replace(signature, outputs=tuple(outputs)))


def has_counted_boxes(spec: ModelSpec) -> bool:
    """Whether its only offsets are those of boxes, and another output counts each image's boxes."""
    if spec.signature is None or not _has_counts(spec.signature):
        return False
    marked = [each for each in spec.signature.outputs if each.has_lod]
    return bool(marked) and all(map(_may_be_boxes, marked))


def _may_be_boxes(output: TensorSpec) -> bool:
    is_table = output.shape is None or output.shape[1:] in ((_COLUMNS,), (OPEN,))
    return is_table and output.dtype.kind == "f"


def _has_counts(signature: Signature) -> bool:
    """Whether it takes images and gives an int32 vector, as a detector with no NMS does too."""
    return (
        not any(each.has_lod for each in signature.inputs)
        and any(len(each.shape or ()) == 4 for each in signature.inputs)
        and any(e.dtype == np.int32 and len(e.shape or (OPEN,)) == 1 for e in signature.outputs)
    )
