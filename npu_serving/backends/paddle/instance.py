"""One Paddle predictor, opened in the worker."""

import logging

from npu_serving.compiler import detectors
from npu_serving.compiler.paddle_install import gpu_build_advice
from npu_serving.compiler.paddle_predictor import Predictor, import_paddle
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import ModelSpec
from npu_serving.core.tensors import Tensors

log = logging.getLogger(__name__)


class PaddleInstance:
    """Starts with oneDNN and the graph passes, and gives them up if the model needs that."""

    coverage = None

    def __init__(self, spec: ModelSpec, device: Device) -> None:
        assert spec.signature
        self.signature = spec.signature
        self._spec, self._device = spec, device
        self._is_detector = detectors.is_detector(spec)
        paddle = import_paddle()
        if device.kind == "gpu":
            _check_gpu(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count(), device)
        self._on_trial = device.kind == "cpu"
        try:
            self._predictor = Predictor(spec, device, optimised=True)
        except ServingError as error:
            if not self._on_trial:
                raise
            self._give_up_optimising(Predictor(spec, device, optimised=False), error)

    def run(self, inputs: Tensors) -> Tensors:
        try:
            outputs = self._predictor.run(inputs)
        except ServingError as error:
            if not self._on_trial:
                raise
            # If the plain predictor fails too, the inputs are at fault and nothing changes.
            plain = Predictor(self._spec, self._device, optimised=False)
            outputs = plain.run(inputs)
            self._give_up_optimising(plain, error)
        self._on_trial = False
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
        self._predictor, self._on_trial = plain, False


def _check_gpu(count: int, device: Device) -> None:
    if device.runtime_id >= count:
        raise ServingError(
            Cause.UNAVAILABLE,
            f"Paddle cannot use {device} without its GPU build and a driver; {gpu_build_advice()}",
        )
