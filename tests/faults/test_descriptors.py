"""A server that has run out of file descriptors says so, and is well again once it has some."""

import http.client
import json
import os
import resource
from contextlib import closing, contextmanager

import psutil
import pytest

from tests.support.emulator import Emulator
from tests.support.triton import GATED, Repository, x_to_y

pytestmark = pytest.mark.slow

ON_CPU = "instance_group { kind: KIND_CPU }"
SHORTAGE = "Too many open files (the limit is"


class Starved:
    """It has a connection from before the shortage."""

    def __init__(self, server, emulator):
        self.server, self.emulator = server, emulator
        self.process = psutil.Process(emulator.command_pid(server.process))
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)

    def post(self, path, document=None):
        self.connection.request("POST", path, json.dumps(document or {}))
        response = self.connection.getresponse()
        return response.status, response.read().decode()

    def infer(self, model, rows=1):
        x = {"name": "x", "datatype": "FP32", "shape": [rows, 4], "data": [1] * 4 * rows}
        return self.post(f"/v2/models/{model}/infer", {"inputs": [x]})

    def load(self, model):
        return self.post(f"/v2/repository/models/{model}/load")

    @contextmanager
    def with_spare(self, count):
        """With None, not even a descriptor that is closed meanwhile can be used again."""
        self.post("/v2/repository/index")
        pid, limits = self.process.pid, self.process.rlimit(resource.RLIMIT_NOFILE)
        used = set(map(int, os.listdir(f"/proc/{pid}/fd")))  # noqa: PTH208
        limit = 3 if count is None else [n for n in range(999) if n not in used][count]
        self.process.rlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            yield
        finally:
            self.process.rlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module")
def starved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("descriptors")
    emulator, repository = Emulator(folder / "host", "910:7"), Repository(folder)
    repository.scale("card")
    repository.scale("cpu", 2, ON_CPU)
    repository.python("python", GATED, x_to_y() + ON_CPU)
    repository.python("later", GATED, x_to_y() + ON_CPU)
    flags = ["--use_ascend_cl", "--model-control-mode", "explicit"]
    flags += [f"--load-model={name}" for name in ("card", "cpu", "python")]
    with repository.serving(*flags, prefix=emulator.prefix) as server:
        starved = Starved(server, emulator)
        with closing(starved.connection):
            yield starved
    assert "Traceback" not in server.log


def test_a_load_fails_with_the_cause_and_the_others_serve_on(starved):
    for spare in (0, 1, 3):
        with starved.with_spare(spare):
            status, error = starved.load("later")

            assert status == 503 and SHORTAGE in error
            assert starved.infer("cpu")[0] == 200
    assert starved.load("later")[0] == 200


@pytest.mark.parametrize(("model", "module"), [("card", "worker_main"), ("python", "python.host")])
def test_a_worker_that_cannot_restart_is_refused_with_the_cause_and_returns(starved, model, module):
    workers = [each for each in starved.process.children() if module in str(each.cmdline())]
    told = starved.server.log.count(SHORTAGE)

    with starved.with_spare(None):
        for worker in workers:
            worker.kill()
        starved.server.wait_for(lambda: starved.server.log.count(SHORTAGE) > told)
        status, error = starved.server.wait_for(lambda: (r := starved.infer(model))[0] == 503 and r)

        assert status == 503 and SHORTAGE in error
        assert starved.infer("cpu")[0] == 200
    starved.server.wait_for(lambda: starved.infer(model)[0] == 200)


def test_the_fallback_that_could_not_load_then_is_tried_again(starved):
    def devices():
        models = starved.server.status()["models"]
        return next(each["devices"] for each in models if each["name"] == "card")

    starved.emulator.fail(7, 507010)
    with starved.with_spare(None):
        starved.server.wait_for(lambda: starved.infer("card")[0] == 503)

    starved.server.wait_for(lambda: starved.infer("card")[0] == 200)
    assert devices() == ["cpu"]
