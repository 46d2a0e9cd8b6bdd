"""Says what is at fault for each AscendCL error code, and what to do about it.

The numbers are Huawei's. The classes and remedies are our own judgement.
"""

from dataclasses import dataclass
from enum import Enum, auto

from npu_serving.core.errors import Cause

WAIT_TIMED_OUT = 507046
"""The host stopped waiting, and the stream's work goes on."""


class Fault(Enum):
    """Names what is to blame for an AscendCL error."""

    MISUSE = auto()
    REQUEST = auto()
    MODEL_FILE = auto()
    MEMORY = auto()
    SETUP = auto()
    KERNEL = auto()
    """The input, the model or the card: only a known good input can tell which."""
    CARD = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class ErrorMeaning:
    fault: Fault
    text: str
    remedy: str = ""

    def cause(self, loading: bool = False) -> Cause:
        at_load, in_a_run = _CAUSES[self.fault]
        return at_load if loading else in_a_run


# At load, and in a run. UNSUPPORTED at load has the model compiled again, which takes minutes.
_CAUSES = {
    Fault.MISUSE: (Cause.UNSUPPORTED, Cause.ENGINE),
    Fault.REQUEST: (Cause.UNSUPPORTED, Cause.ENGINE),
    Fault.MODEL_FILE: (Cause.UNSUPPORTED, Cause.ENGINE),
    Fault.MEMORY: (Cause.UNAVAILABLE, Cause.ENGINE),
    Fault.SETUP: (Cause.UNAVAILABLE, Cause.UNAVAILABLE),
    Fault.KERNEL: (Cause.CRASH, Cause.CRASH),
    Fault.CARD: (Cause.DEVICE, Cause.DEVICE),
    # After an error that we cannot place, only a new worker is known to be sound.
    Fault.UNKNOWN: (Cause.UNSUPPORTED, Cause.CRASH),
}

_LOGS = "see the CANN logs in ~/ascend/log"
_REPORT = "please report this, with the CANN logs in ~/ascend/log"
_RECOMPILE = "compile it again for this chip and toolkit"
_CHECK_INPUT = "check the input for values out of range, such as token ids"
_CHECK_CARD = "check the card's health with npu-smi info"

_TABLE: dict[tuple[int, ...], ErrorMeaning] = {
    (100000, 107000, 145000): ErrorMeaning(Fault.MISUSE, "an argument was refused", _LOGS),
    (100001,): ErrorMeaning(Fault.MISUSE, "AscendCL is not initialised", _REPORT),
    (100011, 145003): ErrorMeaning(Fault.MISUSE, "no such model id", _REPORT),
    (107002, 107003, 107004): ErrorMeaning(Fault.MISUSE, "wrong context", _REPORT),
    (107008, 200003): ErrorMeaning(Fault.MISUSE, "misaligned memory", _REPORT),
    (107017,): ErrorMeaning(Fault.MISUSE, "invalid handle", _REPORT),
    (145013,): ErrorMeaning(Fault.REQUEST, "the model has no such gear"),
    (145021,): ErrorMeaning(Fault.REQUEST, "the model does not take this shape"),
    (145022,): ErrorMeaning(Fault.REQUEST, "the model does not take this type"),
    (100017, 100018): ErrorMeaning(Fault.REQUEST, "the inputs or outputs differ from the model's"),
    (100003, 145002): ErrorMeaning(Fault.MODEL_FILE, "the .om cannot be read", "check its path"),
    (100012, 100013, 145006): ErrorMeaning(Fault.MODEL_FILE, "the .om is damaged", _RECOMPILE),
    (545001,): ErrorMeaning(Fault.MODEL_FILE, "the .om would not load", _RECOMPILE),
    (500002,): ErrorMeaning(Fault.MODEL_FILE, "the graph engine failed", _LOGS),
    (207001, 200000, 245000, 245002): ErrorMeaning(Fault.MEMORY, "out of memory"),
    (207008,): ErrorMeaning(
        Fault.MEMORY, "the card has no streams left", "load fewer models on it"
    ),
    (107001,): ErrorMeaning(Fault.SETUP, "no such device", "npu-serving devices lists the cards"),
    (207004,): ErrorMeaning(
        Fault.SETUP,
        "no card is visible",
        "mount /dev/davinciN, and give ASCEND_RT_VISIBLE_DEVICES logical numbers, from 0",
    ),
    (207006,): ErrorMeaning(
        Fault.SETUP, "permission denied", "add this user to the driver's group, HwHiAiUser"
    ),
    (507008,): ErrorMeaning(
        Fault.SETUP,
        "the chip cannot be read",
        "another container probably holds this card, or a mount is missing",
    ),
    (507033,): ErrorMeaning(
        Fault.SETUP,
        "the card would not start",
        "another container may hold it, or the driver does not match the toolkit",
    ),
    (507011,): ErrorMeaning(Fault.KERNEL, "the execution failed", _CHECK_INPUT),
    (507015, 507035, 507018): ErrorMeaning(
        Fault.KERNEL, "a kernel raised an exception", _CHECK_INPUT
    ),
    (507014, 507034, 507017): ErrorMeaning(Fault.KERNEL, "a kernel timed out", _LOGS),
    (107020, WAIT_TIMED_OUT): ErrorMeaning(Fault.KERNEL, "the execution timed out", _LOGS),
    (507010,): ErrorMeaning(Fault.CARD, "the card's heartbeat was lost", _CHECK_CARD),
    (507013,): ErrorMeaning(Fault.CARD, "a DMA copy failed", _CHECK_CARD),
    (507053, 507054): ErrorMeaning(Fault.CARD, "the card's memory failed", _CHECK_CARD),
    (507056,): ErrorMeaning(Fault.CARD, "the card's link failed", _CHECK_CARD),
    (507899, 500004): ErrorMeaning(Fault.CARD, "the driver failed", _CHECK_CARD),
}
MEANINGS = {code: meaning for codes, meaning in _TABLE.items() for code in codes}


def meaning_of(code: int) -> ErrorMeaning:
    return MEANINGS.get(code, ErrorMeaning(Fault.UNKNOWN, "an unlisted error", _LOGS))
