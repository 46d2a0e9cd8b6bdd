"""Starts a server for the pipeline that a script has defined."""

import logging
import os
import threading
from contextvars import copy_context

from npu_serving.core.streams import never_block_server
from npu_serving.pipeline.executor.fork_server import ForkServer, ThreadStarter
from npu_serving.pipeline.executor.listener import new_address
from npu_serving.pipeline.executor.workload import AddRoutes, RunningPipeline
from npu_serving.pipeline.log_files import log_users_lines_to_files
from npu_serving.pipeline.plan import PipelinePlan
from npu_serving.pipeline.worker import model_calls
from npu_serving.pipeline.worker.main import work
from npu_serving.server.server import ServerOptions, serve

log = logging.getLogger(__name__)


def serve_pipeline(plan: PipelinePlan, options: ServerOptions, add_routes: AddRoutes) -> None:
    """After a dry run it raises SystemExit, since the script must not go on as if it had served."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    model_calls.stop_private_server()
    if not options.dry_run:
        never_block_server()  # Before the fork, so that the workers inherit it.
        log_users_lines_to_files()
    address, context = new_address(), copy_context()

    def run_worker(worker: int, token: int) -> None:
        context.copy().run(work, plan.workers[worker], address, token)

    starter = ThreadStarter(run_worker) if _needs_scripts_threads(plan) else ForkServer(run_worker)
    try:
        serve(options, lambda: RunningPipeline(plan, starter, address, add_routes))
    finally:
        starter.close()
        model_calls.use_server(None)
    if options.dry_run:
        raise SystemExit(0)


def _needs_scripts_threads(plan: PipelinePlan) -> bool:
    """Thread ops may rely on a thread of the script's, which a fork would leave behind."""
    others = [
        thread.name
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not thread.name.startswith(("engine-", "npu_serving-"))
        and not type(thread).__module__.startswith("tqdm")
    ]
    if not others or len(plan.workers) > 1 or plan.workers[0][0][1].process is not None:
        return False
    log.warning(
        "the script has threads of its own (%s), so its ops run beside them, in the server: "
        "one that crashes ends it. Start threads in init_op, and ops get a process of their own",
        ", ".join(others),
    )
    return True
