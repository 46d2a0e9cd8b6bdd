"""This chooses the release of onnxruntime-gpu that suits a GPU and its driver.

docs/gpu.md lists the code that each release's wheel holds.
"""

import os
import shlex

from npu_serving.core.errors import ServingError
from npu_serving.devices.cuda import Gpu, describe_gpu

_PACKAGE = "onnxruntime-gpu[cuda,cudnn]"
_FOR_CUDA_12 = f"{_PACKAGE}<1.27"
_PASCAL, _TURING, _ORIN, _B200 = (6, 0), (7, 5), (8, 7), (10, 0)
_IN_NEWEST = {_TURING, (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)}


def _swap_command(*requirements: str) -> str:
    return f"pip uninstall -y onnxruntime onnxruntime-gpu && pip install {shlex.join(requirements)}"


SWAP_COMMAND = _swap_command(_PACKAGE)


def install_advice(ordinal: int) -> str:
    """Starts a child to ask the driver, so it is meant for error messages."""
    try:
        return advice_for(describe_gpu(ordinal), os.uname().machine)
    except ServingError:
        return f"run: {SWAP_COMMAND}"


def advice_for(gpu: Gpu, machine: str) -> str:
    # aarch64 has no wheel for CUDA 12, and its newest has no code for a T4 or an A100.
    oldest_cuda, oldest_gpu = (12, _PASCAL) if machine == "x86_64" else (13, _ORIN)
    found = "for compute capability {}.{} and a driver for CUDA {}.{}".format(
        *gpu.capability, *gpu.cuda
    )
    if gpu.capability < oldest_gpu:
        return f"{found}, onnxruntime-gpu has no code on {machine}; use a newer GPU or the CPU"
    if gpu.cuda[0] < oldest_cuda:
        return f"{found}, there is no onnxruntime-gpu; install a driver for CUDA {oldest_cuda}"
    requirements = _requirements(gpu) if machine == "x86_64" else [_PACKAGE]
    return f"{found}, run: {_swap_command(*requirements)}"


def _requirements(gpu: Gpu) -> list[str]:
    if gpu.capability < _TURING:
        return [_FOR_CUDA_12, "nvidia-cudnn-cu12<9.11"]  # Later ones dropped Pascal and Volta.
    if gpu.cuda[0] >= 13 and gpu.capability in _IN_NEWEST:
        return [_PACKAGE]
    if gpu.cuda[0] >= 13 and gpu.capability == _B200:
        return [f"{_PACKAGE}<1.29"]
    # It also holds PTX, which the driver compiles for any later GPU.
    return [_FOR_CUDA_12]
