"""Finds our own running servers, for `stop` and `kill`.

Each server holds an abstract Unix socket whose name says what it serves. The name goes with the
process, so no record is ever stale, and the kernel, not the name, tells us which process that is.
"""

import hashlib
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.peers import peer_of

_PREFIX = "npu_serving/server"
_NAME = re.compile(rf"@({_PREFIX}/(\w+)/(\d+(?:,\d+)*)/\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class RunningServer:
    """Describes a server that is running on this host."""

    pid: int
    ports: tuple[int, ...]
    shares_our_home: bool
    """It was started with the same $SERVING_HOME or, with none, from the same folder."""
    _name: str

    @property
    def is_running(self) -> bool:
        return any(name == self._name for name, _, _ in _markers())


@contextmanager
def registered(ports: Iterable[int]) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as marker:
        with suppress(OSError):  # Serving matters more than being found.
            marker.bind(f"\0{_PREFIX}/{_home()}/{','.join(map(str, ports))}/{os.getpid()}")
            marker.listen()
        yield


def running_servers() -> list[RunningServer]:
    return [
        RunningServer(pid, tuple(map(int, ports.split(","))), home == _home(), name)
        for name, home, ports in _markers()
        if (pid := _holder(name))
    ]


def _markers() -> list[tuple[str, str, str]]:
    return sorted(set(_NAME.findall(Path("/proc/net/unix").read_text(errors="replace"))))


def _holder(name: str) -> int:
    """0 if it has gone, or is in a container whose processes we cannot see."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        probe.connect(f"\0{name}")
        return peer_of(probe).pid
    return 0


def _home() -> str:
    home = Path(os.environ.get("SERVING_HOME") or ".").resolve()
    return hashlib.sha256(os.fsencode(home)).hexdigest()[:16]
