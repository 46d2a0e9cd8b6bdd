"""Readers that stall and disks that hang hold up neither a request nor a stop."""

import json
import os
import re
import signal
import socket
from contextlib import closing, contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from npu_serving.core.errors import ServingError
from npu_serving.generation.checkpoint.tensors import TensorReader
from tests.support import hanging_disk
from tests.support.pipelines import RUN, ask, running_script, write_script
from tests.support.server import SERVE, Server, wait_until
from tests.support.triton import Client, Repository, row, x_to_y

pytestmark = pytest.mark.slow

DROPPED = "npu_serving_log_lines_dropped_total"
KEY = "9f2c41d07be35a68c1e4f7a2d5b80369"
LOUD_MODEL = """
    def execute(self, requests):
        for _ in range(5):
            print("p" * 200_000)
            os.write(2, b"w" * 200_000 + b"\\n")
            pb.Logger.log_warn("l" * 200_000)
        return [reply(y=get(request)) for request in requests]
"""
DYING_MODEL = """
    def execute(self, requests):
        for _ in range(50_000):
            print("p" * 100)
        print("last words")
        os._exit(3)
"""
LOUD_OP = """
    import logging

    class Loud(Op):
        def preprocess(self, inputs, data_id, log_id):
            for _ in range(5):
                logging.info("l" * 200_000)
                os.write(1, b"w" * 200_000 + b"\\n")
            return {"said": "enough"}, True, None, ""

    serve(Loud("loud", [read]))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def unread(command, *arguments, cwd, kind="pipe"):
    """A server whose output nobody reads, and the descriptor that it could be read from."""
    port = free_port()
    reader, writer = os.pipe() if kind == "pipe" else [s.detach() for s in socket.socketpair()]
    words = [*command, "--host", "127.0.0.1", "--port", port, *arguments]
    with closing(Server(words, cwd=cwd, output=writer, port=port)) as server:
        os.close(writer)
        server.wait_until_ready()
        yield server, reader
    os.close(reader)


def test_a_stalled_reader_costs_only_counted_lines(tmp_path):
    models = Repository(tmp_path)
    models.python("loud", LOUD_MODEL, x_to_y())
    flags = ["--model-repository", models.root, "--workers=2", "--log_requests=all"]

    with unread(SERVE, *flags, cwd=tmp_path, kind="socket") as (server, _):
        for value in range(4):
            assert Client(server, "http").run("loud", {"x": row(value)})["y"][0, 0] == value

        assert server.metric(DROPPED) > 0
        assert server.stop() == 0


def test_a_healthy_log_gets_all_of_a_burst_of_prints_and_a_workers_last_words(tmp_path):
    repository = Repository(tmp_path)
    repository.python("m", DYING_MODEL, x_to_y())
    with repository.serving() as server:
        x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1] * 4}

        assert server.post_json({"inputs": [x]}, "/v2/models/m/infer")[0] == 500
        assert server.log.count("p" * 100) == 50_000 and "last words" in server.log


def test_a_reader_that_returns_is_told_how_many_lines_it_missed(tmp_path):
    models = Repository(tmp_path)
    methods = """
        def execute(self, requests):
            for number in range(6000):
                pb.Logger.log_warn(f"line {number} " + "l" * 1000)
            return [reply(y=get(request)) for request in requests]
    """
    models.python("loud", methods, x_to_y())

    with unread(SERVE, "--model-repository", models.root, cwd=tmp_path) as (server, reader):
        Client(server, "http").run("loud", {"x": row(1)})
        dropped, text = server.metric(DROPPED), b""
        while not (told := re.search(rb"(\d+) log lines were dropped", text[-1000:])):
            text += os.read(reader, 1 << 20)

    kept = list(map(int, re.findall(rb"line (\d+) l{1000}\n", text)))
    assert kept == list(range(len(kept)))
    assert int(told[1]) == dropped == 6000 - len(kept)


def test_a_pipeline_outlasts_log_and_trace_files_that_nobody_reads(tmp_path):
    (tmp_path / "PipelineServingLogs").mkdir()
    for name in ("PipelineServingLogs/pipeline.log", "server.log", "trace.json"):
        os.mkfifo(tmp_path / name)
    flags = ["--log_file=server.log", "--trace_file=trace.json", write_script(tmp_path, LOUD_OP)]

    with unread(RUN, *flags, cwd=tmp_path) as (server, _):
        assert [ask(server, {"x": 1}) for _ in range(8)] == [{"said": "enough"}] * 8

        assert server.metric(DROPPED) > 0
        assert server.stop() == 0


@contextmanager
def on_hanging_disk(folder, *flags):
    (folder / "keys").write_text(KEY)
    own = ["--cache_dir", folder / "cache", "--log_file", folder / "log", "--log_requests=all"]
    port = free_port()
    words = [*hanging_disk.command(folder), "serve", "--host", "127.0.0.1", "--port", port]
    words += [*own, "--api_keys_file", folder / "keys", "--admin_token_file", folder / "keys"]
    with closing(Server([*words, *flags], port=port)) as server:
        server.wait_until_ready()
        (folder / "watched").touch()
        yield server
    assert (folder / "on_loop").read_text() == ""


def call(server, path, document=None):
    headers = {"Authorization": f"Bearer {KEY}"}
    body = None if document is None else json.dumps(document)
    return server.request("GET" if body is None else "POST", path, body, headers)


def doubled(server, model):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
    status, body = call(server, f"/v2/models/{model}/infer", {"inputs": [x]})
    return json.loads(body)["outputs"][0]["data"] == [2, 4, 6, 8] if status == 200 else status


def test_a_repository_on_a_hung_disk_serves_reports_and_stops(tmp_path):
    models = Repository(tmp_path)
    models.scale("m")
    flags = ["--model-control-mode=on_demand", "--exit-timeout-secs=0"]

    with on_hanging_disk(tmp_path, "--model-repository", models.root, *flags) as server:
        assert doubled(server, "m") is True
        (tmp_path / "hung").touch()

        assert json.loads(call(server, "/v2/repository/index", {})[1])[0]["state"] == "READY"
        assert doubled(server, "absent") == 404
        for path in ("/status", "/metrics", "/v1/models", "/openapi.json", "/"):
            assert call(server, path)[0] == 200
        assert Client(server, "grpc").is_server_ready()
        assert doubled(server, "m") is True
        assert server.stop() == 0


def test_loading_and_unloading_touch_no_file_on_the_loop(tmp_path):
    models = Repository(tmp_path)
    warm_up = """model_warmup { name: "w" inputs { key: "x"
        value { data_type: TYPE_FP32 dims: 4 input_data_file: "x" } } }"""
    config = x_to_y().replace('name: "y"', 'name: "y" label_filename: "labels"') + warm_up
    folder = models.scale("m", config=config).parents[1]
    (folder / "labels").write_text("a\nb\nc\nd\n")
    (folder / "warmup").mkdir()
    (folder / "warmup" / "x").write_bytes(bytes(16))
    flags = ["--model-repository", models.root, "--model-control-mode=explicit"]

    with on_hanging_disk(tmp_path, *flags) as server:
        assert call(server, "/v2/repository/models/m/load", {}) == (200, b"")
        assert doubled(server, "m") is True
        assert call(server, "/v2/repository/models/m/unload", {}) == (200, b"")
        assert server.stop() == 0


def test_a_reload_and_a_new_key_touch_no_file_on_the_loop(tmp_path):
    model = Repository(tmp_path).scale("m")

    with on_hanging_disk(tmp_path, "--model", model, "--model_name=m") as server:
        (model.parent / "fluid_time_file").touch()
        server.wait_for(lambda: "is reloaded" in (tmp_path / "log").read_text())
        assert doubled(server, "m") is True
        (tmp_path / "keys").write_text(KEY[::-1])
        server.wait_for(lambda: doubled(server, "m") == 401)


def test_a_signal_ends_a_server_whose_loop_and_threads_are_stuck(tmp_path):
    script = """
        import signal

        signal.signal(signal.SIGUSR1, lambda *_: (open("stuck", "w"), time.sleep(600)))
        threading.Thread(target=time.sleep, args=[600]).start()
        serve(Op("echo", [read]))
    """

    with running_script(write_script(tmp_path, script), "--exit_timeout_secs=0") as server:
        server.process.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "stuck").exists)

        assert server.stop() == 0
    assert "the stop has used up its time" in server.log


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 100), os.unlink])
def test_weights_that_are_cut_short_as_they_are_read_fail_only_the_load(tmp_path, harm):
    weights = (np.arange(1 << 16) % 7).astype(np.float16).reshape(-1, 8)
    save_file({"w": weights}, path := tmp_path / "model.safetensors")
    tensors = TensorReader([path])
    assert np.array_equal(tensors.read("w", slice(3, 9), slice(2, 4)), weights[3:9, 2:4])

    harm(path)

    with pytest.raises(ServingError, match="changed as it was read"):
        tensors.read("w")
