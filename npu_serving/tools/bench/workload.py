"""What the generator sends, and how it tells a good reply."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npu_serving.client.transports.interface import ClientCall


def _status_tells_all(reply: bytes) -> int:
    return 0


@dataclass(frozen=True)
class BenchWorkload:
    calls: Sequence[ClientCall]
    """Encoded once, and sent in turn."""
    check: Callable[[bytes], int] = _status_tells_all
    """The tokens in a reply. Raises ServingError for a failure that came with a good status."""
    first_token: re.Pattern[bytes] | None = None
    """What marks text in a streamed reply."""
