"""What a server runs. The server itself knows only sockets, signals and reports."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from npu_serving.deployment.model import DeployedModel
from npu_serving.models.registry import ModelRegistry
from npu_serving.scheduling.admission import Admission
from npu_serving.scheduling.stats import ModelStats
from npu_serving.server.status import Document, model_status
from npu_serving.transport.routes import Routes

Samples = Iterable[tuple[Mapping[str, str], float]]
"""A metric's values, each with its labels."""


class Workload(ABC):
    registry: ModelRegistry
    stock_labels: Mapping[str, str] = MappingProxyType({"model": "general", "version": "0"})
    """Of the `pd_*` metrics."""

    @property
    @abstractmethod
    def models(self) -> Sequence[DeployedModel]: ...

    @abstractmethod
    def add_to(self, routes: Routes, admission: Admission) -> None:
        """Called before `load`: until that ends, its handlers refuse calls or hold them."""

    @abstractmethod
    async def load(self) -> None: ...

    @abstractmethod
    async def unload(self) -> None:
        """Called even if `load` failed or was cancelled."""

    @property
    def is_ready(self) -> bool:
        return all(model.is_ready for model in self.models)

    def model_statuses(self) -> list[Document]:
        return list(map(model_status, self.models))

    def stats(self) -> list[tuple[str, str, ModelStats]]:
        """Returns the name, version and statistics of all that it serves."""
        return [(each.name, each.version, each.stats) for each in self.registry.served()]

    def status(self) -> dict[str, Any]:
        """Further keys for `/status`."""
        return {}

    def metrics(self) -> Iterable[tuple[str, str, Samples]]:
        """Further metrics, each a name, a meaning and samples."""
        return ()

    def outline(self) -> Iterable[str]:
        """Further lines for a dry run's report."""
        return ()
