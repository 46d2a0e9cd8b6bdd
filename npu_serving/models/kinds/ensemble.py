"""Serves several models as one graph. Each step goes through its member's own scheduler."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome, Request
from npu_serving.core.spec import TensorSpec
from npu_serving.core.tensors import Array, Tensors
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.formats.triton.rules import check_whole
from npu_serving.formats.triton.schema import Config
from npu_serving.models.contract import Contract, models_spec
from npu_serving.models.kinds.base import ModelKind
from npu_serving.models.kinds.ensemble_rules import STEPS, check_ensemble
from npu_serving.models.registry import ModelRegistry
from npu_serving.scheduling.graph import Graph, GraphStep


class _Member:
    def __init__(self, registry: ModelRegistry, step: Config) -> None:
        self.name: str = step.model_name
        self.version = str(step.model_version) if step.model_version > 0 else ""
        self.takes: dict[str, str] = dict(step.input_map)
        self.gives: dict[str, str] = dict(step.output_map)
        self._absent: dict[str, Any] = dict.fromkeys(self.gives.values())
        self._registry = registry
        self.contract: Contract

    def submit(self, request: Request) -> None:
        """By name each time, since a member may be reloaded. What a step left out is None."""
        given = {own: request.inputs.get(name) for own, name in self.takes.items()}
        specs = self.contract.inputs
        if any(values is None and not specs[own].optional for own, values in given.items()):
            request.finish({} if self.contract.is_decoupled else self._absent)
            return
        inputs = {
            own: _with_rank_of(specs[own], values)
            for own, values in given.items()
            if values is not None
        }
        call = request.derive(inputs, partial(self._pass_on, request.finish))
        call.options = replace(request.options, outputs=tuple(self.gives))
        call.on_reply = request.on_reply and partial(self._pass_on, request.on_reply)
        self._registry.submit(self.name, self.version, call)

    def has_changed(self) -> bool:
        """Takes up the contract of a member that has been reloaded."""
        known = self.contract
        with suppress(ServingError):
            self.contract = self._registry.find(self.name, self.version).contract
        return self.contract is not known

    def _pass_on(self, send: Any, outcome: Outcome) -> None:
        if isinstance(outcome, ServingError):
            # A missing member is no sign that the caller named a missing model.
            cause = Cause.UNAVAILABLE if outcome.cause is Cause.NOT_FOUND else outcome.cause
            send(ServingError(cause, f"in the ensemble's step {self.name!r}: {outcome}"))
        elif outcome or not self.contract.is_decoupled:
            send(self._absent | {self.gives[own]: values for own, values in outcome.items()})
        else:
            send({})


class EnsembleKind(ModelKind):
    """Runs the steps of a config's `ensemble_scheduling`."""

    def __init__(self, config: Config, registry: ModelRegistry) -> None:
        super().__init__(config)
        self._registry = registry
        self._members = [_Member(registry, step) for step in config.ensemble_scheduling.step]
        self._graph_for = lru_cache(maxsize=64)(self._build_graph)
        self._outputs: Mapping[str, TensorSpec] = {}
        self._mismatch: ServingError | None = None

    @property
    def is_ready(self) -> bool:
        are_up = all(self._registry.can_serve(each.name, each.version) for each in self._members)
        return are_up and not self._find_mismatch()

    def status(self) -> dict[str, Any]:
        return {"backend": "ensemble", "steps": [member.name for member in self._members]}

    async def load(self) -> None:
        check_whole(self.config)
        for index, member in enumerate(self._members):
            try:
                # One member may have evicted another, if they do not fit together.
                await self._registry.source.ensure_loaded(member.name)
                member.contract = self._registry.find(member.name, member.version).contract
            except ServingError as error:
                raise ConfigError((*STEPS, index, "model_name"), error.message) from None
        order = check_ensemble(self.config, [member.contract for member in self._members])
        self._in_order = [self._members[index] for index in order]
        self._outputs = {each.name: models_spec(self.config, each) for each in self.config.output}
        if any(member.contract.is_decoupled for member in self._members):
            self.config.model_transaction_policy.decoupled = True
            check_whole(self.config)
        try:
            self._graph_for(tuple(each.name for each in self.config.input), ())
        except ServingError as error:
            raise ConfigError(STEPS, error.message) from None

    def submit(self, request: Request) -> None:
        if mismatch := self._find_mismatch():
            request.finish(mismatch)
            return
        run = request.derive(request.inputs, partial(self._finish, request, time.monotonic()))
        if send := request.on_reply:
            run.on_reply = lambda outcome: send(self._for_caller(outcome))
        self._graph_for(tuple(request.inputs), request.options.outputs).submit(run)

    def _find_mismatch(self) -> ServingError | None:
        if sum(member.has_changed() for member in self._members):
            self._graph_for.cache_clear()
            self._mismatch = None
            try:
                check_ensemble(self.config, [member.contract for member in self._members])
            except ConfigError as mistake:
                message = f"ensemble {self.config.name!r} no longer fits its members: {mistake}"
                self._mismatch = ServingError(Cause.UNAVAILABLE, message)
        return self._mismatch

    def _build_graph(self, sent: tuple[str, ...], asked: tuple[str, ...]) -> Graph:
        """Steps that none of the outputs asked for depends on are left out."""
        results = list(asked or self._outputs)
        absent = {each.name for each in self.config.input}.difference(sent)
        wanted, steps = set(results), list[GraphStep]()
        for member in reversed(self._in_order):
            if not asked or wanted.intersection(member.gives.values()):
                needs = tuple(name for name in member.takes.values() if name not in absent)
                wanted.update(needs)
                gives, forks = tuple(member.gives.values()), member.contract.is_decoupled
                steps.insert(0, GraphStep(needs, member.submit, gives, forks))
        return Graph(steps, results)

    def _finish(self, request: Request, started: float, outcome: Outcome) -> None:
        outcome = self._for_caller(outcome)
        if not outcome and not self.config.model_transaction_policy.decoupled:
            message = f"the steps of ensemble {self.config.name!r} gave none of its outputs"
            outcome = ServingError(Cause.ENGINE, message)
        if not isinstance(outcome, ServingError):
            self.stats.record_batch([request], started, time.monotonic() - started)
        request.finish(outcome)

    def _for_caller(self, outcome: Outcome) -> Tensors | ServingError:
        if isinstance(outcome, ServingError):
            return outcome
        return {
            name: _with_rank_of(self._outputs[name], each)
            for name, each in outcome.items()
            if each is not None
        }


def _with_rank_of(spec: TensorSpec, values: Array) -> Array:
    """Between a model that batches and one that does not, a batch axis of 1 comes or goes."""
    extra = values.ndim - len(spec.shape or ())
    if extra == 1 and len(values) == 1:
        return values.reshape(values.shape[1:])
    return values[None] if extra == -1 else values
