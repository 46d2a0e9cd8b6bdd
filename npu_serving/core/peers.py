"""Asks the kernel which process and user are at the other end of a Unix socket."""

import socket
import struct
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    """Names a process, with its user and group."""

    pid: int
    user: int
    group: int


def peer_of(connected: socket.socket) -> Peer:
    packed = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(packed))
