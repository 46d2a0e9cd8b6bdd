"""The check of the NVIDIA GPU. It never fails the host, since the CPU is behind it."""

from importlib import metadata

from npu_serving.core.errors import ServingError
from npu_serving.devices import cuda
from npu_serving.devices.causes import own_words
from npu_serving.devices.probe import ask
from npu_serving.tools.doctor.check import DoctorCheck

_DRIVER_FIX = "in a container, add --gpus all; on the host, `nvidia-smi` must work"
_PROBE = "npu_serving.tools.doctor.gpu_probe"


def check_gpu() -> DoctorCheck:
    if not cuda.has_driver():
        if list(metadata.distributions(name="onnxruntime-gpu")):
            detail = "onnxruntime-gpu is installed, but there is no NVIDIA driver"
            return DoctorCheck("GPU", "warn", detail, _DRIVER_FIX)
        return DoctorCheck("GPU", "skip", "there is no NVIDIA driver")
    try:
        device = cuda.choose_gpus(())[0]
    except ServingError as error:
        return DoctorCheck("GPU", "warn", error.message, _DRIVER_FIX)
    try:
        ordinal = str(device.runtime_id)
        ask("ONNX Runtime", _PROBE, ordinal, timeout=cuda.PROBE_SECONDS, explain=own_words)
    except ServingError as error:
        from npu_serving.backends.onnxruntime.gpu_builds import install_advice

        detail = f"{device} opens, but {error.message.partition('; run: ')[0]}"
        return DoctorCheck("GPU", "warn", detail, install_advice(device.runtime_id))
    return DoctorCheck("GPU", "ok", f"ONNX Runtime ran a convolution on {device}")
