"""Reports on each op, for `/status`, `/metrics`, a dry run and the tracer's file."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from npu_serving.pipeline.executor.op_models import OpModels
from npu_serving.pipeline.executor.stage import OpStats, Stage
from npu_serving.pipeline.log_files import log_file
from npu_serving.pipeline.plan import MESSAGE
from npu_serving.server.workload import Samples

log = logging.getLogger(__name__)


def op_status(stage: Stage, op_models: OpModels) -> dict[str, Any]:
    node = stage.node
    model = node.model and op_models.loaded(node.model)
    return {
        "name": node.name,
        "inputs": [name for name in node.needs if name != MESSAGE],
        "model": model.name if model else None,
        "endpoints": list(node.endpoints),
        "objects": stage.threads,
        "workers": len(stage.supervisors),
        "restarts": _restarts(stage),
        "fault": stage.fault,
        "queued": stage.queued,
        "requests": stage.stats.requests,
        "failures": stage.stats.failures,
    }


def op_outline(stage: Stage, op_models: OpModels) -> str:
    status = op_status(stage, op_models)
    calls = status["model"] or ", ".join(status["endpoints"]) or "no model"
    return (
        f"op {status['name']!r} would follow {', '.join(status['inputs']) or 'the request'}, "
        f"call {calls}, and hold {status['objects']} request(s) at a time"
    )


def op_metrics(stages: Collection[Stage]) -> Iterator[tuple[str, str, Samples]]:
    for name, meaning, read in [
        ("requests_total", "Requests that reached the op", lambda s: s.stats.requests),
        ("failures_total", "Those that it failed", lambda s: s.stats.failures),
        ("queue_length", "Requests waiting for it", lambda s: s.queued),
        ("queue_seconds_total", "Time that they waited", lambda s: s.stats.queue_seconds),
        ("restarts_total", "Its workers replaced", _restarts),
    ]:
        samples = [({"op": stage.node.name}, read(stage)) for stage in stages]  # type: ignore[no-untyped-call]
        yield f"npu_serving_op_{name}", meaning, samples
    work = [
        ({"op": stage.node.name, "phase": phase}, seconds)
        for stage in stages
        for phase, seconds in stage.stats.work_seconds.items()
    ]
    yield "npu_serving_op_work_seconds_total", "Time in its hooks", work


def advise(stages: Collection[Stage], op_models: OpModels, in_flight: int) -> None:
    for stage in stages:
        model = stage.node.model and op_models.loaded(stage.node.model)
        runners = model.main.runners if model and model.main else []
        if runners and runners[0].label != "cpu" and min(stage.threads, in_flight) <= len(runners):
            log.info(
                "op %r leaves its device idle while it pre- and postprocesses; "
                "raise its concurrency, and worker_num, to %d or more",
                *(stage.node.name, 2 * len(runners)),
            )


async def write_summaries(stages: Collection[Stage], seconds: float) -> None:
    tracer = logging.Logger("tracer")
    tracer.addHandler(log_file("pipeline.tracer"))
    while True:
        earlier = [deepcopy(stage.stats) for stage in stages]
        await asyncio.sleep(seconds)
        for stage, before in zip(stages, earlier, strict=True):
            if stage.stats.requests > before.requests:
                tracer.info("op %r: %s", stage.node.name, _summary(before, stage.stats, seconds))


def _summary(before: OpStats, now: OpStats, seconds: float) -> str:
    count = now.requests - before.requests
    spent = {"queue": now.queue_seconds - before.queue_seconds} | {
        phase: total - before.work_seconds[phase] for phase, total in now.work_seconds.items()
    }
    means = ", ".join(f"{phase} {total / count * 1000:.3f} ms" for phase, total in spent.items())
    return f"{count / seconds:.1f} requests/s, {now.failures - before.failures} failed; {means}"


def _restarts(stage: Stage) -> int:
    return sum(each.restarts for each in stage.supervisors)
