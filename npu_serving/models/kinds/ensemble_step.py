"""Calls one member of an ensemble, with the ensemble's tensors under the member's names."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from npu_serving.core.errors import ServingError
from npu_serving.core.labels import Labels
from npu_serving.core.request import Outcome, Parameters, Reply, Request
from npu_serving.core.spec import TensorSpec
from npu_serving.core.tensors import Array
from npu_serving.deployment.deployment import LoopClock
from npu_serving.formats.triton.schema import Config
from npu_serving.models.contract import Contract, fits
from npu_serving.models.registry import ModelRegistry
from npu_serving.scheduling.limiter import Limiter
from npu_serving.scheduling.policy import FifoPolicy
from npu_serving.scheduling.scheduler import Scheduler


class SequencePlace(NamedTuple):
    """Says which sequence a request is in, by the names of KServe's parameters."""

    sequence_id: Any
    sequence_start: bool
    sequence_end: bool

    def changed_by(self, parameters: Parameters) -> "SequencePlace":
        """A step's response may put the steps after it in a sequence of its choice."""
        if parameters.keys().isdisjoint(self._fields):
            return self
        number, starts, ends = map(parameters.get, self._fields)
        return SequencePlace(number or self.sequence_id, bool(starts), bool(ends))


class EnsembleTensor(NamedTuple):
    """Holds a tensor on its way between steps, with what the next step must know of its source."""

    values: Array | None
    """None if its source left it out."""
    is_batched: bool
    place: SequencePlace | None = None
    """None for an input of the ensemble."""

    def shaped_for(self, spec: TensorSpec, is_batched: bool) -> Array:
        """Between a model that batches and one that does not, a batch axis of 1 comes or goes."""
        values, shape = self.values, spec.shape or ()
        assert values is not None
        if is_batched == self.is_batched:
            return values
        if is_batched:
            return values[None] if fits(shape[1:], values.shape) else values
        is_extra = values.shape[:1] == (1,) and not fits(shape, values.shape)
        return values.reshape(values.shape[1:]) if is_extra else values


class Step:
    """Runs one step of an ensemble. It finds its member by name each time, to follow a reload."""

    def __init__(self, registry: ModelRegistry, step: Config) -> None:
        self.name: str = step.model_name
        self.version = str(step.model_version) if step.model_version > 0 else ""
        self.takes: dict[str, str] = dict(step.input_map)
        self.gives: dict[str, str] = dict(step.output_map)
        self.contract: Contract
        self.unfinished = 0
        self._registry = registry
        self._start: Callable[[Request], None] = partial(registry.submit, self.name, self.version)
        self._labels: dict[str, Labels | None] = {}

    def limit_to(self, most: int, capacity: int) -> None:
        """Only `most` requests are in the member at once, and `capacity` more may wait here."""
        policy = FifoPolicy(f"the step to model {self.name!r}", capacity)
        self._start = Scheduler(policy, [Limiter(self.name, most, self._start)], LoopClock()).submit

    def submit(self, request: Request) -> None:
        given: Mapping[str, Any] = request.inputs
        contract, options, inputs, place = self.contract, request.options, {}, None
        for own, name in self.takes.items():
            if tensor := given.get(name):
                place = place or tensor.place
                if tensor.values is not None:
                    inputs[own] = tensor.shaped_for(contract.inputs[own], contract.max_rows > 0)
        place = place or SequencePlace(options.sequence, options.starts, options.ends)
        call = request.derive(inputs, partial(self._finish, request.finish, place))
        call.options = replace(
            options, outputs=tuple(self.gives), sequence=place[0], starts=place[1], ends=place[2]
        )
        if request.on_reply:
            call.on_reply, call.room = partial(self._pass_on, request.on_reply, place), request.room
        self.unfinished += 1
        self._start(call)

    def has_changed(self) -> bool:
        """Takes up the contract of a member that has been reloaded. Raises if it has gone."""
        known = self.contract
        try:
            self.contract = self._registry.find(self.name, self.version).contract
        except ServingError:
            if not self._registry.can_serve(self.name, self.version):
                raise
        return self.contract is not known

    def labels_of(self, own: str) -> Labels | None:
        """The last that were seen, if the member has been evicted."""
        with suppress(ServingError):
            self._labels[own] = self._registry.find(self.name, self.version).labels_of(own)
        return self._labels.get(own)

    def _finish(self, finish: Any, place: SequencePlace, outcome: Outcome) -> None:
        self.unfinished -= 1
        self._pass_on(finish, place, outcome)

    def _pass_on(self, send: Any, place: SequencePlace, outcome: Outcome) -> None:
        contract = self.contract
        if isinstance(outcome, ServingError):
            send(ServingError(outcome.cause, f"in the ensemble's step {self.name!r}: {outcome}"))
        elif outcome or isinstance(outcome, Reply) or not contract.is_decoupled:
            if isinstance(outcome, Reply):
                place = place.changed_by(outcome.parameters)
            source = (contract.max_rows > 0, place)
            gives = self.gives.items()
            send({name: EnsembleTensor(outcome.get(own), *source) for own, name in gives})
        else:
            send({})
