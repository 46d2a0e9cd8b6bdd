"""The workload of `--model`, where that is a language model."""

from collections.abc import Mapping, Sequence

from npu_serving.deployment.model import DeployedModel
from npu_serving.generation.options import LanguagePlan
from npu_serving.models.fixed import only_row
from npu_serving.models.kinds.language import LanguageKind
from npu_serving.models.registry import IndexRow, ModelRegistry
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.paddle.chooser import Chooser
from npu_serving.scheduling.admission import Admission
from npu_serving.server.status import Document, served_status
from npu_serving.server.workload import Workload
from npu_serving.transport.routes import Routes


class _One(ModelRegistry):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.loaded: list[ServedModel] = []

    def versions(self, name: str) -> Mapping[int, ServedModel]:
        return dict(enumerate(self.loaded, start=1)) if name == self.name else {}

    def index(self) -> list[IndexRow]:
        return [only_row(self, self.name)]

    def served(self) -> list[ServedModel]:
        return self.loaded


class OneLanguageModel(Workload):
    def __init__(self, plan: LanguagePlan, aliases: Mapping[str, str]) -> None:
        self._kind = LanguageKind(plan)
        self.registry = self._one = _One(plan.name)
        self.registry.aliases = aliases

    @property
    def models(self) -> Sequence[DeployedModel]:
        return ()

    @property
    def is_ready(self) -> bool:
        return self._kind.is_ready

    def add_to(self, routes: Routes, admission: Admission) -> None:
        Chooser(self.registry, admission, None).add_to(routes)

    async def load(self) -> None:
        await self._kind.load()
        self._one.loaded = [ServedModel(1, self._kind)]

    async def unload(self) -> None:
        await self._kind.unload()

    def model_statuses(self) -> list[Document]:
        return list(map(served_status, self._one.loaded))
