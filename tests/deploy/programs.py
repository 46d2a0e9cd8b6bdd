"""Others' servers, on loopback."""

import socket
from contextlib import ExitStack, closing, contextmanager

from tests.support.server import Server


@contextmanager
def reserved_ports(count):
    """A server may listen on each, again and again, and the kernel lends none to anyone else."""
    with ExitStack() as held:
        sockets = [held.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        yield [each.getsockname()[1] for each in sockets]


def started(*command, env=None):
    """A context that gives the program's `log` and `wait_for`, and kills it at the end."""
    return closing(Server(command, env))
