"""Runs a pipeline: each request passes the gate, and then the graph of ops."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Caller, Outcome, Request
from npu_serving.deployment.deployment import LoopClock
from npu_serving.pipeline.executor import reports
from npu_serving.pipeline.executor.context import RequestContext
from npu_serving.pipeline.executor.fork_server import WorkerStarter
from npu_serving.pipeline.executor.listener import WorkerListener
from npu_serving.pipeline.executor.op_models import OpModels
from npu_serving.pipeline.executor.op_thread import Occupancy, OpRunner
from npu_serving.pipeline.executor.op_worker import OpWorker, Workers, name_of_ops
from npu_serving.pipeline.executor.stage import Stage
from npu_serving.pipeline.executor.trace import TraceFile
from npu_serving.pipeline.plan import MESSAGE, OpNode, PipelinePlan, WorkerPlan
from npu_serving.protocols.pipeline.codes import ChannelDataErrcode, PipelineError
from npu_serving.runtime.runner import RunDone
from npu_serving.runtime.supervisor import Supervisor
from npu_serving.scheduling.admission import Admission
from npu_serving.scheduling.graph import Graph, GraphStep
from npu_serving.scheduling.policy import FifoPolicy
from npu_serving.scheduling.scheduler import Scheduler
from npu_serving.scheduling.stats import ModelStats
from npu_serving.server.workload import Samples, Workload
from npu_serving.tracing.requests import failure_in
from npu_serving.tracing.tracer import TRACING
from npu_serving.transport.routes import Routes

AddRoutes = Callable[["RunningPipeline", Routes, Admission], None]
Answer = Callable[[RequestContext, Any], None]
"""Takes the last value, or a ServingError."""

_CODE_OF = {Cause.DEADLINE: ChannelDataErrcode.TIMEOUT, Cause.CRASH: ChannelDataErrcode.UNKNOW}
_CLEAN_EXIT_SECONDS = 1


class _Gate:
    """Counts the requests in the graph. The queue before it holds those that find no place."""

    label = "gate"
    busy = 0

    def __init__(self, places: int, enter: Callable[[Request], None]) -> None:
        self.free = places
        self._enter = enter

    def run(self, batch: list[Request], done: RunDone) -> None:
        [request] = batch
        self.free -= 1
        request.finish = partial(self._leave, done, request.finish)
        self._enter(request)

    def _leave(self, done: RunDone, finish: Callable[[Outcome], None], outcome: Outcome) -> None:
        self.free += 1
        done(None)
        finish(outcome)


class RunningPipeline(Workload):
    """Starts a pipeline's workers and models, and runs its requests."""

    stock_labels: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, plan: PipelinePlan, starter: WorkerStarter, address: str, add_routes: AddRoutes
    ) -> None:
        self._plan = plan
        self._add_routes = add_routes
        self._op_models = OpModels()
        self._listener = WorkerListener(address)
        self._workers = Workers(starter)
        super().__init__(self._op_models.registry)
        threads = Counter(node for worker in plan.workers for node, _ in worker)
        size = max(plan.queue.max_queue_size, plan.in_flight)
        nodes = [*plan.nodes, *filter(None, [plan.packer])]
        self._stages = {node: Stage(node, threads[node], size, self._op_models) for node in nodes}
        self._supervisors = [self._new_supervisor(*each) for each in enumerate(plan.workers)]
        self._result = plan.nodes[-1].name
        steps = [GraphStep(node.needs, self._stages[node].submit) for node in plan.nodes]
        self._graph = Graph(steps, [self._result])
        self._gate: Scheduler | None = None
        if len(nodes) > 1 or threads.total() > plan.in_flight:  # Else the threads are the gate.
            queue = FifoPolicy(f"pipeline {plan.name!r}", plan.queue.max_queue_size)
            self._gate = Scheduler(queue, [_Gate(plan.in_flight, self._graph.submit)], LoopClock())
        is_one_step = not self._gate and plan.attempts == 1
        self._enter = self._stages[nodes[0]].submit if is_one_step else self._attempt
        self._stats = ModelStats()
        self._data_ids = itertools.count()
        self._trace: TraceFile | None = None
        self._summaries: asyncio.Task[None] | None = None

    def _new_supervisor(self, index: int, plan: WorkerPlan) -> Supervisor[OpWorker]:
        stages = [self._stages[node] for node in dict(plan)]

        def on_change() -> None:
            for stage in stages:
                stage.refuse_if_down()

        runners: dict[OpNode, OpRunner] = {}
        start = partial(self._workers.start, index, plan, runners)
        run_timeout = max(node.run_timeout for node, _ in plan)
        supervisor = Supervisor(name_of_ops(dict(plan)), start, run_timeout=run_timeout)
        supervisor.on_change, occupancy = on_change, Occupancy()
        for stage in stages:
            runners[stage.node] = stage.new_runner(supervisor, occupancy)
        return supervisor

    def add_to(self, routes: Routes, admission: Admission) -> None:
        super().add_to(routes, admission)
        self._add_routes(self, routes, admission)

    async def load(self) -> None:
        plan, workers = self._plan, self._workers
        self._trace = TraceFile(plan.trace_file) if plan.trace_file else None
        self._listener.greeters = {
            "models": self._op_models.greet,
            "thread": workers.greet_thread,
            "replace": workers.greet_replacement,
        }
        await self._listener.open()
        await workers.starter.open(workers.on_end)
        for model in [*(node.model for node in plan.nodes if node.model), *plan.other_models]:
            await self._op_models.load(model)
        for node in plan.nodes:
            if node.model:
                await self._op_models.prepare_for(node.model, node.input_shapes)
        await asyncio.gather(*(each.load() for each in self._supervisors))
        for each in self._supervisors:
            await each.watch()
        reports.advise(self._stages.values(), self._op_models, plan.in_flight)
        if plan.summary_seconds:
            summaries = reports.write_summaries(self._stages.values(), plan.summary_seconds)
            self._summaries = asyncio.create_task(summaries)

    async def unload(self) -> None:
        await self._workers.retiring.cancel()
        await asyncio.gather(*(each.stop() for each in self._supervisors))
        if self._summaries:
            self._summaries.cancel()
        self._listener.close()
        give_up = time.monotonic() + _CLEAN_EXIT_SECONDS
        while self._workers.by_token and time.monotonic() < give_up:
            await asyncio.sleep(0.01)
        await self._op_models.unload()
        if self._trace:
            self._trace.flush()

    @property
    def is_ready(self) -> bool:
        return super().is_ready and all(stage.is_ready for stage in self._stages.values())

    def status(self) -> dict[str, Any]:
        ops = [reports.op_status(stage, self._op_models) for stage in self._stages.values()]
        return {"pipeline": {"name": self._plan.name, "queued": self._queued, "ops": ops}}

    def metrics(self) -> Iterable[tuple[str, str, Samples]]:
        yield "npu_serving_pipeline_queue_length", "Requests waiting to enter", [({}, self._queued)]
        yield from reports.op_metrics(list(self._stages.values()))

    def stats(self) -> list[tuple[str, str, ModelStats]]:
        return [*super().stats(), (self._plan.name, "pipeline", self._stats)]

    def outline(self) -> Iterable[str]:
        return [reports.op_outline(stage, self._op_models) for stage in self._stages.values()]

    @property
    def _queued(self) -> int:
        return self._gate.queued if self._gate else 0

    def run(
        self,
        message: object,
        log_id: int,
        profiles: bool,
        caller: Caller,
        deadline: float,
        answer: Answer,
    ) -> None:
        spans: Any = [] if profiles or self._trace else None
        context = RequestContext(next(self._data_ids), log_id, caller, time.monotonic(), spans)
        inputs: dict[str, Any] = {MESSAGE: message}
        self._stats.in_flight += 1
        request = Request(inputs, context, partial(self._end, context, answer), deadline)
        if TRACING.tracer:
            TRACING.tracer.enter_pipeline(request, caller, self._plan.name)
        self._enter(request)

    def _attempt(self, whole: Request, attempt: int = 1) -> None:
        request = whole.derive(whole.inputs, partial(self._attempted, whole, attempt))
        (self._gate or self._graph).submit(request)

    def _attempted(self, whole: Request, attempt: int, outcome: Outcome) -> None:
        if isinstance(outcome, PipelineError):
            if outcome.code is ChannelDataErrcode.TIMEOUT and attempt < self._plan.attempts:
                self._attempt(whole, attempt + 1)
                return
        elif isinstance(outcome, ServingError):
            outcome = _for_reply(outcome)
        if whole.span:  # A packer makes a reply of an op's error.
            whole.span.failure = failure_in(outcome)
        packer = self._plan.packer
        if packer and isinstance(outcome, dict | PipelineError):
            last: Any = outcome if isinstance(outcome, dict) else {self._result: outcome}
            self._stages[packer].submit(whole.derive(last, whole.finish))
        else:
            whole.finish(outcome)

    def _end(self, context: RequestContext, answer: Answer, outcome: Outcome) -> None:
        context.is_over = True
        self._stats.in_flight -= 1
        if self._trace:
            self._trace.add(context)
        if isinstance(outcome, ServingError):
            answer(context, _for_reply(outcome))
        else:
            self._stats.finish(time.monotonic() - context.arrived)
            answer(context, *outcome.values())


def _for_reply(error: ServingError) -> ServingError:
    """Overload and the like stay the transport's errors, which load balancers understand."""
    if isinstance(error, PipelineError) or error.cause not in _CODE_OF:
        return error
    return PipelineError(_CODE_OF[error.cause], error.message)
