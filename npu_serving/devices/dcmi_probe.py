"""Reads DCMI in a child. Its argument is the library's path."""

import os
import sys
from dataclasses import asdict

from npu_serving.cann.dcmi import Dcmi
from npu_serving.devices.card import Card
from npu_serving.devices.probe import answer


def _read_cards() -> list[dict[str, object]]:
    # Huawei does not support DCMI under this filter, and we want the unfiltered numbers.
    os.environ.pop("ASCEND_RT_VISIBLE_DEVICES", None)
    dcmi = Dcmi(sys.argv[1])
    return [asdict(_read_card(dcmi, card, chip)) for card, chip in dcmi.chips()]


def _read_card(dcmi: Dcmi, card: int, chip: int) -> Card:
    logical_id = dcmi.logical_id(card, chip)
    used, total = dcmi.memory_mb(card, chip) or (None, None)
    return Card(
        id=None if logical_id is None else dcmi.physical_id(logical_id),
        card=card,
        chip=chip,
        name=dcmi.name(card, chip),
        health=dcmi.health(card, chip),
        memory_used_mb=used,
        memory_total_mb=total,
        aicore_percent=dcmi.aicore_percent(card, chip),
        logical_id=logical_id,
        pci_address=dcmi.pci_address(card, chip),
    )


if __name__ == "__main__":
    answer(_read_cards)
