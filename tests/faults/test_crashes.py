"""Requests that end their workers, and a server that is killed. Every card here is emulated."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.emulator import Emulator
from tests.support.pipelines import ask_at_once, running_script, write_script
from tests.support.server import wait_until
from tests.support.triton import Client, Gate, Repository, refused, row, x_to_y

POISON = 12345
ON_CPU = "instance_group { kind: KIND_CPU }"
FRAGILE = f"""
    def initialize(self, arguments):
        import subprocess
        self.child = subprocess.Popen(["sleep", "600"])

    def execute(self, requests):
        for request in requests:
            if gate := json.loads(request.parameters()).get("gate"):
                open(f"{{gate}}.{{request.request_id()}}.entered", "w").close()
                while not os.path.exists(gate):
                    time.sleep(0.005)
            if {POISON} in get(request):
                os._exit(3)
        return [reply(y=2 * get(request)) for request in requests]
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    emulator, repository = Emulator(folder / "host", "910:6"), Repository(folder)
    emulator.poison(POISON)
    repository.scale("card")
    repository.python("python", FRAGILE, f"{x_to_y()} dynamic_batching {{}} {ON_CPU}")
    return emulator, repository


def on(host, *flags, **options):
    emulator, repository = host
    flags = ["--use_ascend_cl", "--no_fallback", *flags]
    return repository.serving(*flags, prefix=emulator.prefix, **options)


@pytest.fixture(scope="class")
def client(host):
    with on(host) as server:
        yield Client(server, "http")
    assert "Traceback" not in server.log


def doubles(client, model, value):
    return np.array_equal(client.run(model, {"x": row(value)})["y"], row(2 * value))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class TestACrash:
    def test_of_a_python_models_batch_fails_only_the_request_that_caused_it(self, client, tmp_path):
        gate = Gate(tmp_path)
        held = gate.hold(client, "python")
        values = [1, POISON, 3]
        sent = [gate.pool.submit(client.run, "python", {"x": row(each)}) for each in values]
        client.wait_for_queue("python", 3)
        gate.open()

        assert held.result()
        assert [sent[at].result()["y"][0, 0] for at in (0, 2)] == [2, 6]
        with refused(500, "exited with status 3"):
            sent[1].result()

    @pytest.mark.parametrize("model", ["card", "python"])
    def test_that_is_repeated_costs_two_workers_and_then_none(self, client, model):
        def crash(*fragments):
            with refused(500, *fragments):
                client.run(model, {"x": np.float32([[POISON, 1, 2, 3]])})

        before = client.server.log.count("is out of service")
        crash()
        crash()
        told = client.server.log.count("a run failed")
        with ThreadPoolExecutor(8) as pool:
            bad = [pool.submit(crash, "has ended two workers") for _ in range(4)]
            good = [pool.submit(doubles, client, model, value) for value in range(4)]

        assert [each.result() for each in good + bad] == [True] * 4 + [None] * 4
        assert client.server.log.count("is out of service") - before == 2
        assert client.server.log.count("a run failed") == told


@pytest.mark.slow
def test_requests_that_keep_crashing_an_op_hold_up_no_other(tmp_path):
    script = """
        class Fragile(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                if int(fed["n"]) % 2:
                    os._exit(3)
                return fed, None, ""

        serve(Fragile("fragile", [read]))
    """
    with running_script(write_script(tmp_path, script)) as server:
        replies = ask_at_once(server, [{"n": n} for n in range(24)], clients=4)

    assert replies[::2] == [{"n": str(n)} for n in range(0, 24, 2)]
    assert all("exited with status 3" in each["err_msg"] for each in replies[1::2])


@pytest.mark.slow
def test_kill_9_leaves_no_process_file_or_held_card_and_the_next_start_is_clean(host, tmp_path):
    emulator, repository = host
    repository.scale("compiling", 3)
    (temporary := tmp_path / "tmp").mkdir()
    (cache := tmp_path / "a file, so that a temporary cache stands in").touch()
    flags = ["--model-control-mode", "explicit", "--load-model", "card", "--load-model", "python"]
    environment = {"TMPDIR": str(temporary), "CUDA_VISIBLE_DEVICES": ""}

    with (
        on(host, *flags, "--workers", 2, "--cache_dir", cache, env=environment) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        emulator.atc(delay=600)
        compiles = emulator.compiles()
        pool.submit(server.request, "POST", "/v2/repository/models/compiling/load")
        server.wait_for(lambda: emulator.compiles() > compiles)
        family = server.descendants
        commands = json.dumps([each.cmdline() for each in family])
        assert emulator.pids() and list(temporary.glob("npu_serving-*"))
        family[0].kill()

        wait_until(lambda: all(map(has_ended, family)), what="the end of every descendant")
        server.process.wait(60)

    for kind in ("worker_main", "python.host", "sleep", "front_main", "--soc_version"):
        assert kind in commands
    assert (emulator.pids(), emulator.memory_used()) == ([], 0)
    wait_until(lambda: not list(temporary.glob("npu_serving-*")), what="the cache's removal")
    emulator.atc(delay=0)
    with on(host, *flags, "--port", server.port) as server:
        assert doubles(Client(server, "http"), "card", 5)
    assert "WARNING" not in server.log.replace("WARNING listening", "")
