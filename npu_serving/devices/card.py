"""Describes one Ascend chip, and the several numbers that it goes by."""

from dataclasses import dataclass

_JSON_KEYS = (
    "id",
    "card",
    "chip",
    "name",
    "health",
    "memory_used_mb",
    "memory_total_mb",
    "aicore_percent",
)


@dataclass(frozen=True)
class Card:
    """Describes one chip, so a board may be two of these. What no source reported is None."""

    id: int | None = None
    """The physical number: the N of /dev/davinciN."""
    card: int | None = None
    """The board's number in npu-smi and DCMI."""
    chip: int | None = None
    """The chip's place on its board."""
    name: str | None = None
    health: str | None = None
    """OK, Warning, Alarm, Critical or UNKNOWN."""
    memory_used_mb: int | None = None
    memory_total_mb: int | None = None
    aicore_percent: int | None = None
    logical_id: int | None = None
    """Its rank among the chips that this host or container sees."""
    runtime_id: int | None = None
    """What aclrtSetDevice takes; None if ASCEND_RT_VISIBLE_DEVICES leaves it out."""
    soc_version: str = ""
    pci_address: str | None = None
    """As sysfs spells it, such as 0000:c1:00.0."""

    @property
    def is_virtual(self) -> bool:
        """Whether it is a slice of a chip, with a name such as 310Pvir02."""
        return "vir" in (self.name or "")

    @property
    def memory_free_mb(self) -> int | None:
        if self.memory_total_mb is None or self.memory_used_mb is None:
            return None
        return max(self.memory_total_mb - self.memory_used_mb, 0)

    def as_json(self) -> dict[str, int | str | None]:
        return {key: getattr(self, key) for key in _JSON_KEYS}
