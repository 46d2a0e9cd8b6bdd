"""Opens an ONNX file on the CPU, for the children and workers that must not import a backend."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.core.errors import Cause, ServingError, one_line, unsupported
from npu_serving.core.onnxruntime_import import import_onnxruntime
from npu_serving.core.tensors import STRING, Array, Tensors

Run = Callable[[Tensors], Tensors]

_FATAL_ONLY = 4


def open_on_cpu(path: Path, threads: int = 1) -> Run:
    """Raises Cause.UNSUPPORTED if the file does not load. A run that fails raises Cause.ENGINE."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        detail = one_line(str(error).replace(str(path), path.name))
        raise unsupported(f"does not load in ONNX Runtime: {detail}") from None
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def run(feed: Tensors) -> Tensors:
        try:
            results = session.run(outputs, {name: feed[name] for name in inputs})
        except MemoryError:
            raise
        except Exception as error:
            raise ServingError(Cause.ENGINE, f"ONNX Runtime failed: {one_line(error)}") from None
        return dict(zip(outputs, results, strict=True))

    return run


def recoded(values: Array, change: Callable[[Any], Any]) -> Array:
    """Encodes or decodes each element of a text tensor, since ONNX Runtime works in `str`."""
    if values.dtype != STRING:
        return values
    return np.array([change(text) for text in values.flat], STRING).reshape(values.shape)
