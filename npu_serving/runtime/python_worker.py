"""Talks to the process that hosts one `TritonPythonModel`."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from npu_serving.backends.python.messages import pack_tensors, unpack_error
from npu_serving.core.bounds import BOUNDS, OBJECT_BYTES
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome, Request
from npu_serving.core.tenants import WITHHELD, common_tenant, is_shared
from npu_serving.runtime.channel import Channel
from npu_serving.runtime.python_environment import PythonEnvironment
from npu_serving.runtime.python_messages import pack_answer, pack_options, unpack_outcome
from npu_serving.runtime.worker_process import CLEAN_EXIT_SECONDS, WorkerProcess

_ABANDONED_SECONDS = 300
"""With no `--run_timeout`, how long `execute` may go on after all of its callers have gone."""
_MOST_ROOM = 256
"""How many replies a sender may send before it asks for room again."""

Answer: TypeAlias = Callable[[Any, bool], None]
"""Takes a value, and whether it is the last."""
Services: TypeAlias = Callable[[str, tuple[Any, ...], "Question", Answer], None]
"""Does what a model asks of the server: a verb and its arguments."""
Executed: TypeAlias = Callable[[list[Request]], None]
"""Takes the requests that a crash left with no reply at all, which it must finish."""


@dataclass
class Question:
    """Stands for a model that has asked the server something, and is the caller of that work."""

    tenant: bytes = b""
    gone: bool = False
    model: str = ""
    """The one that it calls, if any."""
    is_behind: bool = False
    """Many responses of its stream are unread."""


class PythonWorker(WorkerProcess):
    """Sends commands to one Python model's process, and handles its replies and calls."""

    def __init__(
        self,
        name: str,
        services: Services,
        run_timeout: float | None,
        environment: PythonEnvironment | None,
    ) -> None:
        super().__init__(f"the Python process of {name}")
        self.says_it_is_ready = True
        self.held_at = 0.0
        """When a sender last waited for its reader. Such a wait is not the model's fault."""
        self._services = services
        self._environment = environment
        self.run_timeout = run_timeout
        self._channel = Channel(self._take, self._end)
        self._keys = itertools.count()
        self._open: dict[int, Request] = {}
        self._begun: set[int] = set()
        """Open requests that have had a reply."""
        self._questions: dict[int, Question] = {}

    @property
    def calls(self) -> set[str]:
        """The models whose responses it is waiting for."""
        return {question.model for question in self._questions.values() if question.model}

    async def start(self) -> None:
        variables = {"PYTHONUNBUFFERED": "1"}
        if self._environment:
            variables |= self._environment.variables
        await self._spawn("npu_serving.backends.python.host", [self._channel], variables)
        self._watchdog = self._new_watchdog(self.run_timeout or _ABANDONED_SECONDS)

    async def command(self, *message: object) -> Any:
        return await self._ask(self._channel, message)

    def execute(self, batch: list[Request], executed: Executed) -> None:
        self.has_worked = True
        keys = [next(self._keys) for _ in batch]
        self._open.update(zip(keys, batch, strict=True))
        sent = [
            (key, pack_tensors(each.inputs.items()), pack_options(each.options))
            for key, each in zip(keys, batch, strict=True)
        ]
        self._watchdog.start(
            None if self.run_timeout else lambda: not all(each.caller.gone for each in batch)
        )
        limits = BOUNDS.max_body_size, OBJECT_BYTES
        self._channel.ask(
            ("execute", sent, WITHHELD if is_shared(batch) else "", limits),
            partial(self._executed, keys, executed),
        )
        if self.ended.done():
            self._channel.answer(self.ended.result())

    async def stop(self) -> None:
        """Calls `finalize` while the channel is still open, so that the model can log."""
        if self.is_alive and self._channel.transport and not self._channel.on_answer:
            finalizing = asyncio.ensure_future(self.command("finalize"))
            finalizing.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([finalizing], timeout=CLEAN_EXIT_SECONDS)
        if self._channel.on_answer:
            self.kill(ServingError(Cause.UNAVAILABLE, "the model was unloaded"))
        await super().stop()

    def _command_line(self, module: str, *arguments: str) -> list[str]:
        if self._environment:
            return self._environment.command(module, *arguments)
        return super()._command_line(module, *arguments)

    def _take(self, message: tuple[Any, ...]) -> None:
        kind, *rest = message
        if kind == "done":
            self._channel.answer(unpack_error(rest[0]))
        elif kind == "reply":
            key, packed, is_last = rest
            self._reply(key, unpack_outcome(packed), is_last)
        elif kind == "ask":
            self._asked(*rest)
        else:
            [self.says_it_is_ready] = rest

    def _executed(
        self,
        keys: list[int],
        executed: Executed,
        outcomes: list[object] | ServingError | None,
    ) -> None:
        self._watchdog.stop()
        lost = []
        if isinstance(outcomes, ServingError) and outcomes.cause is Cause.CRASH:
            lost = [self._open.pop(k) for k in keys if k in self._open and k not in self._begun]
        for index, key in enumerate(keys):
            if isinstance(outcomes, ServingError):
                self._reply(key, outcomes, True)
            elif outcomes and outcomes[index] is not None:
                self._reply(key, unpack_outcome(outcomes[index]), True)
        executed(lost)

    def _reply(self, key: int, outcome: Outcome, is_last: bool) -> None:
        request = self._open.pop(key, None) if is_last else self._open.get(key)
        if is_last:
            self._begun.discard(key)
        elif request:
            self._begun.add(key)
        if request and (send := request.finish if is_last else request.on_reply):
            send(outcome)

    def _asked(self, number: int | None, verb: str, arguments: tuple[Any, ...]) -> None:
        answer = partial(self._answer, number)
        if verb == "is_cancelled":
            request = self._open.get(arguments[0])
            answer(bool(request and request.caller.gone), True)
        elif verb == "room":
            self._give_room(arguments[0], answer, time.monotonic())
        elif verb == "cancel":
            self._questions.get(arguments[0], Question()).gone = True
        elif verb == "behind":
            self._questions.get(arguments[0], Question()).is_behind = arguments[1]
        else:
            question = Question()
            if verb == "infer":
                question.tenant, question.model = common_tenant(self._open.values()), arguments[0]
            if number is not None:
                self._questions[number] = question
            self._services(verb, arguments, question, answer)

    def _give_room(self, key: int, answer: Answer, asked_at: float) -> None:
        """Answers once there is some. It looks less often the longer the sender has waited."""
        request, room = self._open.get(key), _MOST_ROOM
        if request and request.room and not request.caller.gone:
            room = int(min(request.room(False), room))
        if room > 0:
            answer(room, True)
            return
        self.held_at = self._watchdog.alive_at = now = time.monotonic()
        pause = min(max((now - asked_at) / 10, 0.001), 0.05)
        asyncio.get_running_loop().call_later(pause, self._give_room, key, answer, asked_at)

    def _answer(self, number: int | None, value: object, is_last: bool) -> None:
        if number is not None:
            if is_last:
                self._questions.pop(number, None)
            self._channel.send(("answer", number, pack_answer(value), is_last))

    def _fail_open_runs(self, reason: ServingError) -> None:
        for question in self._questions.values():
            question.gone = True
        super()._fail_open_runs(reason)
        for key in list(self._open):
            self._reply(key, reason, True)
