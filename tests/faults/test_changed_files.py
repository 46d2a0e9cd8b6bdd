"""A version is its bytes: whatever is loaded again later is what was loaded at first."""

import shutil

import numpy as np
import pytest

from tests.end_to_end.cards import check_affine, on_cards, where
from tests.support import onnx_models, paddle_models
from tests.support.emulator import Emulator
from tests.support.server import RefusedError, serving
from tests.support.triton import Client, Repository, x_to_y

pytestmark = pytest.mark.slow

OTHER = """(float[N, 4] x) => (float[N, 4] doubled, float[N, 4] negated)
    { doubled = Abs(x)  negated = Abs(x) }"""
HEARTBEAT_LOST = 507010


@pytest.mark.parametrize("change", ["replaced", "written over", "deleted"])
def test_the_fallback_and_the_returning_card_serve_what_was_loaded(tmp_path, change):
    emulator, model = Emulator(tmp_path / "host"), onnx_models.affine(tmp_path)
    other = onnx_models.save(tmp_path, "other", OTHER)

    with on_cards(emulator, model, "--cache_dir", tmp_path / "cache") as server:
        {
            "replaced": lambda: other.replace(model),
            "written over": lambda: model.write_bytes(other.read_bytes()),
            "deleted": model.unlink,
        }[change]()
        emulator.fail(0, HEARTBEAT_LOST, at="all")
        check_affine(server)
        assert where(server) == ["cpu"]
        emulator.clear()
        server.wait_for(lambda: where(server) == ["npu:0"])
        check_affine(server)

    assert list((tmp_path / "cache/loaded").iterdir()) == []


def test_a_restarted_paddle_worker_serves_what_was_loaded(tmp_path):
    model, x = paddle_models.copy_of(paddle_models.linear_model(), tmp_path), np.ones((1, 13), "f")

    def answer():
        try:
            return server.predict({"x": x})["price"].tolist()
        except RefusedError:
            return None

    with serving("--model", model, "--backend", "paddle") as server:
        shutil.rmtree(model)
        (worker,) = server.workers
        worker.kill()

        assert np.allclose(server.wait_for(answer), paddle_models.linear_answer(x))


def test_a_restarted_python_model_has_the_code_and_files_that_were_loaded(tmp_path):
    methods = """
    def initialize(self, arguments):
        self.factor = int(open(arguments["model_repository"] + "/1/factor").read())

    def execute(self, requests):
        return [reply(y=np.float32([[self.factor, os.getpid()]])) for _ in requests]
    """
    repository = Repository(tmp_path)
    script = repository.python("m", methods, x_to_y(dims=(2,)))
    script.with_name("factor").write_text("2")

    with repository.serving() as server:
        client, feed = Client(server, "http"), {"x": np.ones((1, 2), "f")}
        pid = int(client.run("m", feed)["y"][0, 1])
        script.with_name("factor").write_text("30")
        script.write_text("raise RuntimeError")
        next(each for each in server.descendants if each.pid == pid).kill()
        server.wait_for(lambda: "is out of service" in server.log)

        factor, new_pid = client.run("m", feed)["y"][0]
        assert factor == 2 and new_pid != pid
