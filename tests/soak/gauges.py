"""What the server and all its descendants hold."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

_READINGS, _SECONDS_APART = 8, 0.25


def sample(pid, emulator):
    """The least of several readings, which leaves out passing connections and probes."""
    readings = []
    for _ in range(_READINGS):
        time.sleep(_SECONDS_APART)
        readings.append({**read(pid), "card memory, MB": emulator.memory_used() / 1e6})
    return {name: min(each[name] for each in readings) for name in readings[0]}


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
