"""Lets any thread of a Python model send to the server, and wait for its answers.

Messages are pickled; they come from our own parent, never from the network.
"""

import itertools
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from npu_serving.core.errors import unavailable
from npu_serving.core.framing import BlockingChannel

_GONE = unavailable("the model is being unloaded")


class ServerProxy:
    """Sorts what comes from the server into commands, and answers to the model's own calls."""

    def __init__(self) -> None:
        self.commands: SimpleQueue[Any] = SimpleQueue()
        """Ends with None."""
        self.model_folder = ""
        self._channel: BlockingChannel | None = None
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._asking: dict[int, SimpleQueue[tuple[Any, bool]]] = {}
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
        return self.ask_for_many(verb, *arguments)[1].get()[0]

    def ask_for_many(
        self, verb: str, *arguments: object
    ) -> tuple[int, SimpleQueue[tuple[Any, bool]]]:
        """The question's number, and its answers, each with whether it is the last."""
        number = next(self._numbers)
        answers = self._asking[number] = SimpleQueue()
        self.send("ask", number, verb, arguments)
        if not self._is_open:
            answers.put((_GONE, True))
        return number, answers

    def _read(self, channel: BlockingChannel) -> None:
        with suppress(OSError):
            while True:
                message = channel.receive()
                if message[0] != "answer":
                    self.commands.put(message)
                    continue
                _, number, value, is_last = message
                answers = self._asking.pop(number) if is_last else self._asking[number]
                answers.put((value, is_last))
        self._is_open = False
        for answers in list(self._asking.values()):
            answers.put((_GONE, True))
        self.commands.put(None)


SERVER = ServerProxy()
