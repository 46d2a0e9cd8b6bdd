"""Claims names that only one holder on the host can have at a time.

A name is an abstract Unix socket that is bound and never listens. Unlike a lock file it needs no
writable folder, is the same for every user, and is gone the moment its process is.
"""

import errno
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

log = logging.getLogger(__name__)

_PREFIX = "\0npu-serving/1/"


def try_claim(name: str) -> ExitStack | None:
    """A claim to close when done; None if another holds the name."""
    with ExitStack() as claim:
        try:
            claim.enter_context(socket.socket(socket.AF_UNIX)).bind(_PREFIX + name)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            # A sandbox that forbids such sockets costs us the coordination, not the card.
            log.debug("cannot claim %s: %s", name, error)
        return claim.pop_all()


@contextmanager
def exclusive_claim(name: str, timeout: float) -> Iterator[None]:
    """Raises TimeoutError if the name is not released in time."""
    deadline = time.monotonic() + timeout
    while (claim := try_claim(name)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(name)
        time.sleep(0.02)
    with claim:
        yield
