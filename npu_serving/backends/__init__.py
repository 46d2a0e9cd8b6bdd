"""Runs models on inference engines, and exports the names that a third party's backend needs."""

from npu_serving.backends.interface import Build, Instance
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import ModelSpec, Signature, TensorSpec

__all__ = [
    "Build",
    "Cause",
    "Device",
    "Instance",
    "ModelSpec",
    "ServingError",
    "Signature",
    "TensorSpec",
]
