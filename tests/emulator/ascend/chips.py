"""The chips that can be emulated, and the `--cards` syntax."""

import re
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    """As npu-smi shows it."""
    soc: str
    memory_mb: int
    idle_mb: int
    has_hbm: bool
    chips_a_card: int = 1
    first_card: int = 0
    card_step: int = 1


def _kinds(names, *details, **more):
    return {name: Kind(name, f"Ascend{name}", *details, **more) for name in names.split()}


# On a 310 or 310P the card id is arbitrary, so here it never equals the chip's number.
KINDS = {
    **_kinds("310", 8192, 2703, False, chips_a_card=4, first_card=215),
    **_kinds("310P1 310P3", 21527, 1074, False, first_card=2144, card_step=32),
    **_kinds("310B1 310B2 310B3 310B4", 15609, 3628, False),
    **_kinds("910A 910B 910ProA 910ProB 910PremiumA", 32768, 0, True),
    **_kinds("910B1 910B2 910B2C 910B3 910B4-1", 65536, 3162, True),
    **_kinds("910B4", 32768, 2828, True),
    **{
        f"910_{number}": Kind("Ascend910", f"Ascend910_{number}", 65536, 3162, True, 2)
        for number in (9362, 9372, 9381, 9382, 9391, 9392)
    },
    "310Pvir02": Kind("310Pvir02", "Ascend310P3", 6144, 0, False, first_card=2144, card_step=32),
    "310P-duo": Kind("310P3", "Ascend310P3", 44280, 1475, False, 2, 1792, 32),
}
SOC_VERSIONS = sorted({kind.soc for kind in KINDS.values()})
MOST_CHIPS = 64

_SHORT_NAMES = {"910": "910A", "310P": "310P3", "310B": "310B4", "A3": "910_9382"}


def parse_cards(text):
    """`910:4,5,6,7` or `910:4-7` as a kind of chip and its physical numbers, ascending."""
    name, _, listed = text.partition(":")
    name = _SHORT_NAMES.get(name.upper(), name)
    kind = next((kind for key, kind in KINDS.items() if key.lower() == name.lower()), None)
    if kind is None:
        raise ValueError(f"no chip is called {name!r}; use {', '.join([*_SHORT_NAMES, *KINDS])}")
    numbers = set()
    for part in listed.split(",") if listed else []:
        found = re.fullmatch(r"([0-9]{1,2})(?:-([0-9]{1,2}))?", part)
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1)
        if not span or span[-1] >= MOST_CHIPS:
            raise ValueError(f"{part!r} is no card number from 0 to {MOST_CHIPS - 1}")
        numbers.update(span)
    if ":" not in text:
        raise ValueError(f"{text!r} lists no cards; write it as {text}:0")
    return kind, sorted(numbers)
