"""Finds how many cores, and how much memory, this process may really use."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, cut down to the tightest cgroup quota, rounded up."""
    quotas = [math.ceil(quota) for each in _cgroups(root, "cpu") if (quota := _quota(each))]
    return min([len(os.sched_getaffinity(0)), *quotas])


def usable_memory(root: Path = Path("/")) -> int:
    """The host's bytes, cut down to the tightest cgroup or `ulimit`."""
    caps = [
        _read(folder / name).strip()
        for folder in _cgroups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    ulimits = [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *map(int, filter(str.isdigit, caps)), *(n for n in ulimits if n > 0)])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and those above it, since a parent's quota binds too.

    A container often has its own cgroup mounted as the top one, while /proc gives the host's
    path to it. The top folder is therefore always among these.
    """
    mounts = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            tops = [mounts]
        elif controller in controllers.split(","):
            tops = [mounts / controllers, mounts / controller]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        yield from (top / folder for top in tops for folder in (own, *own.parents))


def _quota(folder: Path) -> float | None:
    """In cores. No limit is `max` in cgroup v2 and -1 in v1."""
    words = _read(folder / "cpu.max").split() or [
        _read(folder / "cpu.cfs_quota_us"),
        _read(folder / "cpu.cfs_period_us"),
    ]
    try:
        allowed, period = map(int, words)
    except ValueError:
        return None
    return allowed / period if allowed > 0 and period > 0 else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
