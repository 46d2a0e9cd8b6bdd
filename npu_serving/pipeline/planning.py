"""Builds a pipeline's plan from its ops and config: the nodes, and their processes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from npu_serving.core.errors import bad_setup
from npu_serving.core.yaml_file import did_you_mean
from npu_serving.pipeline import launch
from npu_serving.pipeline.config import ConfigReader, DagConfig, OpConfig, TopConfig, TracerConfig
from npu_serving.pipeline.ends import RequestOp, ResponseOp
from npu_serving.pipeline.log_files import log_folder
from npu_serving.pipeline.nodes import NodeMaker
from npu_serving.pipeline.op import Op
from npu_serving.pipeline.plan import (
    MESSAGE,
    OpNode,
    PipelinePlan,
    ReplicaIndex,
    WorkerPlan,
    op_threads,
)
from npu_serving.pipeline.worker.handlers import PACKER, UNPACKER, pack_with, unpack_with
from npu_serving.scheduling.graph import in_order
from npu_serving.server.server import ServerOptions
from npu_serving.settings.config_file import parse_settings
from npu_serving.settings.flags import Settings
from npu_serving.settings.resolve import as_settings
from npu_serving.settings.server_options import server_options

log = logging.getLogger(__name__)

_MOST_THREADS_PER_END_OP = 8


def plan_pipeline(
    name: str | None, response: ResponseOp, document: Mapping[Any, Any], source: str
) -> tuple[PipelinePlan, ServerOptions]:
    reader = ConfigReader(source)
    top = reader.read(TopConfig, document)
    dag = reader.read(DagConfig, top.dag, "dag.")
    tracer = reader.read(TracerConfig, dag.tracer, "dag.tracer.")
    flags = parse_settings(top.flags, source)
    settings = as_settings(flags | launch.CURRENT.flags)
    request, ops = _ops_in_order(response)
    _check_names(reader, top, ops)

    timeout = settings.request_timeout
    unpacker = _end(UNPACKER, request, RequestOp.unpack_request_package, unpack_with, timeout)
    packer = _end(PACKER, response, ResponseOp.pack_response_package, pack_with, timeout)
    maker = NodeMaker(reader, flags, [request, *ops], None if packer else ops[-1].name, timeout)
    first = UNPACKER if unpacker else MESSAGE
    made = [maker.make(op, top.op.get(op.name) or {}, _needs(op, first)) for op in ops]
    launch.warn_of_ignored(source, reader.ignored)

    trace_file = log_folder() / "pipeline.trace.json" if dag.use_profile else None
    plan = PipelinePlan(
        name or "pipeline",
        [*filter(None, [unpacker]), *(node for node, _ in made)],
        _workers(top, dag, made, [end for end in (unpacker, packer) if end]),
        top.worker_num,
        settings.queue,
        packer,
        dag.retry,
        launch.CURRENT.early_models,
        settings.trace_file or trace_file,
        tracer.interval_s if tracer.interval_s >= 1 else None,
    )
    return plan, _options(reader, top, dag, settings)


def _ops_in_order(response: ResponseOp) -> tuple[Op, list[Op]]:
    """The request's op, and the others, each after its inputs."""
    by_name: dict[str, Op] = {}
    unseen = list(response.get_input_ops())
    while unseen:
        op = unseen.pop()
        if op.name not in by_name:
            by_name[op.name] = op
            unseen += op.get_input_ops()
        elif by_name[op.name] is not op:
            raise bad_setup(f"two ops are named {op.name!r}; each needs a name of its own")
    follows = {name: [each.name for each in op.get_input_ops()] for name, op in by_name.items()}
    ordered = [by_name[name] for name in in_order(follows, "ops")]
    for op in ordered:
        if not op.get_input_ops() and not isinstance(op, RequestOp):
            raise bad_setup(f"op {op.name!r} has no input_ops; give it the request's op")
        for target in op.get_jump_to_ops():
            if by_name.get(target.name) is not target:
                raise bad_setup(f"op {op.name!r} jumps to {target.name!r}, which is not in use")
    if len(ordered) < 2:
        raise bad_setup("there is no op between the request and the response")
    return ordered[0], ordered[1:]


def _check_names(reader: ConfigReader, top: TopConfig, ops: Sequence[Op]) -> None:
    """Configs are often shared, with sections to spare. But a misspelt op would lose its model."""
    names = [op.name for op in ops]
    unset = [name for name in names if name not in top.op]
    for name in (name for name in top.op if name not in names):
        problem = f"the script has no such op, only {names}"
        if unset:
            raise reader.wrong(f"op.{name}", f"{problem}{did_you_mean(name, unset)}")
        log.warning("%s: op.%s is ignored: %s", reader.source, name, problem)


def _needs(op: Op, first: str) -> tuple[str, ...]:
    return tuple(first if isinstance(each, RequestOp) else each.name for each in op.get_input_ops())


def _end(
    name: str, op: Op, hook: Any, handle: Callable[..., Any], run_timeout: float
) -> OpNode | None:
    """None where the hook is our own, which needs no thread: the op beside it does that work."""
    if getattr(getattr(op, hook.__name__), "__func__", None) is hook:
        return None
    needs = (MESSAGE,) if name == UNPACKER else (op.get_input_ops()[0].name,)
    return OpNode(name, needs, lambda _: lambda: partial(handle, op), run_timeout)


def _workers(
    top: TopConfig, dag: DagConfig, ops: Sequence[tuple[OpNode, OpConfig]], ends: Sequence[OpNode]
) -> list[WorkerPlan]:
    if top.build_dag_each_worker:
        nodes = [*ends, *(node for node, _ in ops)]
        processes = [None if dag.is_thread_op else index for index in range(top.worker_num)]
        return [[(node, ReplicaIndex(each, is_first=True)) for node in nodes] for each in processes]
    count = min(top.worker_num, _MOST_THREADS_PER_END_OP)
    shared = [thread for end in ends for thread in op_threads(end, count)]
    own: list[WorkerPlan] = []
    for node, config in ops:
        # A batch needs an object for each of its requests.
        batch = config.batch_size if node.model or node.endpoints else 1
        if dag.is_thread_op:
            shared += op_threads(node, min(config.concurrency * batch, top.worker_num))
        else:
            batch = min(batch, top.worker_num)
            own += [op_threads(node, batch, index) for index in range(config.concurrency)]
    return [*filter(None, [shared]), *own]


def _options(
    reader: ConfigReader, top: TopConfig, dag: DagConfig, settings: Settings
) -> ServerOptions:
    ports = {"http_port": top.http_port, "rpc_port": top.rpc_port}
    named = {port: key for key, port in ports.items() if port is not None}
    if settings.port is not None and "port" in launch.CURRENT.flags:
        named = {settings.port: "--port"}
    if not named:
        raise reader.wrong("http_port", "the config needs this, or rpc_port, or both")
    options = replace(server_options(settings), ports={key: port for port, key in named.items()})
    if dag.enable_prometheus and dag.prometheus_port is not None:
        return replace(options, metrics_port=dag.prometheus_port, metrics_host=settings.host)
    return options
