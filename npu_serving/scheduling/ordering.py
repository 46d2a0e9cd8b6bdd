"""Sends responses in the order that their requests started."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from npu_serving.core.request import Outcome, Request

Hold = Callable[[Callable[[], None], bool], None]
"""Takes what to do once it is this turn's time, and whether that ends the turn."""


@dataclass
class _Turn:
    held: deque[Callable[[], None]] = field(default_factory=deque)
    is_over: bool = False


class InOrder:
    """Holds each response until those of all earlier requests have been sent."""

    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque()
        self._is_sending = False

    def take_turn(self) -> Hold:
        self._turns.append(turn := _Turn())
        return partial(self._hold, turn)

    def keep_order_of(self, requests: Iterable[Request]) -> None:
        for request in requests:
            hold = self.take_turn()
            request.finish = partial(_send_in_turn, hold, request.finish, True)
            if request.on_reply:
                request.on_reply = partial(_send_in_turn, hold, request.on_reply, False)

    def _hold(self, turn: _Turn, send: Callable[[], None], is_last: bool) -> None:
        turn.held.append(send)
        turn.is_over = is_last
        if not self._is_sending:
            self._is_sending = True
            try:
                self._send_what_is_due()
            finally:
                self._is_sending = False

    def _send_what_is_due(self) -> None:
        turns = self._turns
        while turns and (turns[0].held or turns[0].is_over):
            if turns[0].held:
                turns[0].held.popleft()()
            else:
                turns.popleft()


def _send_in_turn(
    hold: Hold, send: Callable[[Outcome], None], is_last: bool, outcome: Outcome
) -> None:
    hold(partial(send, outcome), is_last)
