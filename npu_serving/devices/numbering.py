"""Merges what the sources said into one list, and gives each chip its three numbers. No I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from npu_serving.devices.card import Card

RUNTIME_FILTER = "ASCEND_RT_VISIBLE_DEVICES"
"""Logical numbers. AscendCL renumbers the chips that it lists from 0."""
MOUNT_FILTER = "ASCEND_VISIBLE_DEVICES"
"""Physical numbers: the chips that this container was given. AscendCL does not read it."""

HIGHEST_ID = 4095


@dataclass(frozen=True)
class Runtime:
    """What AscendCL sees."""

    physical_ids: Sequence[int | None]
    """One for each runtime number; only new toolkits can tell."""
    soc_version: str
    """That of runtime number 0."""


def expand_ids(text: str) -> list[int] | None:
    """`4,6` or `4-7` as numbers, each once; None if it is anything else."""
    ids: dict[int, None] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?", part)
        if not match:
            return None
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last <= HIGHEST_ID:
            return None
        ids |= dict.fromkeys(range(first, last + 1))
    return list(ids)


def given_ids(env: Mapping[str, str]) -> list[int]:
    """The chips in ASCEND_VISIBLE_DEVICES. Kubernetes may write them as `Ascend910-4`."""
    return sorted(expand_ids(re.sub(r"Ascend\w+-", "", env.get(MOUNT_FILTER, ""))) or [])


def fill_gaps(cards: Sequence[Card], others: Sequence[Card]) -> list[Card]:
    """`cards`, with what they lack taken from the same chip in `others`."""
    by_place = {(other.card, other.chip): other for other in others}
    return [_filled(card, by_place.get((card.card, card.chip), card)) for card in cards or others]


def _filled(card: Card, other: Card) -> Card:
    return replace(other, **{key: v for key, v in asdict(card).items() if v is not None})


def number_cards(
    monitored: Sequence[Card], nodes: Sequence[int], runtime: Runtime | None, env: Mapping[str, str]
) -> list[Card]:
    """Every chip that is here, in logical order."""
    cards = _in_logical_order(monitored or _unmonitored(nodes, runtime, env))
    is_filtered = bool(env.get(RUNTIME_FILTER))
    ids = _physical_ids(cards, nodes, None if is_filtered else runtime, env)
    order = _runtime_order(ids, runtime, env.get(RUNTIME_FILTER))
    for logical, card in enumerate(cards):
        runtime_id = order.index(logical) if logical in order else None
        cards[logical] = replace(card, id=ids[logical], logical_id=logical, runtime_id=runtime_id)
    first = next((card for card in cards if card.runtime_id == 0), Card())
    return [_named(_with_id_from_runtime(card, runtime), first.name, runtime) for card in cards]


def _unmonitored(
    nodes: Sequence[int], runtime: Runtime | None, env: Mapping[str, str]
) -> list[Card]:
    """Chips of which we know only that they exist."""
    if runtime is None:
        return [Card(id=node) for node in nodes]
    seen = len(runtime.physical_ids)
    if listed := _listed(env.get(RUNTIME_FILTER, ""), HIGHEST_ID)[:seen]:
        seen = max(listed[-1] + 1, seen, len(nodes or given_ids(env)))
    return [Card()] * seen


def _in_logical_order(cards: Sequence[Card]) -> list[Card]:
    # Only the order counts: npu-smi's Device column does not always start at 0.
    if all(card.logical_id is not None for card in cards):
        return sorted(cards, key=lambda card: card.logical_id or 0)
    return list(cards)


def _physical_ids(
    cards: Sequence[Card], nodes: Sequence[int], runtime: Runtime | None, env: Mapping[str, str]
) -> Sequence[int | None]:
    """From the most trusted source that accounts for every chip."""
    reported = [card.id for card in cards]
    # The nodes also overrule the driver: a container can be given a chip under another name.
    if len(nodes) == len(cards) and not set(reported) <= set(nodes):
        return nodes
    # A 910 before the A3 has one chip a board, and its boards are numbered as its nodes are.
    boards = [card.card if (card.name or "").startswith("910") else None for card in cards]
    for ids in (reported, runtime.physical_ids if runtime else (), given_ids(env), boards):
        if len(ids) == len(cards) and None not in ids:
            return ids
    return reported


def _runtime_order(
    ids: Sequence[int | None], runtime: Runtime | None, wanted: str | None
) -> list[int]:
    """The logical number behind each runtime number."""
    everything = list(range(len(ids)))
    expected = _listed(wanted, len(ids)) if wanted else everything
    if runtime is None:
        return expected
    told = runtime.physical_ids
    if None not in told and set(told) <= set(ids):
        return [ids.index(physical) for physical in told]
    # The first 310's runtime ignores the variable.
    return everything if len(expected) < len(told) == len(ids) else expected[: len(told)]


def _listed(text: str, chips: int) -> list[int]:
    """As AscendCL reads its variable: ascending, up to the first entry that is not valid."""
    listed: list[int] = []
    for entry in text.partition(" ")[0].split(","):
        if not re.fullmatch(r"[0-9]{1,9}", entry):
            break
        if not max(listed, default=-1) < int(entry) < chips:
            break
        listed.append(int(entry))
    return listed


def _with_id_from_runtime(card: Card, runtime: Runtime | None) -> Card:
    """Under a filter, AscendCL can give physical numbers only for the chips that pass it."""
    if card.id is None and runtime and card.runtime_id is not None:
        return replace(card, id=runtime.physical_ids[card.runtime_id])
    return card


def _named(card: Card, first_name: str | None, runtime: Runtime | None) -> Card:
    """AscendCL names only its first chip; that name holds for the chips that are like it."""
    if runtime and runtime.soc_version and card.name in (first_name, None):
        name = card.name or runtime.soc_version.removeprefix("Ascend")
        return replace(card, name=name, soc_version=runtime.soc_version)
    # An A3 (Ascend910) and a virtual NPU (310Pvir02) leave out the part that atc needs.
    is_whole = card.name and card.name[0].isdigit() and not card.is_virtual
    return replace(card, soc_version=f"Ascend{card.name}" if is_whole else "")
