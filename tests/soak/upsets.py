"""What is done to the server, one thing at a time. Each must be seen to take effect."""

import shutil
import time
from contextlib import closing
from functools import partial

import psutil

from tests.soak.load import PROTOCOLS
from tests.soak.models import FAULTY_CARD, HOMES, LANGUAGE, MODELS
from tests.soak.questions import Question
from tests.support.server import wait_until

_HEARTBEAT_LOST, _KERNEL_FAILED = 507010, 507011
_RECOVERY_SECONDS = 120


class Upsets:
    def __init__(self, server, emulator, root, load, random):
        self._server, self._emulator, self._root = server, emulator, root
        self._load, self._random = load, random
        self._process = psutil.Process(emulator.command_pid(server.process))
        fail, reloaded = partial(emulator.fail, FAULTY_CARD), ("both_cards", "cpu", "python")
        self.all = {
            **{f"reload {name}": (partial(self._reload, name), ()) for name in reloaded},
            "reload language": (partial(self._reload, LANGUAGE), ()),
            "reload a broken version": (self._reload_broken, ()),
            "kill a card's worker": (self._kill_on_card, [LANGUAGE]),
            "kill Paddle's worker": (self._kill_paddle, ()),
            "kill the Python model": (self._kill_python, ["python"]),
            "a card's heartbeat is lost": (partial(self._fault, fail, _HEARTBEAT_LOST), [LANGUAGE]),
            "a card's kernels fault": (partial(self._fault, fail, _KERNEL_FAILED), [LANGUAGE]),
            "a card hangs": (partial(self._fault, emulator.hang, FAULTY_CARD), [LANGUAGE]),
            "an input faults a card": (partial(self._poison, "both_cards"), ()),
            "an input ends the Python model": (partial(self._poison, "python"), ()),
        }
        """By name: the deed, and the models whose valid requests it may fail."""

    def wait_for_recovery(self):
        def is_well():
            models = self._server.status()["models"]
            places = {each["name"]: each["devices"] for each in models if each["ready"]}
            return HOMES.items() <= places.items()

        _wait(is_well, "every model's return to its own devices")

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

    def _kill_paddle(self):
        on_cards = self._emulator.pids()
        self._kill([each for each in self._server.workers if each.pid not in on_cards])

    def _kill_python(self):
        pid = int((self._root.parent / "python.pid").read_text())
        self._kill([each for each in self._process.children() if each.pid == pid])

    def _kill(self, workers):
        assert workers, "there is no such worker"
        worker = workers[self._random.integers(len(workers))]
        worker.kill()
        _wait(lambda: not worker.is_running(), "the worker's reaping")

    def _fault(self, inject, argument):
        """It lasts until every worker that was on the card has been replaced."""
        before = set(self._emulator.pids(FAULTY_CARD))
        assert before, "no worker is on the card"
        inject(argument)
        try:
            _wait(lambda: before.isdisjoint(self._emulator.pids(FAULTY_CARD)), "the workers' end")
        finally:
            self._emulator.clear(FAULTY_CARD)

    def _poison(self, name):
        """It goes amid good requests, which must not suffer for it."""
        protocol = self._random.choice([each for each in PROTOCOLS if each != "OpenAI"])
        questions = [Question(MODELS[name], self._random, rows=1) for _ in range(5)]
        questions[2].poison()
        with closing(PROTOCOLS[protocol](self._server)) as line:
            self._load.ask(protocol, line, questions)


def _wait(condition, what):
    wait_until(lambda: condition() or time.sleep(0.2), _RECOVERY_SECONDS, what)
