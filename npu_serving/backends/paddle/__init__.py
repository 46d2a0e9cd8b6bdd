"""Paddle Inference, in a worker process, for the models that ONNX Runtime or `atc` refuse."""

import logging
from functools import partial

from npu_serving.backends.interface import Build, with_proof
from npu_serving.backends.paddle import npu
from npu_serving.backends.paddle.instance import PaddleInstance
from npu_serving.compiler.converters import NO_PLUGINS
from npu_serving.compiler.paddle_install import require_paddle
from npu_serving.compiler.paddle_predictor import LOW_PRECISIONS
from npu_serving.compiler.proofs import stored
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import Format, ModelSpec

log = logging.getLogger(__name__)


def build(spec: ModelSpec, device: Device) -> Build:
    form = spec.files.format
    if form not in (Format.PADDLE, Format.PIR) or spec.signature is None:
        raise ServingError(
            Cause.UNSUPPORTED, f"model {spec.name!r} is an .{form.value}, which Paddle cannot run"
        )
    if device.kind == "npu":
        npu.check_chip(device)
    require_paddle(f"model {spec.name!r} needs Paddle")
    if spec.options.use_trt and device.kind == "gpu":
        log.warning("--use_trt has no effect on %s, which runs in Paddle", spec.name)
    plugin = npu.proven_environment(device) if device.kind == "npu" else NO_PLUGINS
    built = Build(
        open=partial(PaddleInstance, spec),
        isolated=True,
        precision=_precision(spec, device),
        environment={**plugin, "FLAGS_enable_pir_api": "1", "GLOG_minloglevel": "2"},
    )
    return with_proof(built, stored.why_not_batch(spec))


def _precision(spec: ModelSpec, device: Device) -> str:
    asked = spec.options.precision or "fp32"
    if asked in ("fp32", *LOW_PRECISIONS[device.kind]):
        return asked
    log.warning("--precision %s has no effect on %s in Paddle on %s", asked, spec.name, device)
    return "fp32"
