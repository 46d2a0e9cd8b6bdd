"""Handles a Python model's calls to the server: to other models, the log and metrics."""

import logging
import time
from collections.abc import Awaitable
from typing import Any

from npu_serving.core.background import Tasks
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Caller, Callers, Outcome, Request
from npu_serving.models.registry import ModelRegistry
from npu_serving.runtime.python_messages import unpack_options, unpack_tensors
from npu_serving.runtime.python_worker import Answer, Question
from npu_serving.runtime.runner import as_serving_error
from npu_serving.scheduling.back_pressure import ReaderRoom

log = logging.getLogger("npu_serving.python_models")

_MISTAKES = (Cause.INVALID_INPUT, Cause.NOT_FOUND, Cause.UNSUPPORTED)


class PythonServices:
    """Answers the calls that a Python model's worker makes while it runs."""

    def __init__(self, registry: ModelRegistry, request_timeout: float, tasks: Tasks) -> None:
        self._registry = registry
        self._request_timeout = request_timeout
        self._tasks = tasks

    def __call__(
        self, verb: str, arguments: tuple[Any, ...], question: Question, answer: Answer
    ) -> None:
        registry = self._registry
        try:
            if verb == "infer":
                self._infer(question, answer, *arguments)
            elif verb in ("load", "unload"):
                control = getattr(registry.source, f"{verb}_for_client")
                self._tasks.start(_answer_when_done(control(*arguments), answer))
            elif verb == "is_ready":
                answer(registry.is_model_ready(*arguments), True)
            elif verb == "log":
                _log(*arguments)
            else:
                answer(getattr(registry.custom_metrics, verb)(*arguments), True)
        except Exception as error:
            answer(as_serving_error(error, Cause.INTERNAL), True)

    def _infer(
        self,
        question: Question,
        answer: Answer,
        name: str,
        version: str,
        packed_inputs: list[Any],
        packed_options: tuple[Any, ...],
        streams: bool,
    ) -> None:
        inputs, options = unpack_tensors(packed_inputs), unpack_options(packed_options)
        if len(inputs) < len(packed_inputs):
            raise ServingError(Cause.INTERNAL, "two inputs of the request have the same name")
        is_accepted = False

        def finish(outcome: Outcome) -> None:
            # As in Triton, a call that is refused is the calling model's fault, not its client's.
            is_refused = not (is_accepted and request.arrived_at)
            if is_refused and isinstance(outcome, ServingError) and outcome.cause in _MISTAKES:
                outcome = ServingError(Cause.INTERNAL, outcome.message)
            answer(outcome, True)

        deadline = time.monotonic() + self._request_timeout
        # A sequence is the model's own, whichever tenants its steps are for.
        caller: Caller = Callers([question]) if options.sequence else question
        request = Request(inputs, caller, finish, deadline, options)
        request.is_subrequest = True
        if streams:
            request.on_reply = lambda outcome: answer(outcome, False)
            reader = ReaderRoom()
            request.room = lambda is_urgent: reader.given(question.is_behind, is_urgent)
        self._registry.submit(name, version, request)
        is_accepted = True


def _log(level: int, text: str) -> None:
    if "Traceback (most recent call last):\n" in text:
        log.log(level, "%s", text.rstrip().rpartition("\n")[2], extra={"traceback": text.rstrip()})
    else:
        log.log(level, "%s", text)


async def _answer_when_done(work: Awaitable[None], answer: Answer) -> None:
    try:
        await work
    except ServingError as error:
        answer(error, True)
    else:
        answer(None, True)
