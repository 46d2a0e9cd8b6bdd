"""Imports ONNX Runtime, late and quietly."""

import os
from typing import Any

from npu_serving.core.errors import Cause, ServingError, one_line


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
    except (ImportError, AttributeError) as error:
        # Removing one of onnxruntime and onnxruntime-gpu takes the other's files with it.
        raise ServingError(
            Cause.UNAVAILABLE,
            f"ONNX Runtime does not import ({one_line(error, 200)}); run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime",
        ) from None
    return onnxruntime
