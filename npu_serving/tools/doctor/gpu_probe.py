"""Runs a convolution, which needs cuDNN too, in a child on the GPU that its argument names."""

import sys

import numpy as np
import onnx.parser

from npu_serving.backends.onnxruntime import gpu
from npu_serving.core.onnxruntime_import import import_onnxruntime
from npu_serving.devices.probe import answer

_MODEL = """
<ir_version: 8, opset_import: ["": 13]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }
"""


def _convolve() -> None:
    if why := gpu.why_no_cuda():
        raise RuntimeError(why)
    gpu.load_libraries()
    model = onnx.parser.parse_model(_MODEL).SerializeToString()
    providers = [(gpu.CUDA, {"device_id": int(sys.argv[1])})]
    session = import_onnxruntime().InferenceSession(model, None, providers, enable_fallback=False)
    if gpu.CUDA not in session.get_providers():
        raise RuntimeError(f"{gpu.CUDA} did not start, for want of a library such as cuDNN")
    session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})


if __name__ == "__main__":
    answer(_convolve)
