"""What in an ONNX graph rules out joining requests into a batch.

A probe cannot see these faults: images with 0 and 2 boxes give two rows, as any two images might.
So we follow which values depend on the inputs' values, as opposed to only their shapes.
"""

from onnx import GraphProto, NodeProto

from npu_serving.convert.onnx_nodes import subgraphs

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_WHOLE_BATCH = {
    "DynamicQuantizeLinear",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "MeanVarianceNormalization",
    "QAttention",
}
SHAPE_ONLY = {"Shape", "Size"}
_SIZING_INPUTS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "Compress": (1,),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "If": (0,),
    "ImageDecoder": (0,),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "NonZero": (0,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "SequenceAt": (1,),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Squeeze": (1,),
    "StringNormalizer": (0,),
    "StringSplit": (0,),
    "Tile": (1,),
    "Tokenizer": (0,),
    "TopK": (1,),
    "Unique": (0,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
"""For each operator, the inputs whose values decide the shape of its output."""


class _Unbatchable(Exception):
    pass


def why_not_batch(graph: GraphProto) -> str | None:
    weights = {tensor.name for tensor in graph.initializer}
    try:
        _follow(graph, {value.name for value in graph.input} - weights)
    except _Unbatchable as reason:
        return str(reason)
    return None


def _follow(graph: GraphProto, from_data: set[str]) -> set[str]:
    """`from_data`, with every value that the graph derives from those."""
    from_data = set(from_data)
    for node in graph.node:
        fed = [name in from_data for name in node.input]
        _check(node, fed)
        inner = [_follow_subgraph(node, body, fed, from_data) for body in subgraphs(node)]
        if node.op_type not in SHAPE_ONLY and (any(fed) or any(inner)):
            from_data.update(filter(None, node.output))
    return from_data


def _check(node: NodeProto, fed: list[bool]) -> None:
    kind = node.op_type
    if kind in _RANDOM:
        raise _Unbatchable(f"its {kind} operator is random")
    is_training = any(a.name == "training_mode" and a.i for a in node.attribute)
    if any(fed) and (kind in _WHOLE_BATCH or is_training):
        raise _Unbatchable(f"its {kind} operator takes statistics over the whole batch")
    if is_sized_by_data(node, fed):
        raise _sized_by_data(node)


def is_sized_by_data(node: NodeProto, fed: list[bool]) -> bool:
    """`fed` says of each input whether it depends on the values of the model's inputs."""
    sizing = (1,) if node.op_type.startswith("Reduce") else _SIZING_INPUTS.get(node.op_type, ())
    return any(fed[index] for index in sizing if index < len(fed))


def _follow_subgraph(node: NodeProto, body: GraphProto, fed: list[bool], outer: set[str]) -> bool:
    """Whether any result of a branch or a loop's body depends on the data."""
    is_loop = node.op_type == "Loop"
    arguments = [value.name for value in body.input]
    given = fed if is_loop else [any(fed)] * len(arguments)
    entering = {name for name, is_data in zip(arguments, given, strict=False) if is_data}
    while True:
        derived = _follow(body, (outer - set(arguments)) | entering)
        results = [value.name in derived for value in body.output]
        if is_loop and results[0]:
            raise _sized_by_data(node)
        # Results come round again as arguments; a Loop's first argument is its counter.
        next_round = zip(arguments[1:] if is_loop else arguments, results, strict=False)
        carried = {name for name, is_data in next_round if is_data}
        if carried <= entering:
            return any(results)
        entering |= carried


def _sized_by_data(node: NodeProto) -> _Unbatchable:
    what = "course" if node.op_type in ("If", "Loop") else "output shape"
    return _Unbatchable(f"the {what} of its {node.op_type} operator depends on the data")
