"""Lists the ways that a model might run, best first: NPU, then GPU, then CPU."""

from dataclasses import dataclass
from importlib import import_module
from typing import cast

from npu_serving.backends.interface import Backend
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import Format
from npu_serving.deployment.plan import ModelPlan, Placement

_FORMATS = {
    "ascend": {Format.PADDLE, Format.PIR, Format.ONNX, Format.OM},
    "onnxruntime": {Format.PADDLE, Format.PIR, Format.ONNX},
    "paddle": {Format.PADDLE, Format.PIR},
}
_BACKENDS_ON = {
    "npu": ("ascend", "paddle"),
    "gpu": ("onnxruntime", "paddle"),
    "cpu": ("onnxruntime", "paddle"),
}


@dataclass(frozen=True)
class DeviceRoute:
    """Names one way to run a model: a kind of device and a backend."""

    kind: str
    backend: str

    def load_backend(self) -> Backend:
        return cast(Backend, import_module(f"npu_serving.backends.{self.backend}"))


def wanted_kind(plan: ModelPlan) -> str:
    placement = plan.placement
    if placement.use_npu or plan.spec.files.format is Format.OM:
        return "npu"
    return "gpu" if placement.use_gpu else "cpu"


def routes_for(plan: ModelPlan) -> list[DeviceRoute]:
    placement, form = plan.placement, plan.spec.files.format
    kinds = list(_BACKENDS_ON)
    kinds = kinds[kinds.index(wanted_kind(plan)) :][: None if placement.fallback else 1]
    if plan.fixed_backend:
        return [DeviceRoute(kind, str(placement.backend)) for kind in kinds]
    routes = [
        DeviceRoute(kind, backend)
        for kind in kinds
        for backend in _BACKENDS_ON[kind]
        if form in _FORMATS[backend] and _is_allowed(backend, kind, placement)
    ]
    if not routes or routes[0].kind != kinds[0]:
        raise bad_setup(
            f"--backend {placement.backend} cannot run the {form.value} model "
            f"{plan.spec.name!r} on the {kinds[0].upper()}; leave --backend out to let us choose"
        )
    return routes


def _is_allowed(backend: str, kind: str, placement: Placement) -> bool:
    if (kind, backend) == ("npu", "paddle") and placement.compiled_only:
        return False
    # Ascend's engine runs nowhere else, so naming it does not limit the fallback.
    return placement.backend in (None, backend) or (placement.backend == "ascend" and kind != "npu")
