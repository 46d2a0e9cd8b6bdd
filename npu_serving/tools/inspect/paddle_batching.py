"""Finds what in a Paddle program rules out joining requests into a batch."""

import re

from npu_serving.core.spec import Signature
from npu_serving.formats.paddle_model import SHAPE_ONLY
from npu_serving.formats.program import Operator, Program

_SIZED_BY_DATA = re.compile(
    r".*nms\d*|where_index|nonzero|masked_select|unique.*|bincount|ctc_align|beam_search.*"
    r"|.*proposals(_v2)?|.*detection_output|viterbi_decode|sequence_.*|lod_.*|faster_tokenizer"
    r"|repeat_interleave_with_tensor_index"
)
_CONTROL_FLOW = {"while", "if", "conditional_block", "conditional_block_infer", "select_input"}
_RANDOM = re.compile(
    r"(truncated_)?(uniform|gaussian)(_random.*|_inplace)?"
    r"|randint|randperm|bernoulli|multinomial|poisson|sampling_id|exponential"
)
_WHOLE_BATCH = {"fake_quantize_abs_max", "fake_quantize_dequantize_abs_max"}
_SIZING_SLOT = re.compile(
    r"(Starts|Ends|Strides|Shape|Size|Axes|Axis|Sections)Tensor(List)?|Shape|OutSize|K|Num"
    r"|Start|End|Step|RepeatTimes|RepeatsTensor|ExpandTimes|Paddings|\w+_tensor"
)
_SIZING_OPERANDS = {
    "arange": "012",
    "bicubic_interp": "123",
    "bilinear_interp": "123",
    "expand": "1",
    "full_with_tensor": "1",
    "linspace": "2",
    "nearest_interp": "123",
    "one_hot": "1",
    "pad3d": "1",
    "reshape": "1",
    "slice": "12",
    "split": "12",
    "strided_slice": "123",
    "tile": "1",
    "topk": "1",
}
"""The same for PIR, whose operands have positions and no names."""


def why_not_batch(program: Program, signature: Signature) -> str | None:
    for tensor in (*signature.inputs, *signature.outputs):
        if tensor.has_lod:
            return f"{tensor.public_name!r} has sequence offsets (LoD)"
    from_data = set(program.feeds)
    for op in program.operators:
        fed = [slot for slot, names in op.inputs.items() if from_data.intersection(names)]
        if reason := _why_not(op, fed):
            return reason
        if fed and op.kind not in SHAPE_ONLY:
            from_data.update(op.outputs)
    return None


def _why_not(op: Operator, fed: list[str]) -> str | None:
    """`fed` are the slots whose values depend on those of the model's inputs."""
    if _RANDOM.fullmatch(op.kind):
        return f"its {op.kind} operator is random"
    if op.kind in _CONTROL_FLOW:
        return f"the course of its {op.kind} operator may depend on the data"
    if fed and op.kind in _WHOLE_BATCH:
        return f"its {op.kind} operator takes statistics over the whole batch"
    if any(_sizes_output(op.kind, slot) for slot in fed):
        return f"the output shape of its {op.kind} operator depends on the data"
    return None


def _sizes_output(kind: str, slot: str) -> bool:
    return bool(
        _SIZED_BY_DATA.fullmatch(kind)
        or _SIZING_SLOT.fullmatch(slot)
        or slot in _SIZING_OPERANDS.get(kind, "")
    )
