"""What a server of the small model costs before any load: its start, its memory, its CPU."""

import time
from contextlib import closing

from benchmarks.ours import ours
from benchmarks.payloads import KSERVE_JSON
from benchmarks.peers import OFF, litserve, mlserver, mosec, paddle, triton
from benchmarks.processes import megabytes, share_of_a_core
from benchmarks.results import Row, Table, to_best
from benchmarks.rounds import RunLength
from benchmarks.running import RunningServer
from benchmarks.small_model import small_job

_SETTLE_SECONDS = 1


def measure(run_length: RunLength) -> Table:
    job = small_job(bodies=1)
    # Each at its leanest.
    contenders = [
        ours("npu_serving", KSERVE_JSON),
        *mosec(OFF),
        *triton(KSERVE_JSON, OFF),
        *mlserver(KSERVE_JSON, OFF),
        *litserve(OFF),
        *paddle((1, OFF)),
    ]
    rows = [
        Row(each.name, each.role, each.setting, {"start": [], "memory": []}) for each in contenders
    ]
    # A first start of each warms the caches, and is the one that is watched while idle.
    for contender, row in zip(contenders, rows, strict=True):
        with closing(RunningServer(contender, job)) as server, server.awake():
            time.sleep(_SETTLE_SECONDS)
            row.figures["idle"] = [share_of_a_core(server.pid, 2 * run_length.seconds)]
    for _ in range(run_length.rounds):
        for contender, row in zip(contenders, rows, strict=True):
            with closing(RunningServer(contender, job)) as server:
                row.figures["start"].append(server.start_seconds)
                row.figures["memory"].append(megabytes(server.pid))
    ratios = [to_best(rows, figure, "peer") for figure in ("start", "memory")]
    return Table("Small model, idle", rows, ratios, ("start", "memory", "idle"))
