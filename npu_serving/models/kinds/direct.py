"""Runs a model or a chain that has no `config.pbtxt`, and makes up a config for KServe."""

from collections.abc import Callable, Sequence
from functools import partial

from npu_serving.core.errors import ServingError
from npu_serving.core.request import BatchLayout, Outcome, Request, Servable
from npu_serving.core.spec import Format
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.model import DeployedModel
from npu_serving.formats.triton.schema import new_config
from npu_serving.models.contract import has_complex_types
from npu_serving.models.kinds.base import ModelKind
from npu_serving.models.kinds.completion import can_batch, complete_tensors
from npu_serving.models.kinds.tensor_mapping import TensorMapping
from npu_serving.models.registry import ModelHandle
from npu_serving.scheduling.scheduler import BatchingQueue

_NAMES = {
    None: {"platform": "ensemble"},
    Format.ONNX: {"platform": "onnxruntime_onnx", "backend": "onnxruntime"},
    Format.PADDLE: {"backend": "paddle"},
    Format.PIR: {"backend": "paddle"},
    Format.OM: {"backend": "ascend"},
}


class DirectKind(ModelKind):
    """Runs a model of `--model` or of a pipeline, which batches if its graph allows, or a chain."""

    has_config = False

    def __init__(self, model: Servable, links: Sequence[ModelHandle] = ()) -> None:
        """`links` are the models of a chain."""
        self._model, self._links = model, links
        self.models = [model] if isinstance(model, DeployedModel) else []
        self._format = next((each.plan.spec.files.format for each in self.models), None)
        super().__init__(new_config(name=model.name, **_NAMES[self._format]))
        if self.models:
            self.stats = self.models[0].stats

    @property
    def is_ready(self) -> bool:
        return all(each.is_ready for each in self.models or self._links)

    async def load(self) -> None:
        for model in self.models:
            await model.load()
        self.graph = self._model.signature
        if not has_complex_types(self.graph):
            self._complete_config()
        self._mapping = TensorMapping(self.config, self.graph, self._format is Format.ONNX)

    async def unload(self) -> None:
        for model in self.models:
            await model.unload()

    def submit(self, request: Request) -> None:
        if not request.options.fits_signature:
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
        finish(outcome if isinstance(outcome, ServingError) else self._mapping.from_graph(outcome))

    def _complete_config(self) -> None:
        config, main = self.config, next((model.main for model in self.models), None)
        if main and not main.why_not_batch and can_batch(config, self.graph):
            config.max_batch_size = main.layouts.max_rows
            config.dynamic_batching.preferred_batch_size.append(config.max_batch_size)
        complete_tensors(config, self.graph)
        for tensor in (*config.input, *config.output):
            if tensor.HasField("reshape"):  # With no config to obey, a shape is the graph's own.
                tensor.ClearField("reshape")
                tensor.ClearField("dims")
