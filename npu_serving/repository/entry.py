"""One model's loaded versions, and the state of those that are not."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from npu_serving.core.errors import ServingError
from npu_serving.models.registry import IndexRow
from npu_serving.models.served_model import ServedModel
from npu_serving.repository.definition import ModelDefinition
from npu_serving.repository.folders import Stamp
from npu_serving.repository.loader import LoadedVersion

UNLOADED = "unloaded"
_LONGEST_RETRY_SECONDS = 300


@dataclass
class ModelEntry:
    name: str
    copies: dict[int, LoadedVersion] = field(default_factory=dict)
    served: dict[int, ServedModel] = field(default_factory=dict)
    """The same, as each request looks them up."""
    leaving: list[LoadedVersion] = field(default_factory=list)
    definition: ModelDefinition | None = None
    """Of the last load that succeeded."""
    tried: Stamp | None = None
    """The folder, as the last load found it."""
    failure: ServingError | None = None
    has_tried_versions: bool = False
    """A load has got past its config, and it is no ensemble."""
    failed_at_start: bool = False
    """It has been neither loaded nor unloaded since."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each version that has been tried is unavailable. The empty version is the whole model."""
    loading: list[str] = field(default_factory=list)
    is_named: bool = False
    """Somebody asked for it, and not only for an ensemble that has it."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _retry_at: float = math.inf
    _retry_delay: float = 0.0

    def is_settled(self, stamp: Stamp) -> bool:
        """Whether another load of a folder in that state would be in vain."""
        return self.tried == stamp and time.monotonic() < self._retry_at

    def retry_later(self, first_delay: float) -> None:
        self._retry_delay = min(2 * self._retry_delay or first_delay, _LONGEST_RETRY_SECONDS)
        self._retry_at = time.monotonic() + self._retry_delay

    def stop_retrying(self) -> None:
        self._retry_at, self._retry_delay = math.inf, 0.0

    def rows(self) -> list[IndexRow]:
        states = {version: ("UNAVAILABLE", why) for version, why in self.reasons.items()}
        states |= {each.served.version: ("UNLOADING", "") for each in self.leaving}
        states |= dict.fromkeys(self.loading, ("LOADING", ""))
        for served in self.served.values():
            is_ready = served.kind.is_ready
            states[served.version] = ("READY", "") if is_ready else ("UNAVAILABLE", "not ready")
        if len(states) > 1 and (self.served or self.loading):
            states.pop("", None)
        in_order = sorted(states, key=lambda version: int(version or -1))
        return [IndexRow(self.name, version, *states[version]) for version in in_order]

    def replace_with(self, copies: dict[int, LoadedVersion]) -> list[LoadedVersion]:
        """Gives those that must now retire."""
        old = {
            number: each for number, each in self.copies.items() if copies.get(number) is not each
        }
        self.copies, self.failure, self.failed_at_start = copies, None, False
        self.stop_retrying()
        self.served = {number: each.served for number, each in copies.items()}
        self.reasons = {
            version: UNLOADED for version, why in self.reasons.items() if why == UNLOADED
        }
        self.reasons |= dict.fromkeys(map(str, old), UNLOADED)
        self.leaving += old.values()
        self.find_draining_versions()
        return list(old.values())

    def find_draining_versions(self) -> None:
        """A sequence's next step may come to its own version's successor, or to the latest."""
        for number, served in self.served.items():
            is_latest = number == max(self.served)
            served.draining_versions = [
                each.served
                for each in reversed(self.leaving)
                if each.served.kind.has_sequences
                and (is_latest or each.served.version == served.version)
            ]
        for each in self.leaving:
            each.served.draining_versions = []
