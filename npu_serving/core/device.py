"""Defines the devices that a model can run on."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    """Names the CPU, one GPU or one Ascend card."""

    kind: Literal["npu", "gpu", "cpu"]
    id: int = 0
    """The number that users know; for a card, the N of /dev/davinciN."""
    runtime_id: int = 0
    """The number that AscendCL or CUDA takes in this process's environment."""
    chip: str = ""
    """For a card, its `soc_version`, such as Ascend310P3."""
    pci_address: str | None = None
    """As sysfs spells it, such as 0000:c1:00.0."""
    is_virtual: bool = False
    """A slice of a card, for which `atc` must compile differently."""

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.id}"


CPU = Device("cpu")
