"""Chooses the Ascend cards for a model."""

import logging
import weakref
from collections.abc import Iterable, Sequence
from typing import Literal

from npu_serving.core.device import Device
from npu_serving.core.errors import bad_setup, quoted, unavailable
from npu_serving.core.text import retype_hint
from npu_serving.devices.card import Card
from npu_serving.devices.claims import try_claim
from npu_serving.devices.discovery import Survey, survey
from npu_serving.devices.numbering import expand_ids

log = logging.getLogger(__name__)

# Lower is better. 310B boards often show Alarm and still run, so only Critical rules a card out.
_HEALTH_RANK = {"ok": 0, "warning": 1, "alarm": 3, "critical": 4}
_UNKNOWN_RANK = 2
_SLOTS_A_CARD = 64


def parse_npu_ids(text: str) -> tuple[int, ...] | Literal["all", "auto"]:
    word = text.strip().lower()
    if word == "all":
        return "all"
    if word == "auto":
        return "auto"
    if ids := expand_ids(text):
        return tuple(ids)
    raise bad_setup(
        f"--npu_ids {quoted(text)} is not a choice of cards; "
        f"give the N of each /dev/davinciN, as in 4,6 or 4-7, or all, or auto{retype_hint(text)}"
    )


def choose_cards(npu_ids: str | None, runtime_ids: Sequence[int] = ()) -> list[Device]:
    """The cards that `--npu_ids` names, or else `--gpu_ids`, or else the best one.

    For as long as the caller keeps a returned Device, `auto` in any process on the host counts
    its card as shared.
    """
    wanted = None if npu_ids is None else parse_npu_ids(npu_ids)
    return choose_from(survey(), wanted, runtime_ids)


def choose_from(
    host: Survey,
    wanted: tuple[int, ...] | Literal["all", "auto"] | None,
    runtime_ids: Sequence[int] = (),
) -> list[Device]:
    named: list[Card] = []
    # A card that is not there is a mistake even while the others cannot be used.
    if (host.cards or host.hidden) and isinstance(wanted, tuple):
        named = [_by_id(host, number) for number in wanted]
    elif host.cards and wanted is None:
        named = [_by_runtime_id(host, number) for number in dict.fromkeys(runtime_ids)]
    if host.problem:
        raise unavailable(host.problem)
    if named:
        return [_take_slot([card]) for card in named]
    working = _working(host.cards)
    if wanted == "all":
        return [_take_slot([card]) for card in working]
    best = min(map(_health_rank, working))
    return [_take_slot([card for card in working if _health_rank(card) == best])]


def _by_id(host: Survey, number: int) -> Card:
    for card in host.cards:
        if _number(card) == number:
            return card
    reason = next((why for card, why in host.hidden.items() if card.id == number), None)
    cards = host.cards or list(host.hidden)
    may_exist = any(card.id is None for card in cards) or (reason and not host.cards)
    if host.problem and may_exist:
        raise unavailable(host.problem)
    if reason:
        found = f"is hidden ({reason}); the cards that can be used are"
    else:
        found = "does not exist here; the cards that exist are"
    raise bad_setup(
        f"--npu_ids names card {number}, but /dev/davinci{number} {found} "
        f"{_joined(map(_number, cards))}"
    )


def _by_runtime_id(host: Survey, number: int) -> Card:
    for card in host.cards:
        if card.runtime_id == number:
            return card
    existing = _joined(f"{card.runtime_id} (/dev/davinci{_number(card)})" for card in host.cards)
    raise bad_setup(
        f"--gpu_ids names card {number} in AscendCL's numbering, where the cards that can be "
        f"used are {existing}; --npu_ids takes the N of /dev/davinciN"
    )


def _working(cards: Sequence[Card]) -> list[Card]:
    working = [card for card in cards if _health_rank(card) < _HEALTH_RANK["critical"]]
    failed = _joined(f"npu:{_number(card)}" for card in cards if card not in working)
    if not working:
        raise unavailable(
            f"every card's health is Critical ({failed}); "
            "`npu-smi info -t health -i CARD` gives the fault"
        )
    if failed:
        log.warning("leaving out %s, whose health is Critical", failed)
    return working


def _take_slot(cards: Sequence[Card]) -> Device:
    """The card that offers the most memory once it is shared with the models already placed.

    Models that start together see the same free memory, since none has loaded yet. So each card
    has numbered slots, the nth worth an nth of that memory, and we claim the best that is open.
    """
    slots = [(card, nth) for nth in range(1, _SLOTS_A_CARD + 1) for card in cards]
    slots.sort(key=lambda slot: -(slot[0].memory_free_mb or 1) / slot[1])
    for card, nth in slots:
        if claim := try_claim(f"davinci{_number(card)}/{nth}"):
            device = _device(card)
            weakref.finalize(device, claim.close)
            return device
    return _device(slots[0][0])


def _device(card: Card) -> Device:
    numbers = _number(card), card.runtime_id or 0
    device = Device("npu", *numbers, card.soc_version, card.pci_address, card.is_virtual)
    if card.id is None:
        log.warning("no source gives the cards' physical numbers, so %s is a logical one", device)
    if card.health and _health_rank(card):
        log.warning("the health of %s is %s", device, card.health)
    return device


def _number(card: Card) -> int:
    return (card.logical_id or 0) if card.id is None else card.id


def _health_rank(card: Card) -> int:
    return _HEALTH_RANK.get((card.health or "").lower(), _UNKNOWN_RANK)


def _joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
