"""Soak two real servers on emulated cards with mixed load and faults. Exit 1 if a rule breaks."""

import argparse
import json
import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from tests.soak import gauges, models, pipeline
from tests.soak.disconnects import DISCONNECTS
from tests.soak.faults import FaultInjector
from tests.soak.load import PROTOCOLS, Load
from tests.soak.report import tables
from tests.soak.rules import Fault, Record, violations
from tests.support.emulator import Emulator
from tests.support.paths import CACHE
from tests.support.pipelines import running_script
from tests.support.server import serving

_REPOSITORY = ("--model-control-mode=explicit", "--load-model=*", "--use_ascend_cl", "--thread=1")
_LIMITS = ("--run_timeout=5", "--request_timeout=60", "--run_memory_mb=256")
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "ORT_DISABLE_TELEMETRY": "1"}
_WARM_UP_ROUNDS = 2


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of load (default: 20)")
    parser.add_argument("--once", action="store_true", help="each fault once, with no samples")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule and the requests")
    parser.add_argument("--out", type=Path, default=CACHE / "soak", help="for the log and samples")
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="further flags for the servers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        record = soak(Path(folder), options)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "server.log").write_text(record.log)
    (options.out / "samples.json").write_text(json.dumps(record.samples, indent=1))
    found = violations(record)
    length = "One round" if options.once else f"{options.minutes:g} minutes"
    print(f"\n{length} on emulated cards, seed {options.seed}.\n")
    print(tables(record), "", *(f"VIOLATION: {each}" for each in found), sep="\n")
    print(f"{'Failed' if found else 'Passed'}. The log and the samples are in {options.out}")
    return 1 if found else 0


def soak(folder, options):
    root = models.build(folder)
    emulator = Emulator(folder / "host", f"910B3:{models.SOUND_CARD},{models.FAULTY_CARD}")
    emulator.poison(models.POISON)
    names = [*PROTOCOLS, *DISCONNECTS, *(each.name for each in models.USUAL)]
    record = Record(names, checks_growth=not options.once)
    flags, script = [*_LIMITS, *options.flags], pipeline.build(folder)
    stored = ["--model-repository", root, *_REPOSITORY]
    print("Loading the models", file=sys.stderr)
    with (
        serving(*stored, *flags, prefix=emulator.prefix, env=_ENVIRONMENT) as server,
        running_script(script, *flags, prefix=emulator.prefix) as ops,
    ):
        pids = [emulator.command_pid(each.process) for each in (server, ops)]
        load = Load(server, ops, options.seed)
        injector = FaultInjector(
            server, ops, emulator, root, load, np.random.default_rng(options.seed)
        )
        record.planned += injector.all
        try:
            with load:
                schedule = _schedule(list(injector.all), options)
                _inject_faults(injector, schedule, record, partial(gauges.sample, pids, emulator))
            injector.wait_until_all_are_answered()
        except (AssertionError, OSError, psutil.Error) as error:
            record.errors.append(f"{record.faults[-1].name}: {error}")
        for each in (ops, server):
            processes = each.descendants if each.process.poll() is None else []
            record.exit_statuses.append(each.stop())
            record.survivors += _survivors(processes)
        record.log = f"{server.log}\nThe pipeline's server:\n{ops.log}"
    record.exchanges, record.disconnects = load.exchanges, load.disconnects
    record.errors += [f"a client stopped: {error}" for error in load.errors]
    record.emulator_report = emulator.report()
    return record


def _schedule(names, options):
    """Rounds of every fault, each in an order of its own."""
    random, end = np.random.default_rng(options.seed), time.monotonic() + 60 * options.minutes
    if options.once:
        yield from random.permutation(names).tolist()
    while not options.once:
        for name in random.permutation(names).tolist():
            if time.monotonic() > end:
                return
            yield name


def _inject_faults(injector, schedule, record, take_sample):
    started, sample = time.monotonic(), {"processes": math.inf}
    for name in schedule:
        (act, may_fail), began = injector.all[name], time.monotonic()
        try:
            act()
            injector.wait_for_recovery()
        finally:
            record.faults.append(Fault(name, began, time.monotonic(), may_fail))
        if record.checks_growth:
            sample = take_sample(sample["processes"])
            name += f"; then {sample['all memory, MB']:.0f} MB, {sample['processes']} processes"
        if len(record.faults) > _WARM_UP_ROUNDS * len(injector.all):
            record.samples.append(sample)
        print(f"{time.monotonic() - started:5.0f} s  {name}", file=sys.stderr)


def _survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    return [each.pid for each in alive if each.status() != psutil.STATUS_ZOMBIE]


if __name__ == "__main__":
    sys.exit(main())
