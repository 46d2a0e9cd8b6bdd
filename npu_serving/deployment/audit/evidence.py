"""Decides when the disagreements that an audit has seen are enough to turn a step off."""

from collections import deque
from dataclasses import dataclass

from npu_serving.deployment.audit.blaming import Disagreement

_REMEMBERED = 32
_LEAST_INPUTS = 3
_LEAST_SHARE = 0.25


@dataclass(frozen=True)
class _Entry:
    digest: str
    was_batched: bool
    disagreement: Disagreement | None


class Evidence:
    """The results of the latest samples. An input that comes again counts once."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_REMEMBERED)

    def add(self, digest: str, was_batched: bool, disagreement: Disagreement | None) -> None:
        entry = _Entry(digest, was_batched, disagreement)
        if entry not in self._entries:
            self._entries.append(entry)

    def is_enough(self, latest: Disagreement, may_leave_device: bool) -> bool:
        """Rounding can decide a near tie, so only a large share of such inputs shows a fault."""
        if latest.is_certain and not may_leave_device:
            return True
        relevant = [e for e in self._entries if e.was_batched or latest.step != "batching"]
        against = [e for e in relevant if e.disagreement and e.disagreement.step == latest.step]
        certain = {e.digest for e in against if e.disagreement and e.disagreement.is_certain}
        inputs = len({each.digest for each in against})
        is_common = inputs >= max(_LEAST_INPUTS, _LEAST_SHARE * len(relevant))
        return is_common or len(certain) >= _LEAST_INPUTS
