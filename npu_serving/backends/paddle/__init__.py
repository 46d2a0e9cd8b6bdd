"""Runs the models that ONNX Runtime or `atc` refuse in Paddle Inference, in a worker process."""

import logging
from functools import partial

from npu_serving.backends.interface import Build, with_proof
from npu_serving.backends.paddle import npu
from npu_serving.compiler import detectors
from npu_serving.compiler.converters import NO_PLUGINS
from npu_serving.compiler.paddle_install import gpu_build_advice, require_paddle
from npu_serving.compiler.paddle_predictor import LOW_PRECISIONS, Predictor, import_paddle
from npu_serving.compiler.proofs import stored
from npu_serving.core.device import Device
from npu_serving.core.errors import ServingError, unavailable, unsupported
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.core.tensors import Tensors
from npu_serving.formats import paddle_model
from npu_serving.formats.boxes import has_counted_boxes

log = logging.getLogger(__name__)


def build(spec: ModelSpec, device: Device) -> Build:
    form = spec.files.format
    if form not in (Format.PADDLE, Format.PIR) or spec.signature is None:
        raise unsupported(f"model {spec.name!r} is an .{form.value}, which Paddle cannot run")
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


class PaddleInstance:
    """Starts with oneDNN and the graph passes, and gives them up if the model needs that."""

    coverage = None

    def __init__(self, spec: ModelSpec, device: Device) -> None:
        assert spec.signature
        self.signature = spec.signature
        self._spec, self._device = spec, device
        self._is_detector = paddle_model.is_detector(spec) or has_counted_boxes(spec)
        paddle = import_paddle()
        if device.kind == "gpu":
            _check_gpu(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count(), device)
        self._may_fall_back = device.kind == "cpu"
        try:
            self._predictor = Predictor(spec, device, optimised=True)
        except ServingError as error:
            if not self._may_fall_back:
                raise
            self._give_up_optimising(Predictor(spec, device, optimised=False), error)

    def run(self, inputs: Tensors) -> Tensors:
        try:
            outputs = self._predictor.run(inputs)
        except ServingError as error:
            if not self._may_fall_back:
                raise
            # If the plain predictor fails too, the inputs are at fault and nothing changes.
            plain = Predictor(self._spec, self._device, optimised=False)
            outputs = plain.run(inputs)
            self._give_up_optimising(plain, error)
        self._may_fall_back = False
        if self._is_detector:
            return detectors.with_offsets(self.signature, inputs, outputs)
        return outputs

    def release_memory(self) -> None:
        if self._device.kind == "cpu":
            self._predictor.release_memory()

    def close(self) -> None:
        vars(self).pop("_predictor", None)

    def _give_up_optimising(self, plain: Predictor, error: ServingError) -> None:
        log.warning("%s runs without oneDNN, and so more slowly: %s", self._spec.name, error)
        self._predictor, self._may_fall_back = plain, False


def _check_gpu(count: int, device: Device) -> None:
    if device.runtime_id >= count:
        raise unavailable(
            f"Paddle cannot use {device} without its GPU build and a driver; {gpu_build_advice()}"
        )
