"""What a protocol may ask of the models that a server has, however they were loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from npu_serving.core.errors import Cause, ServingError, quoted
from npu_serving.core.request import Request
from npu_serving.models.contract import Contract
from npu_serving.models.custom_metrics import CustomMetrics
from npu_serving.models.served_model import ServedModel


class IndexRow(NamedTuple):
    """Of the index. A model that was never loaded has only a name."""

    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class ModelRegistry(ABC):
    def __init__(self) -> None:
        self.custom_metrics = CustomMetrics()
        self.changes = 0
        """Rises whenever a repository's model comes or goes."""
        self.aliases: Mapping[str, str] = {}
        """Further names for OpenAI's clients, such as a model's whole name on the hub."""

    @abstractmethod
    def versions(self, name: str) -> Mapping[int, ServedModel]:
        """Those that are loaded."""

    @abstractmethod
    def index(self) -> list[IndexRow]:
        """A repository's folders are those that the last `scan` found."""

    async def scan(self) -> ServingError | None:
        """Looks at which models are on disk. Gives the reason if some cannot be listed."""
        return None

    def rows_of(self, name: str) -> list[IndexRow]:
        """Those that have a state."""
        return [row for row in self.index() if row.name == name]

    @abstractmethod
    def served(self) -> list[ServedModel]: ...

    def find(self, name: str, version: str = "") -> ServedModel:
        """With no version, the highest."""
        versions = self.versions(name)
        number = version_number(version) if version else max(versions, default=0)
        if number not in versions:
            raise self._absence(name, version and str(number))
        return versions[number]

    def open(
        self,
        name: str,
        version: str,
        use: Callable[[ServedModel], None],
        fail: Callable[[ServingError], None],
    ) -> None:
        """As `find`, but a registry that loads on demand answers once it has."""
        try:
            served = self.find(name, version)
        except ServingError as error:
            fail(error)
        else:
            use(served)

    def submit(self, name: str, version: str, request: Request) -> None:
        self.open(name, version, lambda served: served.submit(request), request.finish)

    def is_model_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.find(name, version).kind.is_ready
        except ServingError:
            return False

    def can_serve(self, name: str, version: str) -> bool:
        return self.is_model_ready(name, version)

    async def contract_of(self, name: str, version: str) -> Contract:
        """Of an ensemble's member."""
        return self.find(name, version).contract

    async def load(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        raise no_control()

    async def unload(self, name: str, with_dependents: bool) -> None:
        raise no_control()

    def _absence(self, name: str, version: str) -> ServingError:
        rows = self.rows_of(name)
        subject = f"Request for unknown model: {quoted(name)}"
        if version:
            subject += f" version {version}"
            rows = [row for row in rows if row.version in (version, "")]
        if not rows:
            return ServingError(Cause.NOT_FOUND, f"{subject} is not found")
        if any(row.state == "LOADING" for row in rows):
            return ServingError(
                Cause.UNAVAILABLE, f"{subject} is not at ready state: it is loading"
            )
        if version and rows[0].version:
            return ServingError(Cause.UNAVAILABLE, f"{subject} is not at ready state")
        return ServingError(Cause.NOT_FOUND, f"{subject} has no available versions")


def version_number(version: str) -> int:
    if not (version.isascii() and version.isdigit() and len(version) < 19):
        raise ServingError(
            Cause.INVALID_INPUT, f"a model's version is a whole number, but got {quoted(version)}"
        )
    return int(version)


def no_control() -> ServingError:
    return ServingError(
        Cause.UNAVAILABLE,
        "explicit model load / unload is not allowed if polling is enabled, or with no "
        "repository; start with --model-repository and --model-control-mode=explicit",
    )
