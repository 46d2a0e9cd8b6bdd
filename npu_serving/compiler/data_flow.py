"""Which inputs of an ONNX operator decide the shape of its output, and which give only a shape."""

from onnx import NodeProto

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


def is_sized_by_data(node: NodeProto, fed: list[bool]) -> bool:
    """`fed` says of each input whether it depends on the values of the model's inputs."""
    sizing = (1,) if node.op_type.startswith("Reduce") else _SIZING_INPUTS.get(node.op_type, ())
    return any(fed[index] for index in sizing if index < len(fed))
