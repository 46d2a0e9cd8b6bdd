"""The registry of a server that was given its models by `--model`, or by a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from npu_serving.core.errors import ServingError
from npu_serving.core.request import Servable
from npu_serving.models.kinds.direct import DirectKind
from npu_serving.models.registry import IndexRow, ModelRegistry
from npu_serving.models.served_model import ServedModel


class FixedRegistry(ModelRegistry):
    def __init__(self, models: Callable[[], Sequence[Servable]]) -> None:
        super().__init__()
        self._models = models
        self._served: dict[str, tuple[Servable, ServedModel]] = {}

    def versions(self, name: str) -> Mapping[int, ServedModel]:
        for model in self._models():
            if model.name == name:
                with suppress(ServingError):  # It is still loading.
                    return {1: self._serve(model)}
        return {}

    def served(self) -> list[ServedModel]:
        return [each for model in self._models() for each in self.versions(model.name).values()]

    def index(self) -> list[IndexRow]:
        return [only_row(self, model.name) for model in self._models()]

    def _serve(self, model: Servable) -> ServedModel:
        """A reload puts another model under the same name."""
        known = self._served.get(model.name)
        if known is None or known[0] is not model:
            known = self._served[model.name] = (
                model,
                ServedModel(1, DirectKind(model, self._models)),
            )
        return known[1]


def only_row(registry: ModelRegistry, name: str) -> IndexRow:
    """Returns the index's row for a model that has one version, and is never unloaded."""
    if not (served := registry.versions(name).get(1)):
        return IndexRow(name, "1", "LOADING")
    return (
        IndexRow(name, "1", "READY")
        if served.kind.is_ready
        else IndexRow(name, "1", "UNAVAILABLE", "not ready")
    )
