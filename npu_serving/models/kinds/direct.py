"""A model that has no `config.pbtxt`, and batches by its own proof, given a config to show."""

from collections.abc import Callable, Sequence
from functools import partial

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import BatchLayout, Outcome, Request, Servable
from npu_serving.core.spec import Format
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.model import DeployedModel
from npu_serving.formats.triton.schema import new_config
from npu_serving.models.kinds.base import ModelKind
from npu_serving.models.kinds.completion import can_batch, complete_tensors
from npu_serving.models.kinds.tensor_mapping import TensorMapping
from npu_serving.scheduling.scheduler import BatchingQueue

_NAMES = {
    Format.ONNX: {"platform": "onnxruntime_onnx", "backend": "onnxruntime"},
    Format.PADDLE: {"backend": "paddle"},
    Format.PIR: {"backend": "paddle"},
    Format.OM: {"backend": "ascend"},
}


class DirectKind(ModelKind):
    limits_rows = False

    def __init__(self, model: Servable, neighbours: Callable[[], Sequence[Servable]]) -> None:
        """Raises ServingError until the model has loaded. A chain is made of its `neighbours`."""
        self._neighbours = neighbours
        self.graph = model.signature
        self._model = model
        super().__init__(new_config(name=model.name, platform="ensemble"))
        form = model.plan.spec.files.format if isinstance(model, DeployedModel) else None
        if isinstance(model, DeployedModel) and form:
            self.models = [model]
            self.config = new_config(name=model.name, **_NAMES[form])
            self._show_batching(model)
            self.stats = model.stats
        if any(spec.dtype.kind == "c" for spec in self.graph.inputs + self.graph.outputs):
            raise ServingError(Cause.UNSUPPORTED, "KServe v2 has no complex types")
        complete_tensors(self.config, self.graph)
        for tensor in (*self.config.input, *self.config.output):
            if tensor.HasField("reshape"):  # With no config to obey, a shape is the graph's own.
                tensor.ClearField("reshape")
                tensor.ClearField("dims")
        self._mapping = TensorMapping(self.config, self.graph, takes_empty=form is Format.ONNX)

    @property
    def is_ready(self) -> bool:
        parts = self.models or self._neighbours()
        return all(each.is_ready for each in parts if isinstance(each, DeployedModel))

    def submit(self, request: Request) -> None:
        try:
            request.inputs = self._mapping.to_graph(request.inputs)
        except ServingError as error:
            request.finish(error)
            return
        request.finish = partial(self._ran, request.finish)
        request.wanted = self._mapping.graphs_outputs(request.wanted)
        self._model.submit(request)

    def batching_queue(self, inputs: Tensors, layout: BatchLayout) -> BatchingQueue | None:
        if not self.models:
            return None
        return self.models[0].batching_queue(self._mapping.to_graph(inputs))

    def _ran(self, finish: Callable[[Outcome], None], outcome: Outcome) -> None:
        if not isinstance(outcome, ServingError):
            outcome = self._mapping.from_graph(outcome)
        finish(outcome)

    def _show_batching(self, model: DeployedModel) -> None:
        if model.main and not model.main.why_not_batch and can_batch(self.config, self.graph):
            self.config.max_batch_size = model.main.layouts.max_rows
            self.config.dynamic_batching.preferred_batch_size.append(self.config.max_batch_size)
