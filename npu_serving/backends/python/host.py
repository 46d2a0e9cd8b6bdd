"""Runs one instance of a `TritonPythonModel` in a worker process.

Arguments: the parent's pid, and a socket's descriptor. Each command is a method of `_Host`.
"""

import asyncio
import importlib.util
import inspect
import json
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from npu_serving.backends.python import arguments, utils
from npu_serving.backends.python.configs import (
    ModelConfig,
    using_decoupled_model_transaction_policy,
)
from npu_serving.backends.python.messages import pack_error
from npu_serving.backends.python.requests import IncomingRequest
from npu_serving.backends.python.responses import InferenceResponse, pack_response
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.backends.python.services import Logger
from npu_serving.core import numpy_1
from npu_serving.core.errors import Cause, one_line
from npu_serving.core.parent import die_with_parent
from npu_serving.core.redaction import redacted_traceback
from npu_serving.core.streams import never_block_worker

_READY_POLL_SECONDS = 0.2


class _Host:
    def __init__(self) -> None:
        self._class: Any = None
        self._model: Any = None
        self._name_and_version = ("", "")
        self._outputs: list[str] = []
        self._is_decoupled = False

    def read(self, script: str, version_folder: str, folder: str) -> None:
        file, SERVER.model_folder = Path(script), version_folder
        sys.path += [str(file.parent), folder]
        spec = importlib.util.spec_from_file_location(
            file.stem, file, submodule_search_locations=[str(file.parent)]
        )
        if not (spec and spec.loader):
            raise ImportError(f"{file.name} is not a Python file")
        sys.modules[file.stem] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._class = module.TritonPythonModel
        if not hasattr(self._class, "execute"):
            raise AttributeError("TritonPythonModel has no execute method")

    def complete(self, config: str) -> str | None:
        if complete := getattr(self._class, "auto_complete_config", None):
            completed = complete(ModelConfig(config))
            return str(
                arguments.instance("what auto_complete_config returns", completed, ModelConfig)
            )
        return None

    def initialize(self, given: dict[str, str]) -> None:
        config = json.loads(given["model_config"])
        self._name_and_version = given["model_name"], given["model_version"]
        self._outputs = [each["name"] for each in config["output"]]
        self._is_decoupled = using_decoupled_model_transaction_policy(config)
        model = self._class()
        if hasattr(model, "initialize"):
            model.initialize(given)
        self._model = model
        if hasattr(model, "is_ready"):
            SERVER.send("ready", is_ready := self._is_ready())
            threading.Thread(target=self._watch_readiness, args=(is_ready,), daemon=True).start()

    def execute(
        self, batch: list[tuple[int, Any, Any]], withheld: str, limits: tuple[int, int]
    ) -> list[object] | None:
        """None stands for a reply that goes by a sender.

        If the batch is for several API keys, `withheld` takes the place of an exception's text.
        """
        SERVER.most_bytes, SERVER.string_bytes = limits
        requests = [
            IncomingRequest(*each, self._name_and_version, self._outputs, self._is_decoupled)
            for each in batch
        ]
        fail = partial(_fail, requests, withheld)
        try:
            responses = self._model.execute(list(requests))
            if inspect.iscoroutine(responses):
                running = asyncio.run_coroutine_threadsafe(
                    _run_or_fail(responses, fail), self._loop
                )
                responses = None if self._is_decoupled else running.result()
            return None if responses is None else self._packed(requests, responses)
        except BaseException as error:  # As in Triton, not even `sys.exit` ends the process.
            fail(error)
            return None

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _packed(self, requests: list[IncomingRequest], responses: Any) -> list[object]:
        if self._is_decoupled:
            raise TypeError("a decoupled model's execute must return None, and reply by senders")
        if not isinstance(responses, list) or len(responses) != len(requests):
            got = len(responses) if isinstance(responses, list) else type(responses)
            raise TypeError(f"execute must return a list of {len(requests)} responses, not {got}")
        for request, response in zip(requests, responses):
            if response is not None:
                arguments.instance("each response", response, InferenceResponse)
                request._sender._count(has_response=True, is_final=True)
        return [None if each is None else pack_response(each) for each in responses]

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    def _is_ready(self) -> bool:
        try:
            return self._model.is_ready() is True
        except Exception:
            return False

    def _watch_readiness(self, was_ready: bool) -> None:
        while True:
            time.sleep(_READY_POLL_SECONDS)
            if self._is_ready() != was_ready:
                was_ready = not was_ready
                SERVER.send("ready", was_ready)


async def _run_or_fail(
    work: Coroutine[Any, Any, Any], fail: Callable[[BaseException], None]
) -> Any:
    try:
        return await work
    except (Exception, asyncio.CancelledError, SystemExit, KeyboardInterrupt) as error:
        fail(error)
        return None


def _fail(requests: list[IncomingRequest], withheld: str, error: BaseException) -> None:
    Logger.log_error(redacted_traceback(error))
    failure = _failure(error, withheld or error)
    for request in requests:
        request._sender._is_closed = True
        SERVER.send("reply", request._key, failure, True)


def _failure(error: BaseException, message: object) -> dict[str, str]:
    """The traceback goes to the log. The caller learns only what was raised."""
    text = f"{type(error).__name__}: {one_line(message, 2000)}"
    return pack_error(Cause.INTERNAL, arguments.text("an error's message", text))


def main(parent: str, descriptor: str, has_own_numpy: bool = False) -> None:
    die_with_parent(int(parent))
    # systemd signals every process of a service. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    never_block_worker()
    sys.dont_write_bytecode = True  # It would look like a change to the repository.
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils
    del sys.argv[1:]
    numpy_1.restore_names()
    if not has_own_numpy:  # Otherwise the model's authors chose how its numbers print.
        numpy_1.restore_printing()
    SERVER.open(int(descriptor))
    host = _Host()
    for command, *given in iter(SERVER.commands.get, None):
        try:
            SERVER.send("done", getattr(host, command)(*given))
        except Exception as error:
            Logger.log_error(traceback.format_exc().rstrip())
            SERVER.send("done", _failure(error, error))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
