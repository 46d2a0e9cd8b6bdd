"""Binds to DCMI, the driver's management library, for each chip's numbers, health and load.

It opens no device and needs no toolkit. A call can hang, so it is for child processes only.
Names and layouts are those of the driver's dcmi_interface_api.h.
"""

import ctypes
from collections.abc import Iterator
from ctypes import POINTER, c_char, c_int, c_ubyte, c_uint, c_ulong, c_ulonglong
from typing import Any

LIBRARY = "libdcmi.so"

_MAX_CARDS = 64
_AI_CORE = 2
_HEALTH = {0: "OK", 1: "Warning", 2: "Alarm", 3: "Critical"}


class ChipInfo(ctypes.Structure):
    _fields_ = (
        ("chip_type", c_char * 32),
        ("chip_name", c_char * 32),
        ("chip_ver", c_char * 32),
        ("aicore_cnt", c_uint),
    )


class HbmInfo(ctypes.Structure):
    _fields_ = (
        ("memory_size", c_ulonglong),
        ("freq", c_uint),
        ("memory_usage", c_ulonglong),
        ("temp", c_int),
        ("bandwith_util_rate", c_uint),
    )


class MemoryInfo(ctypes.Structure):
    _fields_ = (
        ("memory_size", c_ulonglong),
        ("memory_available", c_ulonglong),
        ("freq", c_uint),
        ("hugepagesize", c_ulong),
        ("hugepages_total", c_ulong),
        ("hugepages_free", c_ulong),
        ("utiliza", c_uint),
        ("reserve", c_ubyte * 60),
    )


class PcieInfo(ctypes.Structure):
    _fields_ = (
        ("venderid", c_uint),
        ("subvenderid", c_uint),
        ("deviceid", c_uint),
        ("subdeviceid", c_uint),
        ("domain", c_int),
        ("bdf_busid", c_uint),
        ("bdf_deviceid", c_uint),
        ("bdf_funcid", c_uint),
        ("reserve", c_ubyte * 32),
    )


_INT_OUT = POINTER(c_int)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dcmi_init": (),
    "dcmi_get_card_list": (_INT_OUT, _INT_OUT, c_int),
    "dcmi_get_card_num_list": (_INT_OUT, _INT_OUT, c_int),
    "dcmi_get_device_id_in_card": (c_int, _INT_OUT, _INT_OUT, _INT_OUT),
    "dcmi_get_device_logic_id": (_INT_OUT, c_int, c_int),
    "dcmi_get_device_phyid_from_logicid": (c_uint, POINTER(c_uint)),
    "dcmi_get_device_chip_info": (c_int, c_int, POINTER(ChipInfo)),
    "dcmi_get_device_health": (c_int, c_int, POINTER(c_uint)),
    "dcmi_get_device_utilization_rate": (c_int, c_int, c_int, POINTER(c_uint)),
    "dcmi_get_device_hbm_info": (c_int, c_int, POINTER(HbmInfo)),
    "dcmi_get_device_memory_info_v3": (c_int, c_int, POINTER(MemoryInfo)),
    "dcmi_get_device_pcie_info_v2": (c_int, c_int, POINTER(PcieInfo)),
}
"""Argument types. Each returns an int, 0 for success."""


class Dcmi:
    """Reads the chips through DCMI. A value that the chip or the driver lacks is None."""

    def __init__(self, path: str = LIBRARY) -> None:
        self._library = ctypes.CDLL(path)
        self._require("dcmi_init")

    def chips(self) -> Iterator[tuple[int, int]]:
        """The (card, chip) of each NPU."""
        count, cards = c_int(), (c_int * _MAX_CARDS)()
        is_new = hasattr(self._library, "dcmi_get_card_list")
        list_cards = "dcmi_get_card_list" if is_new else "dcmi_get_card_num_list"
        self._require(list_cards, count, cards, _MAX_CARDS)
        for card in cards[: count.value]:
            chips = c_int()
            self._require("dcmi_get_device_id_in_card", card, chips, c_int(), c_int())
            yield from ((card, chip) for chip in range(chips.value))

    def logical_id(self, card: int, chip: int) -> int | None:
        number = c_int()
        return number.value if self._ask("dcmi_get_device_logic_id", number, card, chip) else None

    def physical_id(self, logical_id: int) -> int | None:
        number = c_uint()
        known = self._ask("dcmi_get_device_phyid_from_logicid", logical_id, number)
        return number.value if known else None

    def name(self, card: int, chip: int) -> str | None:
        info = ChipInfo()
        known = self._ask("dcmi_get_device_chip_info", card, chip, info)
        return info.chip_name.decode(errors="replace") if known else None

    def health(self, card: int, chip: int) -> str | None:
        state = c_uint()
        known = self._ask("dcmi_get_device_health", card, chip, state)
        return _HEALTH.get(state.value, "UNKNOWN") if known else None

    def aicore_percent(self, card: int, chip: int) -> int | None:
        rate = c_uint()
        known = self._ask("dcmi_get_device_utilization_rate", card, chip, _AI_CORE, rate)
        return rate.value if known and rate.value <= 100 else None

    def memory_mb(self, card: int, chip: int) -> tuple[int, int] | None:
        """Used and total: of HBM where the chip has it, else of DDR."""
        hbm, ddr = HbmInfo(), MemoryInfo()
        if self._ask("dcmi_get_device_hbm_info", card, chip, hbm) and hbm.memory_size:
            return hbm.memory_usage, hbm.memory_size
        if self._ask("dcmi_get_device_memory_info_v3", card, chip, ddr) and ddr.memory_size:
            return max(ddr.memory_size - ddr.memory_available, 0), ddr.memory_size
        return None

    def pci_address(self, card: int, chip: int) -> str | None:
        """As sysfs spells it."""
        at = PcieInfo()
        if not self._ask("dcmi_get_device_pcie_info_v2", card, chip, at):
            return None
        return f"{at.domain:04x}:{at.bdf_busid:02x}:{at.bdf_deviceid:02x}.{at.bdf_funcid:x}"

    def _ask(self, name: str, *arguments: object) -> bool:
        return hasattr(self._library, name) and self._call(name, *arguments) == 0

    def _require(self, name: str, *arguments: object) -> None:
        if code := self._call(name, *arguments):
            raise RuntimeError(f"{name} returned {code}")

    def _call(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name)
        function.argtypes = SIGNATURES[name]
        return int(function(*arguments))
