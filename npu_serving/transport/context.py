"""What one or more listeners serve, on what terms, and who is connected to them."""

import asyncio
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from npu_serving.transport.access import Access, AccessRules
from npu_serving.transport.access_log import AccessLog
from npu_serving.transport.limits import TransportLimits
from npu_serving.transport.routes import Routes
from npu_serving.transport.watchdog import ConnectionWatchdog

if TYPE_CHECKING:
    from npu_serving.transport.connection import Connection

_SMALLEST_COUNTED_BODY = 1024


@dataclass(frozen=True)
class TransportConfig:
    """All that a front end must be told to treat clients as the main process would."""

    limits: TransportLimits = field(default_factory=TransportLimits)
    access: AccessRules = field(default_factory=AccessRules)
    log_requests: str = "failed"


class ServerContext:
    def __init__(self, routes: Routes, rules: TransportConfig) -> None:
        self.routes = routes
        self.limits = rules.limits
        self.access = Access(rules.access)
        self.journal = AccessLog(rules.log_requests)
        self.connections: set[Connection] = set()
        self.watchdog = ConnectionWatchdog(self.limits, self.connections)
        self.budget = self.watchdog.budget
        self.smallest_tab = 0 if self.journal.notes_all else _SMALLEST_COUNTED_BODY
        """A call with a smaller body is spared all book-keeping. The queues bound their number."""
        self.is_winding_down = False
        self._due: list[Callable[[], None]] = []

    def annex(self, routes: Routes) -> "ServerContext":
        """Other routes, within the same limits."""
        annex = copy.copy(self)
        annex.routes, annex._due = routes, []
        return annex

    def wind_down(self) -> None:
        """Asks clients to take their next calls elsewhere, and still serves those that come."""
        self.is_winding_down = True
        for connection in list(self.connections):
            connection.ask_to_leave()

    def write_soon(self, write: Callable[[], None]) -> None:
        """A batch's answers leave back to back. Spaced out, each would have to wake its reader."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._due.append(write)

    def _write_all(self) -> None:
        due, self._due = self._due, []
        for write in due:
            write()
