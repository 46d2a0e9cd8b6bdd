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

from npu_serving.backends.python import utils
from npu_serving.backends.python.configs import (
    ModelConfig,
    using_decoupled_model_transaction_policy,
)
from npu_serving.backends.python.errors import as_text
from npu_serving.backends.python.requests import IncomingRequest
from npu_serving.backends.python.responses import as_outcome
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.backends.python.services import Logger
from npu_serving.core.bounds import BOUNDS
from npu_serving.core.children import die_with_parent
from npu_serving.core.errors import Cause, ServingError, one_line
from npu_serving.core.redaction import redacted_traceback
from npu_serving.core.request import Outcome, RequestOptions
from npu_serving.core.streams import never_block_worker
from npu_serving.core.tenants import WITHHELD
from npu_serving.core.tensors import Tensors

_READY_POLL_SECONDS = 0.2


class _Host:
    def __init__(self) -> None:
        self._class: Any = None
        self._model: Any = None
        self._outputs: list[str] = []
        self._is_decoupled = False

    def read(self, file: Path, version_folder: Path, folder: Path) -> None:
        SERVER.model_folder = str(version_folder)
        sys.path += [str(file.parent), str(folder)]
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
            given = ModelConfig(config)
            return str(complete(given) or given)
        return None

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self._outputs = [each["name"] for each in config["output"]]
        self._is_decoupled = using_decoupled_model_transaction_policy(config)
        model = self._class()
        if hasattr(model, "initialize"):
            model.initialize(arguments)
        self._model = model
        if hasattr(model, "is_ready"):
            SERVER.send("ready", is_ready := self._is_ready())
            threading.Thread(target=self._watch_readiness, args=(is_ready,), daemon=True).start()

    def execute(
        self, batch: list[tuple[int, Tensors, RequestOptions]], is_shared: bool, most_bytes: int
    ) -> list[Outcome | None] | None:
        """None stands for a reply that goes by a sender. A shared batch is for several API keys."""
        BOUNDS.max_body_size = most_bytes
        requests = [IncomingRequest(*each, self._outputs, self._is_decoupled) for each in batch]
        fail = partial(_fail, requests, is_shared)
        try:
            responses = self._model.execute(list(requests))
            if inspect.iscoroutine(responses):
                if self._is_decoupled:
                    asyncio.run_coroutine_threadsafe(_run_or_fail(responses, fail), self._loop)
                    return None
                responses = asyncio.run_coroutine_threadsafe(responses, self._loop).result()
            return self._outcomes(requests, responses)
        except Exception as error:
            fail(error)
            return None

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _outcomes(
        self, requests: list[IncomingRequest], responses: Any
    ) -> list[Outcome | None] | None:
        if responses is None and all(request._sender for request in requests):
            return None
        if self._is_decoupled:
            raise TypeError("a decoupled model's execute must return None, and reply by senders")
        if not isinstance(responses, list | tuple) or len(responses) != len(requests):
            got = len(responses) if isinstance(responses, list | tuple) else type(responses)
            raise TypeError(f"execute must return a list of {len(requests)} responses, not {got}")
        return [
            None if response is None and request._sender else as_outcome(response)
            for request, response in zip(requests, responses, strict=True)
        ]

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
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


async def _run_or_fail(work: Coroutine[Any, Any, Any], fail: Callable[[Exception], None]) -> None:
    try:
        await work
    except Exception as error:
        fail(error)


def _fail(requests: list[IncomingRequest], is_shared: bool, error: Exception) -> None:
    Logger.log_error(redacted_traceback(error))
    failure = _failure(error, WITHHELD if is_shared else error)
    for request in requests:
        if request._sender:
            request._sender._is_closed = True
        SERVER.send("reply", request._key, failure, True)


def _failure(error: Exception, message: object) -> ServingError:
    """The traceback goes to the log. The caller learns only what was raised."""
    text = f"{type(error).__name__}: {one_line(message, 2000)}"
    return ServingError(Cause.INTERNAL, as_text(text))


def main(parent: str, descriptor: str) -> None:
    die_with_parent(int(parent))
    # systemd signals every process of a service. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    never_block_worker()
    sys.dont_write_bytecode = True  # It would look like a change to the repository.
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils
    del sys.argv[1:]
    SERVER.open(int(descriptor))
    host = _Host()
    for command, *arguments in iter(SERVER.commands.get, None):
        try:
            SERVER.send("done", getattr(host, command)(*arguments))
        except Exception as error:
            Logger.log_error("".join(traceback.format_exception(error)).rstrip())
            SERVER.send("done", _failure(error, error))


if __name__ == "__main__":
    main(*sys.argv[1:])
