"""What a served model needs of whatever runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from npu_serving.core.request import BatchLayout, Request
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.model import DeployedModel
from npu_serving.formats.triton.schema import Config
from npu_serving.scheduling.scheduler import BatchingQueue
from npu_serving.scheduling.stats import ModelStats, stats_of

if TYPE_CHECKING:
    from npu_serving.generation.model import LanguageModel


class ModelKind(ABC):
    graph = Signature((), ())
    """The model file's own tensors, if it has any."""
    models: Sequence[DeployedModel] = ()
    language: "LanguageModel | None" = None
    limits_rows = True
    answers_plain_calls = False
    """Though it is decoupled."""

    def __init__(self, config: Config) -> None:
        self.config = config
        """Complete once the engine has loaded."""
        self.stats = (
            stats_of(config.name)
            if config.platform == "ensemble" and not config.HasField("ensemble_scheduling")
            else ModelStats()
        )

    @abstractmethod
    def submit(self, request: Request) -> None:
        """The request has passed the contract, and has its layout."""

    def batching_queue(self, inputs: Tensors, layout: BatchLayout) -> BatchingQueue | None:
        """As `Joinable.batching_queue`."""
        return None

    @property
    @abstractmethod
    def is_ready(self) -> bool: ...

    @property
    def queued(self) -> int:
        return sum(model.queued for model in self.models)

    @property
    def has_sequences(self) -> bool:
        return False

    def holds(self, sequence: int | str) -> bool:
        return False

    def status(self) -> dict[str, Any]:
        """For `/status`, what its `models` cannot tell."""
        return {}

    async def load(self) -> None:  # noqa: B027
        """Raises ServingError, and then still needs `unload`."""

    async def unload(self) -> None:  # noqa: B027
        """At once. The store has waited for its requests."""
