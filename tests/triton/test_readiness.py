"""What makes a model unready, and what makes the whole server so."""

import shutil

import pytest

from npu_serving.core.backoff import RESTART_SECONDS
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.pipelines import ask, running_script, write_script
from tests.support.server import serving, wait_until
from tests.support.triton import GATED, Client, ensemble, refused, row, x_to_y

EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")
POLL = ("--model-control-mode=poll", "--repository-poll-secs=0.1")
OF_MEMBER = x_to_y() + ensemble(("member", {"x": "x"}, {"y": "y"}))


def ready_among(server, *names):
    client = Client(server, "http")
    return [name for name in names if client.is_model_ready(name)]


def damage(repository, name):
    (repository.add(name, x_to_y()) / "model.onnx").write_bytes(b"not a model")


def errors(server):
    return set(server.status()["repository"]["errors"])


def test_no_change_to_a_polled_repository_makes_the_server_unready(repository):
    for name in ("member", "serving", "removed"):
        repository.scale(name, config=x_to_y())
    repository.add("ensemble", OF_MEMBER)
    with repository.serving(*POLL) as server:
        repository.scale("typo", config="max_bach_size: 4")
        damage(repository, "damaged")
        damage(repository, "serving")
        repository.add("orphan", OF_MEMBER.replace('"member"', '"nobody"'))
        for name in ("member", "removed"):
            shutil.rmtree(repository.root / name)
        wait_until(lambda: errors(server) == {"typo", "damaged", "serving", "orphan"})
        wait_until(lambda: not ready_among(server, "member", "removed"))

        assert server.is_ready() and Client(server, "grpc").is_server_ready()
        assert ready_among(server, "typo", "damaged", "serving", "ensemble") == ["serving"]
        repository.scale("member", config=x_to_y())
        wait_until(lambda: ready_among(server, "ensemble"))


def test_a_failure_at_the_start_counts_until_that_model_is_loaded_or_unloaded(repository):
    for name in ("member", "other"):
        damage(repository, name)
    repository.add("ensemble", OF_MEMBER)
    repository.scale("typo", config="max_bach_size: 4")
    with repository.serving(*EXPLICIT, "--exit-on-error=false", wait=False) as server:
        server.wait_for(lambda: "INFO ready" in server.log)
        client = Client(server, "http")
        client.unload_model("other")
        assert not server.is_ready()
        repository.scale("member", config=x_to_y())
        client.load_model("ensemble")
        assert server.is_ready()

        client.unload_model("member")
        damage(repository, "member")
        with refused(400, "damaged"):
            client.load_model("member")
        assert server.is_ready() and not ready_among(server, "member", "ensemble")


def test_on_demand_an_ensemble_is_ready_until_its_member_fails_to_load(repository):
    repository.scale("member", config=x_to_y())
    repository.add("ensemble", OF_MEMBER)
    with repository.serving("--model-control-mode=on_demand", "--load-model=ensemble") as server:
        client = Client(server, "http")
        client.unload_model("member")
        assert ready_among(server, "ensemble")

        damage(repository, "member")
        with refused(500, "damaged"):
            client.run("ensemble", {"x": row(1)})
        assert server.is_ready() and not ready_among(server, "ensemble")


def test_a_python_model_is_not_ready_while_a_run_outlasts_every_request(repository, gate):
    repository.python("m", GATED, x_to_y())
    with repository.serving("--request_timeout=1") as server:
        gate.hold(Client(server, "http"), "m")
        wait_until(lambda: not ready_among(server, "m") and not server.is_ready())

        gate.open()
        wait_until(server.is_ready)


@pytest.mark.slow
def test_a_restart_keeps_a_model_or_an_op_ready_unless_it_takes_too_long(repository, tmp_path):
    stuck = tmp_path / "stuck"
    wait = f"while os.path.exists({str(stuck)!r}): time.sleep(0.02)"
    methods = f"""
        def initialize(self, arguments):
            {wait}

        def execute(self, requests):
            os._exit(1)
    """
    repository.python("m", methods, x_to_y())
    op = f"""
        class Ending(Op):
            def init_op(self):
                {wait}

            def preprocess(self, *_):
                os._exit(1)

        serve(Ending("ending", [read]))
    """
    with repository.serving() as models, running_script(write_script(tmp_path, op)) as pipeline:
        stuck.touch()
        with refused(500, "exit"):
            Client(models, "http").run("m", {"x": row(1)})
        assert models.is_ready()
        assert ask(pipeline, {"n": 1})["err_no"]
        assert pipeline.is_ready()

        wait_until(lambda: not (models.is_ready() or pipeline.is_ready()), 6 * RESTART_SECONDS)
        stuck.unlink()
        wait_until(lambda: models.is_ready() and pipeline.is_ready())


def test_the_restart_of_a_worker_on_the_cpu_leaves_the_server_ready(repository):
    repository.onnx("m", "(float[N, 4] x) => (int64[2, M] y) { y = NonZero(x) }", "")
    with repository.serving() as server:
        [worker] = server.workers
        worker.kill()

        def is_back():
            assert server.is_ready() and ready_among(server, "m")
            return "is back in service" in server.log

        wait_until(is_back)


@pytest.mark.slow
def test_a_chain_is_not_ready_once_a_model_of_it_has_no_card(tmp_path):
    emulator = Emulator(tmp_path / "host", "910:0")
    graph = "(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"
    files = [onnx_models.save(tmp_path, name, graph) for name in "ab"]
    flags = ("--use_ascend_cl", "--no_fallback", "--cache_dir", tmp_path / "cache")
    with serving("--model", *files, *flags, prefix=emulator.prefix) as server:
        client = Client(server, "http")
        assert ready_among(server, "a", "a+b") == ["a", "a+b"]
        emulator.fail(0, 507010)
        with refused(503, "no working device"):
            client.run("a+b", {"x": row(1)})

        assert not ready_among(server, "a", "a+b") and not server.is_ready()
        assert client.state("a") == client.state("a+b") == ["UNAVAILABLE"]
