"""What to do about an operator that a compiler lacks."""

import re

_BY_OPERATOR = {
    r"Gelu|GroupNormalization|RMSNormalization|RotaryEmbedding|Attention|Swish|CenterCropPad": (
        "export at opset 17 or lower, where it is written as plain arithmetic"
    ),
    r"GRU|LSTM|Resize|AveragePool": "export it with fixed sizes, and the server rewrites it",
    r"(Q|Deq)uantizeLinear": "start from the float model, and quantise it with Huawei's AMCT",
    r"Scatter|Upsample": "export again, so that ScatterElements or Resize takes its place",
    r"DynamicQuantize.*|QLinear.*|.*Integer.*|.*::(Q[A-Z].*|DynamicQuantize.*|MatMulNBits)": (
        "start from the float model: this is ONNX Runtime's own kind of quantisation"
    ),
    r"com\.microsoft::.*": "export again without ONNX Runtime's optimiser, which fused it",
    r"ai\.onnx\.ml::.*": "serve it on the CPU, where trees and other classical models belong",
    r".*::.*": "export it as standard operators, or install a plugin that implements it",
    r"Loop|Scan|RNN": "unroll it by tracing with a fixed count, or loop in a pipeline",
    r".*Sequence.*|Optional.*": "export with plain tensors in place of lists and optional values",
    r"String.*|Regex.*|TfIdfVectorizer|ImageDecoder": (
        "move it into the client or a pipeline step, and feed the model numbers"
    ),
    r"DFT|STFT|.*Window|MelWeightMatrix": (
        "compute the spectrum before the model, or export it as a convolution"
    ),
    r"Bernoulli|Multinomial|Random.*": "draw the random values outside the model, as an input",
    r"NonMaxSuppression|NonZero|Unique|Compress": (
        "end the model before it, and do that step in the client or a pipeline"
    ),
    r".*Loss": "export the model for inference, without its loss",
    r"Bit.*": "use And, Or and Not on bools, or arithmetic on integers",
}
_OTHERWISE = "write it with other operators, or cut the model there and run that part on the CPU"


def remedy_for(operator: str) -> str:
    fitting = (text for pattern, text in _BY_OPERATOR.items() if re.fullmatch(pattern, operator))
    return next(fitting, _OTHERWISE)
