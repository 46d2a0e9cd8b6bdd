"""Describes a KServe request to the fast path, over either transport."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from npu_serving.core.errors import ServingError
from npu_serving.fast_path.codec import Codec
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.control_plane import ControlPlane
from npu_serving.protocols.kserve.inference import InferRequest
from npu_serving.transport.statuses import TRITON_STATUS_OF


def may_repeat(ask: InferRequest) -> bool:
    """Whether it asks only for what a stranger's rows beside its own would not change."""
    options = ask.options
    is_special = options.priority or options.timeout or options.parameters
    is_in_sequence = options.sequence or options.starts or options.ends
    return not (is_special or is_in_sequence or any(w.span or w.classes for w in ask.wanted))


@dataclass
class KServeCodec(Codec):
    plane: ControlPlane
    name: str
    version: str
    usual_path: Callable[[Any], None]
    ask: InferRequest

    def __post_init__(self) -> None:
        self.ask = replace(self.ask, inputs={})
        self.options, self.wanted = self.ask.options, self.ask.options.outputs
        self.raw_kinds = self.ask.raw_kinds

    def find_model(self) -> ServedModel:
        return self.plane.registry.find(self.name, self.version)

    def fail(self, call: Any, error: ServingError) -> None:
        call.fail(error, TRITON_STATUS_OF)

    def take_usual_path(self, call: Any) -> None:
        self.usual_path(call)
