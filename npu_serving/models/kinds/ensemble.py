"""Serves several models as one graph. Each step goes through its member's own scheduler."""

import math
import time
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.labels import Labels
from npu_serving.core.request import Outcome, Reply, Request
from npu_serving.core.spec import TensorSpec
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.formats.triton.rules import check_whole, require
from npu_serving.formats.triton.schema import Config
from npu_serving.models.contract import models_spec
from npu_serving.models.kinds.base import ModelKind
from npu_serving.models.kinds.ensemble_rules import STEPS, check_ensemble
from npu_serving.models.kinds.ensemble_step import EnsembleTensor, Step
from npu_serving.models.kinds.ensemble_waits import may_deadlock
from npu_serving.models.registry import ModelRegistry
from npu_serving.scheduling.graph import Graph, GraphStep

_WINDOW = 32
"""How many of a decoupled step's replies the later steps work on, if the config sets no limit."""


class EnsembleKind(ModelKind):
    """Runs the steps of a config's `ensemble_scheduling`."""

    def __init__(self, config: Config, registry: ModelRegistry, max_queue_size: int) -> None:
        super().__init__(config)
        self._registry = registry
        self._max_queue_size = max_queue_size
        self._steps = [Step(registry, step) for step in config.ensemble_scheduling.step]
        self._makers = {name: (s, own) for s in self._steps for own, name in s.gives.items()}
        self._graph_for = lru_cache(maxsize=64)(self._build_graph)
        self._outputs: Mapping[str, TensorSpec] = {}
        self._in_order: list[Step] = []
        self._after: dict[Step, list[Step]] = {}
        """For each decoupled step, those that its replies pass through."""
        self._is_checked = False

    @property
    def is_ready(self) -> bool:
        are_up = all(self._registry.can_serve(each.name, each.version) for each in self._steps)
        return are_up and not self._find_fault()

    @property
    def calls(self) -> list[str]:
        return [step.name for step in self._steps]

    def status(self) -> dict[str, Any]:
        return {"backend": "ensemble", "steps": self.calls}

    def labels_of(self, output: str) -> Labels | None:
        step, own = self._makers.get(output, (None, ""))
        return step.labels_of(own) if step else None

    async def load(self) -> None:
        config = self.config
        check_whole(config)
        for index, step in enumerate(self._steps):
            try:
                # One member may have evicted another, if they do not fit together.
                await self._registry.source.ensure_loaded(step.name)
                step.contract = self._registry.find(step.name, step.version).contract
            except ServingError as error:
                raise ConfigError((*STEPS, index, "model_name"), error.message) from None
            for own in step.gives:
                step.labels_of(own)
            if most := config.ensemble_scheduling.max_inflight_requests:
                step.limit_to(most, self._max_queue_size)
        # As in Triton, the members decide this, whatever the config says.
        streams = any(step.contract.is_decoupled for step in self._steps)
        config.model_transaction_policy.decoupled = streams
        check_whole(config)
        self._outputs = {each.name: models_spec(config, each) for each in config.output}
        self._check_members()

    def submit(self, request: Request) -> None:
        if refusal := self._find_fault() or (self._after and self._find_overload(request)):
            request.finish(refusal)
            return
        is_batched = self.config.max_batch_size > 0
        given: Any = {name: EnsembleTensor(x, is_batched) for name, x in request.inputs.items()}
        run = request.derive(given, partial(self._finish, request, time.monotonic()))
        if send := request.on_reply:
            run.on_reply, run.room = lambda outcome: send(self._for_caller(outcome)), request.room
        self._graph_for(tuple(request.inputs), request.options.outputs).submit(run)

    def _check_members(self) -> None:
        """Raises ConfigError unless the ensemble fits its members as they are now."""
        self._graph_for.cache_clear()
        order = check_ensemble(self.config, [step.contract for step in self._steps])
        self._in_order = [self._steps[index] for index in order]
        forks = [step for step in self._steps if step.contract.is_decoupled]
        streams = self.config.model_transaction_policy.decoupled
        require(streams or not forks, STEPS, "a member has become decoupled")
        self._after = {fork: self._steps_after(fork) for fork in forks}
        self.followers = [(f.name, [s.name for s in after]) for f, after in self._after.items()]
        try:
            self._graph_for(tuple(each.name for each in self.config.input), ())
        except ServingError as error:
            raise ConfigError(STEPS, error.message) from None
        self._is_checked = True

    def _find_fault(self) -> ServingError | None:
        """Triton unloads an ensemble whose member has gone, so its clients expect "not found"."""
        try:
            for step in self._steps:
                if step.has_changed():
                    self._is_checked = False
            if not self._is_checked:
                self._check_members()
        except ConfigError as mistake:
            cause, why = Cause.NOT_FOUND, f"it no longer fits its members: {mistake}"
        except ServingError as error:
            cause, why = error.cause, f"its member is missing: {error}"
        else:
            return None
        subject = f"Request for unknown model: {self.config.name!r}"
        return ServingError(cause, f"{subject} has no available versions, since {why}")

    def _find_overload(self, request: Request) -> ServingError | None:
        """No queue refuses a stream's replies, so a new stream is refused in their place."""
        most = self._max_queue_size * _WINDOW
        if request.is_mid_stream or all(step.unfinished < most for step in self._steps):
            return None
        message = (
            f"Exceeds maximum queue size: {most} replies wait in ensemble {self.config.name!r}"
        )
        return ServingError(Cause.OVERLOADED, f"{message} (--max_queue_size); try again later")

    def _steps_after(self, fork: Step) -> list[Step]:
        after, forked = [], set(fork.gives.values())
        for step in self._in_order:
            if forked.intersection(step.takes.values()):
                after.append(step)
                forked.update(step.gives.values())
        return after

    def _window_of(self, fork: Step) -> float:
        after = self._after.get(fork, [])
        if not after or may_deadlock(self._registry, fork.name, [step.name for step in after]):
            return math.inf
        if most := self.config.ensemble_scheduling.max_inflight_requests:
            return int(most) * len(after)
        return max(_WINDOW, *(2 * step.contract.max_rows for step in after))

    def _build_graph(self, sent: tuple[str, ...], asked: tuple[str, ...]) -> Graph:
        """Steps that none of the outputs asked for depends on are left out."""
        results = list(asked or self._outputs)
        absent = {each.name for each in self.config.input}.difference(sent)
        wanted, steps = set(results), list[GraphStep]()
        for step in reversed(self._in_order):
            if not asked or wanted.intersection(step.gives.values()):
                needs = tuple(name for name in step.takes.values() if name not in absent)
                wanted.update(needs)
                window = partial(self._window_of, step) if step.contract.is_decoupled else None
                steps.insert(0, GraphStep(needs, step.submit, tuple(step.gives.values()), window))
        return Graph(steps, results)

    def _finish(self, request: Request, started: float, outcome: Outcome) -> None:
        if not isinstance(outcome, ServingError):
            self.stats.record_batch([request], started, time.monotonic() - started)
        request.finish(self._for_caller(outcome))

    def _for_caller(self, outcome: Mapping[str, Any] | ServingError) -> Outcome:
        if isinstance(outcome, ServingError) or not outcome:
            return outcome
        reply, is_batched = Reply(), self.config.max_batch_size > 0
        reply.parameters = {}
        for name, tensor in outcome.items():
            if tensor.values is not None:
                reply[name] = tensor.shaped_for(self._outputs[name], is_batched)
                # As Triton does. A cached reply must not name another caller's sequence.
                if tensor.place and tensor.values.size and not self.config.response_cache.enable:
                    reply.parameters = tensor.place._asdict()
        return reply
