"""Pickled messages between our own processes, framed as `multiprocessing.connection` does."""

import pickle
import struct
from collections.abc import Iterator
from typing import Any

LENGTH = struct.Struct("!i")


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class _Parts(list[bytes]):
    def write(self, part: Any) -> None:
        self.append(part if type(part) is bytes else bytes(part))


def framed_parts(message: object) -> list[bytes]:
    """As `framed`, but a long `bytes` in the message is a part of its own, and is not copied."""
    pickle.dump(message, parts := _Parts(), pickle.HIGHEST_PROTOCOL)
    return [LENGTH.pack(sum(map(len, parts))), *parts]


def take_messages(received: bytearray) -> Iterator[Any]:
    """Each whole message at the front of `received`, which loses it."""
    while len(received) >= LENGTH.size:
        end = LENGTH.size + LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        message = pickle.loads(memoryview(received)[LENGTH.size : end])
        del received[:end]
        yield message
