"""Serves the models of `--model-repository`."""

import asyncio
import logging
from collections.abc import Iterable

from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.models.kinds.ensemble import EnsembleKind
from npu_serving.models.reloading import follow_touches
from npu_serving.protocols.paddle.chooser import add_paddle_service
from npu_serving.repository import folders, polling
from npu_serving.repository.manager import RepositoryManager
from npu_serving.repository.on_demand import OnDemandManager
from npu_serving.repository.options import RepositoryOptions
from npu_serving.scheduling.admission import Admission
from npu_serving.server.status import Document
from npu_serving.server.workload import Workload
from npu_serving.transport.routes import Routes

log = logging.getLogger(__name__)


class RepositoryWorkload(Workload):
    """Loads a repository's first models, and then follows its changes."""

    def __init__(self, options: RepositoryOptions, default_model: str | None) -> None:
        self._options = options
        self._default_model = default_model
        is_on_demand = options.model_control_mode == "on_demand"
        self._manager = OnDemandManager(options) if is_on_demand else RepositoryManager(options)
        super().__init__(self._manager.registry)

    @property
    def is_ready(self) -> bool:
        """Replicas share a repository, so no change to it may take them all out at once.

        An ensemble is therefore left out. Its members that are loaded count for themselves.
        """
        if not self._options.strict_readiness:
            return True
        if any(state.failed_at_start for state in self._manager.states.values()):
            return False
        kinds = (each.kind for each in self.registry.served())
        return all(each.is_ready for each in kinds if not isinstance(each, EnsembleKind))

    def add_to(self, routes: Routes, admission: Admission) -> None:
        add_paddle_service(routes, self.registry, admission, self._default_model)

    async def load(self) -> None:
        manager, turns = self._manager, asyncio.Semaphore(self._options.model_load_thread_count)

        async def load_one(name: str) -> ServingError | None:
            try:
                async with turns:
                    await manager.load_if_changed(name)
            except ServingError as error:
                log.error("%s", error)
                return error
            manager.states[name].is_named = True
            return None

        names, _ = await asyncio.gather(in_background(self._names_at_start), manager.scan())
        loads = [manager.tasks.start(load_one(name)) for name in names]
        failures = [each for each in await asyncio.gather(*loads) if each]
        if failures and self._options.exit_on_error:
            others = f" (and {len(failures) - 1} more, above)" if failures[1:] else ""
            raise bad_setup(f"{failures[0]}{others}; --exit-on-error=false would serve the rest")
        if self._options.model_control_mode == "poll":
            manager.tasks.start(polling.poll(manager))
        else:
            manager.tasks.start(follow_touches(self.registry.reload_triggers))
        if isinstance(manager, OnDemandManager):
            manager.tasks.start(manager.keep_scanning())
            return
        for state in manager.states.values():
            # As in Triton, a model whose config is refused does not count.
            has_failed = bool(state.failure) and not state.copies
            state.failed_at_start = has_failed and state.has_tried_versions

    async def unload(self) -> None:
        await self._manager.close()

    def status(self) -> Document:
        states = self._manager.states.values()
        errors = {each.name: each.failure.message for each in states if each.failure}
        return {"repository": {"mode": self._options.model_control_mode, "errors": errors}}

    def _names_at_start(self) -> Iterable[str]:
        options, on_disk = self._options, folders.names_in(self._options.roots)
        if not on_disk:
            log.warning("%s holds no model's folder", ", ".join(map(str, options.roots)))
        is_all = options.model_control_mode in ("none", "poll") or options.load_model == ("*",)
        return on_disk if is_all else dict.fromkeys(options.load_model)
