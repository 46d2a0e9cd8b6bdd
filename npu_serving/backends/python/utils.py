"""Holds what a model gets from `import triton_python_backend_utils`. The names are Triton's."""

# ruff: noqa: F401
from npu_serving.backends.python.configs import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)
from npu_serving.backends.python.datatypes import (
    TRITON_STRING_TO_NUMPY,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)
from npu_serving.backends.python.errors import TritonError, TritonModelException
from npu_serving.backends.python.requests import (
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    InferenceRequest,
    InferenceTrace,
    get_input_tensor_by_name,
    get_output_tensor_by_name,
)
from npu_serving.backends.python.responses import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceResponse,
    InferenceResponseSender,
)
from npu_serving.backends.python.services import (
    TRITONSERVER_MEMORY_CPU,
    TRITONSERVER_MEMORY_GPU,
    Logger,
    LogLevel,
    Metric,
    MetricFamily,
    PreferredMemory,
    get_model_dir,
    is_model_ready,
    load_model,
    unload_model,
)
from npu_serving.backends.python.tensors import Tensor
