"""The backend on an emulated host, split as in a server: one process builds, another runs."""

import pickle
import subprocess
import sys
from dataclasses import dataclass

from npu_serving.core.device import Device
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from tests.backends.ascend import remote
from tests.emulator.ascend.chips import parse_cards
from tests.support.emulator import Emulator
from tests.support.paths import ROOT


class Process:
    def __init__(self, emulator, log):
        command = [sys.executable, "-c", f"import {remote.__name__} as remote; remote.serve()"]
        self._log = log
        with log.open("ab") as stderr:
            self.popen = subprocess.Popen(
                [*emulator.prefix, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=ROOT,
            )

    def send(self, function, *arguments):
        pickle.dump((function, arguments), self.popen.stdin)
        self.popen.stdin.flush()

    def receive(self):
        assert self.popen.stdout.peek(1), self._log.read_text()
        answer = pickle.load(self.popen.stdout)
        if isinstance(answer, ServingError):
            raise answer
        return answer

    def call(self, function, *arguments):
        self.send(function, *arguments)
        return self.receive()

    def end(self):
        self.popen.communicate(timeout=60)
        return self.popen.returncode


@dataclass
class Loaded:
    worker: Process
    number: int
    signature: object
    coverage: object

    def run(self, **inputs):
        return self.worker.call(remote.run, self.number, inputs)

    def close(self):
        self.worker.call(remote.close, self.number)


class Host:
    """One card, /dev/davinci0. Leaving it checks that the emulator saw no misuse and no leak."""

    def __init__(self, folder, cache_dir, chip="910", **options):
        self.emulator = Emulator(folder / "host", f"{chip}:0", **options)
        self.device = Device("npu", chip=parse_cards(f"{chip}:0")[0].soc, is_virtual="vir" in chip)
        self.cache_dir = cache_dir
        self._log = folder / "log"
        self.server, self.worker = self.new_process(), self.new_process()

    def new_process(self):
        return Process(self.emulator, self._log)

    @property
    def log(self):
        return self._log.read_text()

    def spec(self, path, **options):
        return read_model(path, None, EngineOptions(**{"cache_dir": self.cache_dir, **options}))

    def build(self, path, **options):
        return self.server.call(remote.build, self.spec(path, **options), self.device)

    def rebuild(self, build):
        return self.server.call(remote.rebuild, build)

    def open(self, build):
        return Loaded(self.worker, *self.worker.call(remote.load, build.open, self.device))

    def load(self, path, **options):
        return self.open(self.build(path, **options))

    def end(self):
        statuses = [self.server.end(), self.worker.end()]
        assert (statuses, self.emulator.report()) == ([0, 0], []), self.log
