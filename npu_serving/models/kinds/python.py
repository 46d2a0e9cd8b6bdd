"""Serves a `TritonPythonModel`, with a process for each instance."""

import asyncio
import json
import time
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from npu_serving.core.background import in_background
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.request import Request
from npu_serving.core.snapshot import Snapshot
from npu_serving.core.temporary_caches import is_private
from npu_serving.formats.triton.reading import ConfigError, config_from_json
from npu_serving.formats.triton.rules import check_whole
from npu_serving.formats.triton.schema import as_document, enum_name
from npu_serving.models.kinds import groups
from npu_serving.models.kinds.load_context import LoadContext
from npu_serving.models.kinds.scheduled import ScheduledKind
from npu_serving.runtime.python_environment import (
    PARAMETER,
    PythonEnvironment,
    environment_at,
    environment_path,
)
from npu_serving.runtime.python_runner import PythonRunner
from npu_serving.runtime.python_worker import PythonWorker, Services
from npu_serving.runtime.runner import RunnerState


class _Instance(NamedTuple):
    runner: PythonRunner
    name: str
    kind: str
    device: Device


class PythonKind(ScheduledKind):
    """Loads the instances of a Python model, and schedules requests on them."""

    def __init__(self, context: LoadContext, script: Path, services: Services) -> None:
        super().__init__(context)
        self._script = script
        self._services = services
        self._instances: list[_Instance] = []
        self._fallback: str | None = None
        self._files = AsyncExitStack()

    @property
    def is_ready(self) -> bool:
        """A user's `execute` may never return."""
        long_ago = time.monotonic() - self._context.defaults.queue.request_timeout
        return any(
            each.runner.is_ready and each.runner.working_since > long_ago
            for each in self._instances
        )

    @property
    def calls(self) -> set[str]:
        return {name for each in self._instances for name in each.runner.calls}

    def status(self) -> dict[str, Any]:
        devices = dict.fromkeys(str(each.device) for each in self._instances if each.runner.is_up)
        return {"backend": "python", "devices": list(devices), "fallback": self._fallback}

    def submit(self, request: Request) -> None:
        if self._is_down:
            request.finish(self._refusal())
        else:
            super().submit(request)

    async def load(self) -> None:
        # Python reads its files whenever it likes.
        await self._files.enter_async_context(self._context.readable_files())
        await in_background(groups.complete_groups, self._context)
        await self._place(await self._open_environment())
        await self._all(each.runner.read_script() for each in self._instances)
        if self._context.defaults.completes_configs:
            await self._all([self._complete()])
        check_whole(self.config)
        await self._all(each.runner.initialize(self._arguments(each)) for each in self._instances)
        await self._start_scheduler([each.runner for each in self._instances])
        for each in self._instances:
            each.runner.supervisor.on_change = partial(self._on_change, each.runner)

    async def unload(self) -> None:
        await super().unload()
        await asyncio.gather(*(each.runner.stop() for each in self._instances))
        await self._files.aclose()

    async def _open_environment(self) -> PythonEnvironment | None:
        context, private_dir = self._context, None
        if not (path := environment_path(self.config, context.folder)):
            return None
        version = context.folder.absolute() / str(context.version)
        if is_private(context.files) and path.is_relative_to(version):
            path, private_dir = context.files / path.relative_to(version), context.files.parent
        try:
            return await self._files.enter_async_context(environment_at(path, private_dir))
        except ServingError as error:
            if error.cause is not Cause.BAD_SETUP:
                raise
            raise ConfigError(("parameters",), f"{PARAMETER}: {error}") from None

    async def _place(self, environment: PythonEnvironment | None) -> None:
        context = self._context
        snapshot = await in_background(_snapshot_of, context)
        self._files.push_async_callback(in_background, snapshot.close)
        paths = (self._script, context.files, context.folder)
        for group in self.config.instance_group:
            if group.passive:
                continue
            devices, fallback = await in_background(groups.devices_of, context, group)
            self._fallback = self._fallback or fallback
            for number, device in enumerate(devices):
                name = f"{group.name}_{number % group.count}"
                new_worker = partial(
                    PythonWorker, name, self._services, context.defaults.python_timeout, environment
                )
                runner = PythonRunner(
                    context.name, str(device), self.stats.record_batch, new_worker, snapshot, *paths
                )
                kind = "MODEL" if enum_name(group, "kind") == "KIND_MODEL" else device.kind.upper()
                self._instances.append(_Instance(runner, name, kind, device))

    async def _complete(self) -> None:
        given = json.dumps(as_document(self.config))
        if completed := await self._instances[0].runner.complete(given):
            config, _ = config_from_json(completed, "what auto_complete_config returned")
            self.config.CopyFrom(config)

    def _arguments(self, instance: _Instance) -> dict[str, str]:
        return {
            "model_config": json.dumps(as_document(self.config)),
            "model_name": self._context.name,
            "model_version": str(self._context.version),
            "model_repository": str(self._context.folder),
            "model_instance_name": instance.name,
            "model_instance_kind": instance.kind,
            "model_instance_device_id": str(instance.device.runtime_id),
        }

    async def _all(self, steps: Iterable[Awaitable[None]]) -> None:
        for result in await asyncio.gather(*steps, return_exceptions=True):
            if isinstance(result, ServingError):
                raise bad_setup(f"{self._script}: {result}")
            if result:
                raise result

    @property
    def _is_down(self) -> bool:
        return all(each.runner.state is RunnerState.DOWN for each in self._instances)

    def _refusal(self) -> ServingError:
        message = f"model {self._context.name!r} does not start: {self._instances[0].runner.fault}"
        return ServingError(Cause.UNAVAILABLE, message)

    def _on_change(self, runner: PythonRunner) -> None:
        assert self._scheduler
        if runner.fault:
            self._lose(runner, runner.fault)
        if self._is_down:
            self._scheduler.fail_all(self._refusal())
        self._scheduler.wake()


def _snapshot_of(context: LoadContext) -> Snapshot:
    """Of this version's files, and of those that all versions share. An environment is left out."""
    if is_private(context.files):  # Its decrypted files stay in memory for as long as it serves.
        return Snapshot([], None)
    shared = (each for each in context.folder.iterdir() if not each.name.isdecimal())
    paths = (path for top in (context.files, *shared) for path in (top, *top.rglob("*")))
    environment = environment_path(context.config, context.folder)
    if environment and not context.files.absolute().is_relative_to(environment):
        paths = (path for path in paths if not path.absolute().is_relative_to(environment))
    files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return Snapshot(files, context.defaults.options.cache_dir, context.folder)
