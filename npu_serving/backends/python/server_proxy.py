"""Lets any thread of a Python model send to the server, and wait for its answers.

Messages are pickled; they come from our own parent, never from the network.
"""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from npu_serving.backends.python.messages import pack_error, unpack_error
from npu_serving.core.errors import Cause
from npu_serving.core.framing import BlockingChannel

_GONE = pack_error(Cause.UNAVAILABLE, "the model is being unloaded")


class ServerProxy:
    """Sorts what comes from the server into commands, and answers to the model's own calls."""

    def __init__(self) -> None:
        self.commands: SimpleQueue[Any] = SimpleQueue()
        """Ends with None."""
        self.model_folder = ""
        self.most_bytes = self.string_bytes = 0
        """The limit on a response's size, and what each of its strings adds."""
        self._channel: BlockingChannel | None = None
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._asking: dict[int, Callable[[Any, bool], None]] = {}
        self._is_open = False

    def open(self, descriptor: int) -> None:
        self._channel, self._is_open = BlockingChannel(descriptor), True
        threading.Thread(target=self._read, args=(self._channel,), daemon=True).start()

    def send(self, *message: object) -> None:
        """Any thread may."""
        with self._sending, suppress(OSError):
            if self._channel:
                self._channel.send(message)

    def tell(self, verb: str, *arguments: object) -> None:
        self.send("ask", None, verb, arguments)

    def ask(self, verb: str, *arguments: object) -> Any:
        answers: SimpleQueue[Any] = SimpleQueue()
        self.ask_for_many(lambda value, _: answers.put(value), verb, *arguments)
        return unpack_error(answers.get())

    def ask_for_many(
        self, on_answer: Callable[[Any, bool], None], verb: str, *arguments: object
    ) -> int:
        """Returns the question's number. `on_answer` also gets whether an answer is the last."""
        number = next(self._numbers)
        self._asking[number] = on_answer
        self.send("ask", number, verb, arguments)
        if not self._is_open:
            self._answer(number, _GONE, True)
        return number

    def _read(self, channel: BlockingChannel) -> None:
        with suppress(OSError):
            while True:
                message = channel.receive()
                if message[0] == "answer":
                    self._answer(*message[1:])
                else:
                    self.commands.put(message)
        self._is_open = False
        for number in list(self._asking):
            self._answer(number, _GONE, True)
        self.commands.put(None)

    def _answer(self, number: int, value: object, is_last: bool) -> None:
        if on_answer := self._asking.pop(number, None) if is_last else self._asking.get(number):
            on_answer(value, is_last)


def running_future() -> Future[Any]:
    """A coroutine that stops waiting for it does not cancel it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


SERVER = ServerProxy()
