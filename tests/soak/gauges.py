"""Measures the memory, descriptors, threads and processes of the servers and their descendants."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

_READINGS, _MOST_READINGS, _SECONDS_APART = 8, 60, 0.25


def sample(pids, emulator, usual_processes):
    """The least of several readings, which leaves out passing connections and probes.

    While there are more processes than usual it reads on, since an audit's worker soon ends.
    """
    least = {}
    for count in range(1, _MOST_READINGS + 1):
        time.sleep(_SECONDS_APART)
        now = {"card memory, MB": emulator.memory_used() / 1e6}
        for pid in pids:
            now |= {name: now.get(name, 0) + value for name, value in read(pid).items()}
        least = {name: min(value, least.get(name, value)) for name, value in now.items()}
        if count >= _READINGS and least["processes"] <= usual_processes:
            break
    return least


def read(pid):
    server = psutil.Process(pid)
    own, others = _held_by(server), []
    for child in server.children(recursive=True):
        with suppress(psutil.Error, OSError):
            others.append(_held_by(child))
    memory, descriptors, threads = map(sum, zip(own, *others, strict=True))
    return {
        "server's memory, MB": own[0],
        "all memory, MB": memory,
        "descriptors": descriptors,
        "threads": threads,
        "processes": 1 + len(others),
    }


def _held_by(process):
    """Memory leaves out mapped files, which the kernel takes back as it likes."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    kilobytes = re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status, re.MULTILINE)
    return sum(map(int, kilobytes)) * 1024 / 1e6, process.num_fds(), process.num_threads()
