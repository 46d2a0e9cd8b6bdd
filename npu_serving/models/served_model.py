"""One version of a model behind its contract. Every caller comes through here."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.labels import Labels
from npu_serving.core.request import Outcome, Request
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import Tensors, lod_key
from npu_serving.models.contract import Contract
from npu_serving.models.kinds.base import ModelKind
from npu_serving.scheduling.reply_cache import Replies
from npu_serving.scheduling.scheduler import BatchingQueue, Joinable

_Send = Callable[[Outcome], None]


@dataclass(slots=True)
class _Visit:
    finish: _Send
    outputs: tuple[str, ...]
    arrived: float
    callers: int
    """What it adds to the traffic in flight."""
    count: int = 1
    has_replied: bool = False
    failure: Cause | None = None
    cache_key: bytes | None = None


class ServedModel(Joinable):
    def __init__(
        self,
        version: int,
        kind: ModelKind,
        labels: Mapping[str, Labels] | None = None,
        replies: Replies | None = None,
    ) -> None:
        self.config = kind.config
        self.name: str = self.config.name
        self.version = str(version)
        self.kind = kind
        self.stats = kind.stats
        self.labels = labels or {}
        shapeless = [spec.name for spec in kind.graph.inputs if spec.shape is None]
        self.contract = Contract(self.config, kind.limits_rows, shapeless)
        self.in_flight = 0
        self.used_at = time.monotonic()
        self.draining_versions: list[ServedModel] = []
        """Copies that this has replaced, which see their own sequences to the end."""
        self._replies = replies if self.config.response_cache.enable else None

    @cached_property
    def signature(self) -> Signature:
        """For Paddle Serving's clients, who go by aliases and send offsets inside a tensor."""
        graph = self.kind.graph
        return Signature(
            _for_paddle(self.contract.inputs, graph.inputs),
            _for_paddle(self.contract.outputs, graph.outputs),
        )

    def submit(self, request: Request) -> None:
        options, contract = request.options, self.contract
        for draining in self.draining_versions:
            if not options.starts and draining.kind.holds(options.sequence):
                draining.submit(request)
                return
        self.used_at = self.stats.last_at = time.monotonic()
        self.in_flight += 1
        request.wanted = options.outputs or request.wanted
        callers = self.stats.enter(request, self.used_at)
        visit = _Visit(request.finish, request.wanted, self.used_at, callers, request.count)
        request.finish = partial(self._finish, visit)
        try:
            if contract.is_decoupled and (request.on_reply or not self.kind.answers_plain_calls):
                request.on_reply = partial(self._reply, visit, self._stream_of(request))
            else:
                request.on_reply = None
            request.layout = contract.layout_of(request.inputs)
            contract.check_outputs(options.outputs)
        except ServingError as error:
            request.finish(error)
            return
        if not (self._replies and self._answer_from(self._replies, request, visit)):
            request.inputs = contract.for_model(request.inputs)
            self.kind.submit(request)

    def batching_queue(self, inputs: Tensors) -> BatchingQueue | None:
        contract = self.contract
        try:
            layout = contract.layout_of(inputs)
            if self._replies or layout.kind is None:
                return None
            return self.kind.batching_queue(contract.for_model(inputs), layout)
        except ServingError:
            return None

    @contextmanager
    def held(self) -> Iterator[None]:
        """So that it is not unloaded between the requests of one call."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Counts as a request, for a caller that reaches the engine without tensors."""
        self.stats.last_at = time.monotonic()
        visit = _Visit(lambda outcome: None, (), self.stats.last_at, callers=1)
        self.in_flight += 1
        self.stats.in_flight += 1
        try:
            yield
        except ServingError as error:
            visit.failure = error.cause
            raise
        finally:
            self._count(visit)

    def _stream_of(self, request: Request) -> _Send:
        if request.on_reply is None:
            raise ServingError(
                Cause.UNSUPPORTED,
                f"this call doesn't support models with decoupled transaction policy, as "
                f"{self.name!r} has; use a gRPC stream, or /generate_stream",
            )
        return request.on_reply

    def _answer_from(self, replies: Replies, request: Request, visit: _Visit) -> bool:
        scope = (self.name, self.version, visit.outputs, sorted(request.options.parameters.items()))
        key = replies.key_of(request, scope)
        known = replies.get(key)
        spent = time.monotonic() - visit.arrived
        self.stats.phases["cache_miss" if known is None else "cache_hit"].add(spent)
        if known is None:
            visit.cache_key = key
        else:
            self._count(visit)
            visit.finish(known)
        return known is not None

    def _reply(self, visit: _Visit, send: _Send, outcome: Outcome) -> None:
        if not visit.has_replied:
            visit.has_replied = True
            self.stats.first_reply_ms.add((time.monotonic() - visit.arrived) * 1e3)
        send(self._for_caller(visit, outcome))

    def _finish(self, visit: _Visit, outcome: Outcome) -> None:
        outcome = self._for_caller(visit, outcome)
        if visit.cache_key and self._replies and not isinstance(outcome, ServingError):
            self._replies.keep(visit.cache_key, outcome)
        self._count(visit)
        visit.finish(outcome)

    def _for_caller(self, visit: _Visit, outcome: Outcome) -> Outcome:
        if not isinstance(outcome, ServingError):
            try:
                return self.contract.for_caller(outcome, visit.outputs)
            except ServingError as error:
                outcome = error
        visit.failure = outcome.cause
        return outcome

    def _count(self, visit: _Visit) -> None:
        self.in_flight -= 1
        self.stats.in_flight -= visit.callers
        self.used_at = time.monotonic()
        seconds = self.used_at - visit.arrived
        if not (visit.failure and visit.count > 1):
            self.stats.finish(seconds, visit.failure, visit.count)


def _for_paddle(
    declared: Mapping[str, TensorSpec], in_graph: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    known = {name: spec for spec in in_graph for name in (spec.name, spec.public_name)}
    offsets = {lod_key(name) for name in declared if name in known and known[name].has_lod}
    return tuple(
        replace(known[name], name=name, dtype=spec.dtype, shape=known[name].shape and spec.shape)
        if name in known and known[name].alias
        else spec
        for name, spec in declared.items()
        if name not in offsets
    )
