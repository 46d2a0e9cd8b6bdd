"""The ONNX operators that `atc` parses, and the opsets that it takes.

They are the standard and quantising operators that CANN's ONNX plug-ins register, in
github.com/hicann: ops-nn e5c3fa932, ops-math c41933244 and ops-cv 6ae87653. Constant is built into
the parser (ge ffdcbc9f7).
"""

from npu_serving.cann.releases import NEW_OPSETS

OLDEST_OPSET, NEWEST_OPSET = 11, 18
LAST_OPSETS = {"ReduceL1": 17, "ReduceL2": 17, "Scatter": 11, "Upsample": 16}
"""For the operators that stop short of the newest opset."""

_NEWEST_OPSET_AT_FIRST = 13
_OPERATORS = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin AscendAntiQuant AscendDequant AscendDequantS16
    AscendQuant AscendRequant AscendRequantS16 Asin Asinh Atan Atanh AveragePool BatchNormalization
    Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip
    Col2Im Compress Concat ConcatFromSequence Constant ConstantOfShape Conv ConvTranspose Cos Cosh
    CumSum DepthToSpace Det Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU
    Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf
    IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization
    LpPool MatMul Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul
    Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
    Resize ReverseSequence RoiAlign Round Scatter ScatterElements ScatterND Selu SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid
    Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split
    SplitToSequence Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unique
    Unsqueeze Upsample Where Xor
"""
OPERATORS = frozenset(_OPERATORS.split())


def newest_opset(toolkit_version: str) -> int:
    return _NEWEST_OPSET_AT_FIRST if NEW_OPSETS.is_missing_from(toolkit_version) else NEWEST_OPSET
