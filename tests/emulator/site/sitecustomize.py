"""Gives each emulated host its own claims on cards, in every Python that starts on it.

A claim is the name of an abstract Unix socket, which the whole machine shares. A network namespace
would also keep two hosts apart, but needs privileges, and cuts the command off from its clients.
"""

import os
import socket
import zlib

_CLAIM = "\0npu-serving/"
_HOST = zlib.crc32(os.fsencode(os.environ.get("ASCEND_EMULATOR_STATE", "")))
_bind = socket.socket.bind


def _bind_on_this_host(self, address):
    is_claim = isinstance(address, str) and address.startswith(_CLAIM)
    _bind(self, f"{address}@{_HOST:08x}" if is_claim else address)


socket.socket.bind = _bind_on_this_host
