"""Soak a real server on emulated cards with mixed load and faults. It exits 1 on any breach."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.soak import gauges, models
from tests.soak.drops import DROPS
from tests.soak.judge import Record, Upset, breaches
from tests.soak.load import PROTOCOLS, Load
from tests.soak.report import tables
from tests.soak.upsets import Upsets
from tests.support.emulator import Emulator
from tests.support.paths import CACHE
from tests.support.server import serving

_FLAGS = (
    *("--model-control-mode", "explicit", "--load-model", "*", "--use_ascend_cl"),
    *("--run_timeout", 5, "--request_timeout", 60, "--thread", 1),
)
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "ORT_DISABLE_TELEMETRY": "1"}
_WARM_UP_ROUNDS = 2


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of load (default: 20)")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule and the requests")
    parser.add_argument("--out", type=Path, default=CACHE / "soak", help="for the log and samples")
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="further flags for the server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        record = soak(Path(folder), options)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "server.log").write_text(record.log)
    (options.out / "samples.json").write_text(json.dumps(record.samples, indent=1))
    found = breaches(record)
    print(f"\n{options.minutes:g} minutes on emulated cards, seed {options.seed}.\n")
    print(tables(record), "", *(f"BREACH: {each}" for each in found), sep="\n")
    print(f"{'Failed' if found else 'Passed'}. The log and the samples are in {options.out}")
    return 1 if found else 0


def soak(folder, options):
    root = models.build(folder)
    emulator = Emulator(folder / "host", f"910B3:{models.SOUND_CARD},{models.FAULTY_CARD}")
    emulator.poison(models.POISON)
    record = Record([*PROTOCOLS, *DROPS, *(each.name for each in models.USUAL)])
    flags = ["--model-repository", root, *_FLAGS, *options.flags]
    print("Loading the models", file=sys.stderr)
    with serving(*flags, prefix=emulator.prefix, env=_ENVIRONMENT) as server:
        pid, random = emulator.command_pid(server.process), np.random.default_rng(options.seed)
        with Load(server, options.seed) as load:
            upsets = Upsets(server, emulator, root, load, random)
            record.planned += upsets.all
            try:
                schedule = _schedule(list(upsets.all), options)
                _upset(upsets, schedule, record, lambda: gauges.sample(pid, emulator))
            except (AssertionError, OSError, psutil.Error) as error:
                record.mishaps.append(f"{record.upsets[-1].name}: {error}")
        family = server.descendants if server.process.poll() is None else []
        record.exit_status = server.stop()
        record.survivors = _survivors(family)
        record.log = server.log
    record.exchanges, record.drops = load.exchanges, load.drops
    record.mishaps += [f"a client stopped: {error}" for error in load.errors]
    record.emulator_report = emulator.report()
    return record


def _schedule(names, options):
    """Rounds of every upset, each in an order of its own."""
    random, end = np.random.default_rng(options.seed), time.monotonic() + 60 * options.minutes
    while True:
        for name in random.permutation(names).tolist():
            if time.monotonic() > end:
                return
            yield name


def _upset(upsets, schedule, record, take_sample):
    started = time.monotonic()
    for name in schedule:
        (act, may_fail), began = upsets.all[name], time.monotonic()
        try:
            act()
            upsets.wait_for_recovery()
        finally:
            record.upsets.append(Upset(name, began, time.monotonic(), may_fail))
        sample = take_sample()
        if len(record.upsets) > _WARM_UP_ROUNDS * len(upsets.all):
            record.samples.append(sample)
        held = f"{sample['all memory, MB']:.0f} MB, {sample['descriptors']} descriptors"
        print(f"{time.monotonic() - started:5.0f} s  {name}; then {held}", file=sys.stderr)


def _survivors(family):
    _, alive = psutil.wait_procs(family, timeout=5)
    return [each.pid for each in alive if each.status() != psutil.STATUS_ZOMBIE]


if __name__ == "__main__":
    sys.exit(main())
