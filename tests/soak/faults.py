"""Injects faults into the servers, one at a time. Each must be seen to take effect."""

import platform
import re
import shutil
import time
from contextlib import closing
from functools import partial

import psutil

from tests.soak.load import FOR_PIPELINE, FOR_TENSORS
from tests.soak.models import FAULTY_CARD, HARMED_BY, HOMES, LANGUAGE, MODELS, PIPELINE, POISON
from tests.soak.request_types import TensorRequest
from tests.support.server import wait_until

_HEARTBEAT_LOST, _KERNEL_FAILED = 507010, 507011
_RECOVERY_SECONDS = 120
_OF_DIVISION = "SIGFPE" if platform.machine() == "x86_64" else "Gather"
_SIGNS = {
    "crashing": f"{_OF_DIVISION}|exited with status 1",
    "hanging": "hung",
    "ballooning": "--run_memory_mb",
}
"""What the refusal of each harmful input must say."""


class FaultInjector:
    def __init__(self, server, pipeline, emulator, root, load, random):
        self._server, self._emulator, self._root = server, emulator, root
        self._pipeline, self._load, self._random = pipeline, load, random
        self._process = psutil.Process(emulator.command_pid(server.process))
        fail, reloaded = partial(emulator.fail, FAULTY_CARD), ("both_cards", "cpu", "python")
        self.all = {
            **{f"reload {name}": (partial(self._reload, name), ()) for name in reloaded},
            "reload language": (partial(self._reload, LANGUAGE), ()),
            "reload a broken version": (self._reload_broken, ()),
            "kill a card's worker": (self._kill_on_card, [LANGUAGE]),
            "kill a worker on the CPU": (self._kill_on_cpu, ()),
            "kill the Python model": (partial(self._kill_named, server, "python"), ["python"]),
            "kill an op's worker": (partial(self._kill_named, pipeline, "op"), [PIPELINE]),
            "a card's heartbeat is lost": (
                partial(self._fail_card, fail, _HEARTBEAT_LOST),
                [LANGUAGE],
            ),
            "a card's kernels fault": (partial(self._fail_card, fail, _KERNEL_FAILED), [LANGUAGE]),
            "a card hangs": (partial(self._fail_card, emulator.hang, FAULTY_CARD), [LANGUAGE]),
            "an input faults a card": (partial(self._poison, "both_cards", POISON, "507011"), ()),
            **{
                f"{harm}: {subject}": (partial(self._poison, name, value, _SIGNS[harm]), ())
                for harm, value in HARMED_BY.items()
                for name, subject in [
                    (harm, "an ONNX model"),
                    ("python", "the Python model"),
                    (PIPELINE, "an op"),
                ]
            },
        }
        """By name: the action, and the models whose valid requests it may fail."""

    def wait_for_recovery(self):
        def is_well():
            models = [*self._server.status()["models"], *self._pipeline.status()["models"]]
            places = {each["name"]: each["devices"] for each in models if each["ready"]}
            is_ready = self._server.is_ready() and self._pipeline.is_ready()
            return is_ready and HOMES.items() <= places.items()

        _wait(is_well, "every model's return to its own devices")

    def wait_until_all_are_answered(self):
        """By the servers' own count, which has the requests of clients that left too."""
        servers, gauge = (self._server, self._pipeline), "npu_serving_requests_in_flight"
        _wait(lambda: all(each.metric(gauge) == 0 for each in servers), "the last answer")

    def _reload(self, name):
        unloaded = f"a copy of model {name!r}"
        before = self._server.log.count(unloaded)
        newest = self._newest(name)
        shutil.copytree(newest, newest.with_name(str(int(newest.name) + 1)))
        status, body = self._server.request("POST", f"/v2/repository/models/{name}/load")
        assert status == 200, body
        _wait(lambda: self._server.log.count(unloaded) > before, "the old copy's unloading")
        shutil.rmtree(newest)

    def _reload_broken(self):
        (broken := self._root / "faulty_card" / "2").mkdir()
        (broken / "model.onnx").write_bytes(self._random.bytes(100))
        status, _ = self._server.request("POST", "/v2/repository/models/faulty_card/load")
        shutil.rmtree(broken)
        assert status != 200, "the broken version loaded"

    def _newest(self, name):
        return max((self._root / name).glob("[0-9]*"), key=lambda folder: int(folder.name))

    def _kill_on_card(self):
        on_card = self._emulator.pids(FAULTY_CARD)
        self._kill([each for each in self._process.children() if each.pid in on_card])

    def _kill_on_cpu(self):
        on_cards = self._emulator.pids()
        self._kill([each for each in self._server.workers if each.pid not in on_cards])

    def _kill_named(self, server, name):
        pid = int((self._root.parent / f"{name}.pid").read_text())
        self._kill([each for each in server.descendants if each.pid == pid])

    def _kill(self, workers):
        assert workers, "there is no such worker"
        worker = workers[self._random.integers(len(workers))]
        worker.kill()
        _wait(lambda: not worker.is_running(), "the worker's reaping")

    def _fail_card(self, inject, argument):
        """It lasts until every worker that was on the card has been replaced."""
        before = set(self._emulator.pids(FAULTY_CARD))
        assert before, "no worker is on the card"
        inject(argument)
        try:
            _wait(lambda: before.isdisjoint(self._emulator.pids(FAULTY_CARD)), "the workers' end")
        finally:
            self._emulator.clear(FAULTY_CARD)

    def _poison(self, name, value, sign):
        """It goes amid good requests, which must not suffer for it."""
        protocol = self._random.choice(list(FOR_PIPELINE if name == PIPELINE else FOR_TENSORS))
        requests = [TensorRequest(MODELS[name], self._random, rows=1) for _ in range(5)]
        requests[2].poison(value)
        before = len(self._load.exchanges)
        with closing(self._load.connect(protocol)) as connection:
            self._load.ask(protocol, connection, requests)
        told = [e.detail for e in self._load.exchanges[before:] if e.model == name and e.detail]
        assert any(re.search(sign, each) for each in told), f"no refusal says {sign}: {told}"


def _wait(condition, what):
    wait_until(lambda: condition() or time.sleep(0.2), _RECOVERY_SECONDS, what)
