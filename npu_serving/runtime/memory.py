"""The bound on a run's memory, and how much memory a process holds."""

import mmap
from dataclasses import dataclass, field
from pathlib import Path

from npu_serving.devices.cpu import usable_memory


@dataclass
class RunLimits:
    memory: int = field(default_factory=lambda: usable_memory() // 2)
    """The bytes by which a run may grow its worker."""

    @property
    def past_memory(self) -> str:
        return f"needs more than {self.memory >> 20} MiB of memory (--run_memory_mb)"


RUN_LIMITS = RunLimits()
"""The server's own, set once from the flags."""


def resident_bytes(pid: int | str = "self") -> int:
    """Without mapped files, which the kernel can drop. 0 for a process that has ended."""
    _, resident, of_files, *_ = _pages(pid)
    return (resident - of_files) * mmap.PAGESIZE


def data_bytes() -> int:
    """What `ulimit -d` counts of this process."""
    return _pages("self")[5] * mmap.PAGESIZE


def _pages(pid: int | str) -> list[int]:
    try:
        return [*map(int, Path(f"/proc/{pid}/statm").read_bytes().split())]
    except OSError:
        return [0] * 7
