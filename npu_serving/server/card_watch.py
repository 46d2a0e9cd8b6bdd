"""The cards' health, memory and load: read only when asked for, and never waited for long."""

import logging

from npu_serving.core.errors import ServingError
from npu_serving.core.reading import Reading
from npu_serving.devices.card import Card

log = logging.getLogger(__name__)

_FRESH_SECONDS = 2


class CardWatch(Reading[list[Card]]):
    def __init__(self) -> None:
        super().__init__(self._read_cards, [], _FRESH_SECONDS)

    def _read_cards(self) -> list[Card]:
        from npu_serving.devices.discovery import read_usage

        try:
            return read_usage()
        except ServingError as error:
            log.debug("the cards cannot be read: %s", error)
            return self.last
