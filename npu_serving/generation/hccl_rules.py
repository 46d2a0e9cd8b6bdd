"""Decides which cards can sum with HCCL, and the settings that it runs with.

The rules are from github.com/hicann/hccl: `hccl_intro.md` and `constraints.md` in its user guide.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.devices.card import Card
from npu_serving.devices.claims import try_claim

_FIRST_910 = re.compile(r"Ascend910(?!B\d|_).*")
_WIRED_TOGETHER = 4
_MB = 1 << 20


def why_no_hccl(devices: Sequence[Device], cards: Sequence[Card]) -> str | None:
    """Returns why HCCL cannot join these devices, or None. `cards` is all that the host has."""
    chip, own = devices[0].chip, [c for c in cards if c.id in {device.id for device in devices}]
    if any(card.is_virtual for card in own):
        return "HCCL does not support virtual NPUs"
    # Only a Duo has a second chip on its board. If no tool names the boards, HCCL is tried.
    is_duo = not any(card.chip is not None for card in own) or any(card.chip for card in cards)
    if chip.startswith("Ascend310") and not (chip.startswith("Ascend310P") and is_duo):
        return "of the 310 family, HCCL supports only the Atlas 300I Duo"
    groups = {device.id // _WIRED_TOGETHER for device in devices}
    is_wired = len(devices) == 8 or (len(devices) in (2, 4) and len(groups) == 1)
    if _FIRST_910.fullmatch(chip) and not is_wired:
        return f"HCCL joins all 8 cards of an {chip}, or 2 or 4 from within 0 to 3 or 4 to 7"
    return None


def hccl_environment(largest_sum: int) -> dict[str, str]:
    """Returns HCCL's variables for sums of up to that many bytes. The user's own values win."""
    ours = {
        # All ranks are in one process. By default HCCL would listen on a public interface.
        "HCCL_SOCKET_IFNAME": "lo",
        "HCCL_BUFFSIZE": str(-(-largest_sum // _MB)),
    }
    return {name: os.environ.get(name) or value for name, value in ours.items()}


def hccl_bytes(environment: Mapping[str, str]) -> int:
    """Returns what a communicator takes on each card: a buffer to send and one to receive."""
    megabytes = environment.get("HCCL_BUFFSIZE", "")
    return 2 * _MB * int(megabytes) if megabytes.isdecimal() else 0


def claim_hccl(devices: Sequence[Device]) -> ExitStack:
    """Reserves HCCL on these cards until the result is closed, or raises ServingError.

    A second process fails to join on a shared card, and its other ranks then wait for minutes.
    """
    may_share = os.environ.get("HCCL_NPU_SOCKET_PORT_RANGE")  # With a newer chip and driver.
    with ExitStack() as claims:
        for device in () if may_share else devices:
            if not (claim := try_claim(f"davinci{device.id}/hccl")):
                message = f"another process uses HCCL on {device}, and a card allows only one"
                raise ServingError(Cause.UNAVAILABLE, message)
            claims.push(claim)
        return claims.pop_all()
