"""Loading, replacing and unloading models while they serve."""

import json
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import psutil
import pytest

from tests.support import paddle_models
from tests.support.emulator import Emulator
from tests.support.server import failed_start, serving, wait_until
from tests.support.triton import GATED, Client, ensemble, refused, row, x_to_y

EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")
POLL = ("--model-control-mode=poll", "--repository-poll-secs=0.1")


def factor(client, model="m", **options):
    return client.run(model, {"x": row(1)}, **options)["y"][0, 0]


@contextmanager
def traffic(client, model="m", width=4):
    """On leaving, raises if any request failed. Gives the set of answers so far."""
    seen, enough = set(), threading.Event()

    def keep_asking():
        with closing(client.connect()) as connected:
            for _ in range(100_000):
                result = connected.infer(model, client.inputs({"x": row(1, width)}))
                seen.add(result.as_numpy("y")[0, 0])
                if enough.wait(0.004):
                    return

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(keep_asking) for _ in range(3)]
        try:
            wait_until(lambda: seen or running[0].done())
            yield seen
        finally:
            enough.set()
    for each in running:
        each.result()


def test_a_reload_under_traffic_fails_no_request_and_a_broken_copy_changes_nothing(
    repository, transport
):
    file = repository.scale("m", 2)
    with (
        repository.serving(*EXPLICIT) as server,
        traffic(client := Client(server, transport)) as seen,
    ):
        repository.scale("m", 3)
        client.load_model("m")
        assert factor(client) == 3

        file.write_bytes(b"not a model")
        with refused(400, "failed to load 'm'", "damaged"):
            client.load_model("m")
        assert factor(client) == 3
        assert client.is_server_ready()
        wait_until(lambda: seen == {2, 3})


def test_explicit_control_loads_and_unloads_on_request(repository, transport):
    repository.scale("m")
    repository.scale("other")
    with repository.serving("--model-control-mode=explicit", "--load-model", "other") as server:
        client = Client(server, transport)
        assert client.index() == [
            {"name": "m"},
            {"name": "other", "version": "1", "state": "READY"},
        ]
        with refused(404, "Request for unknown model"):
            factor(client)

        client.load_model("m", config='{"max_batch_size": "16"}')
        assert (factor(client), client.config("m")["max_batch_size"]) == (2, 16)
        client.load_model("m")
        assert client.config("m")["max_batch_size"] == 4

        client.unload_model("m")
        wait_until(lambda: client.state("m") != ["UNLOADING"])  # The call returns before that.
        assert client.index()[0] == {
            "name": "m",
            "version": "1",
            "state": "UNAVAILABLE",
            "reason": "unloaded",
        }
        assert client.is_server_ready() and not client.is_model_ready("m")
        with refused(503, "is not at ready state"):
            factor(client, model_version="1")
        with refused(404, "failed to load 'absent', failed to poll from model repository"):
            client.load_model("absent")

        with refused(400, "cannot be read"):
            client.load_model("m", config="{")
        repository.scale("m", version=2)
        client.load_model("m")
        assert client.state("m") == ["UNAVAILABLE", "READY"]
        assert client.config("m")["optimization"]["input_pinned_memory"] == {"enable": True}


def test_an_unload_lets_accepted_requests_finish(repository, gate):
    repository.python("m", GATED, x_to_y())
    with repository.serving(*EXPLICIT) as server:
        client = Client(server, "http")
        sent = [gate.hold(client, "m"), gate.send(client, "m", "queued")]
        client.wait_for_queue("m", 1)

        client.unload_model("m")
        assert client.state("m") == ["UNLOADING"]
        gate.open()

        assert all(each.result() for each in sent)
        wait_until(lambda: client.state("m") == ["UNAVAILABLE"] and not server.descendants)


def test_a_live_sequence_ends_on_the_copy_that_it_began_on(repository):
    def write(step):
        script = f"""
            total = 0
            def execute(self, requests):
                self.total += {step}
                return [reply(y=np.full((1, 4), self.total, np.float32))]
        """
        idle = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
        repository.python("m", script, x_to_y(rows=1) + idle)

    write(1)
    with repository.serving(*EXPLICIT) as server:
        client = Client(server, "grpc")
        assert factor(client, sequence_id=1, sequence_start=True) == 1
        write(100)
        client.load_model("m")

        assert factor(client, sequence_id=2, sequence_start=True) == 100
        assert factor(client, sequence_id=1, sequence_end=True) == 2
        wait_until(lambda: len(server.descendants) == 1)


def test_an_ensemble_brings_its_members_and_may_take_them_away(repository):
    for name in ("member", "named"):
        repository.scale(name)
    steps = ensemble(("member", {"x": "x"}, {"y": "t"}), ("named", {"x": "t"}, {"y": "y"}))
    repository.add("m", x_to_y(rows=4) + steps)
    with repository.serving("--model-control-mode=explicit", "--load-model=named") as server:
        client = Client(server, "http")
        client.load_model("m")
        assert factor(client) == 4

        repository.scale("member", 5)
        client.load_model("member")
        assert factor(client) == 10
        client.unload_model("member")
        assert not client.is_model_ready("m")
        with refused(404, "its member is missing"):
            factor(client)

        client.load_model("m")
        client.unload_model("m", unload_dependents=True)
        assert [name for name in ("m", "member", "named") if client.is_model_ready(name)] == [
            "named"
        ]


def test_files_in_a_load_call_need_a_flag(repository, transport, tmp_path):
    upload = {"config": "{}", "files": {"file:1/model.onnx": repository.scale("m", 7).read_bytes()}}
    with repository.serving(*EXPLICIT) as server, refused(403, "--allow_model_upload"):
        Client(server, transport).load_model("sent", **upload)

    with repository.serving(*EXPLICIT, "--allow_model_upload") as server:
        client = Client(server, transport)
        client.load_model("sent", **upload)
        assert factor(client, "sent") == 7
        with refused(400, "inside the model's folder"):
            client.load_model(
                "sent", config="{}", files={f"file:../../../{tmp_path}/escaped": b"x"}
            )
    assert [each.name for each in repository.root.iterdir()] == ["m"]
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("name", ["..", "../outside", "a/b", " ", ".hidden"])
def test_a_name_cannot_reach_outside_the_repository(repository, name):
    shutil.copytree(repository.scale("m").parents[1], repository.root.parent / "outside")

    with repository.serving("--model-control-mode=on_demand") as server:
        client = Client(server, "grpc")
        with refused(400, "cannot be a model's name"):
            client.load_model(name)
        with refused(404):
            factor(client, name)


def test_polling_follows_versions_configs_and_models(repository):
    repository.scale("m", 1)
    with repository.serving(*POLL) as server:
        client = Client(server, "http")
        with traffic(client) as seen:
            repository.scale("m", 2, version=2)
            wait_until(lambda: 2 in seen)
            repository.add("m", "version_policy { all {} }")
            wait_until(lambda: client.state("m") == ["READY", "READY"])
            assert factor(client, model_version="1") == 1
            shutil.rmtree(repository.root / "m" / "2")
            wait_until(lambda: factor(client) == 1)
            shutil.rmtree(repository.root / "m" / "1")  # Its successor may be on its way.
            server.wait_for(lambda: "at least one version" in server.log)
            assert factor(client) == 1
        assert server.log.count("model 'm' version 2 is ready") == 1

        repository.scale("new", 5)
        shutil.rmtree(repository.root / "m")
        wait_until(lambda: client.is_model_ready("new") and not client.is_model_ready("m"))
        assert client.is_server_ready()


def test_a_file_that_is_still_being_copied_leaves_the_old_version_serving(repository, transport):
    whole = repository.scale("m", 3).read_bytes()
    repository.scale("m", 2)
    with repository.serving(*POLL) as server, traffic(Client(server, transport)) as seen:
        target = repository.add("m", version=2) / "model.onnx"
        server.wait_for(lambda: "holds no model" in server.log)
        with target.open("wb", buffering=0) as file:
            file.write(whole[: len(whole) // 2])
            server.wait_for(lambda: "is damaged" in server.log)
            assert seen == {2}
            assert server.is_ready()
            file.write(whole[len(whole) // 2 :])
        wait_until(lambda: 3 in seen)


def footprint(server, emulator):
    process = psutil.Process(emulator.command_pid(server.process))
    return (
        process.memory_info().rss,
        process.num_fds(),
        len(process.children(True)),
        emulator.memory_used(),
    )


@pytest.mark.slow
def test_thirty_replacements_under_traffic_leave_everything_flat(repository, tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")
    weights = ", ".join(["1.0"] * 250_000)
    graph = """(float[N, 4] x) => (float[N, 4] y) <float k = {%d.0}, float[250000] w = {%s}>
        { spread = Mul(w, k)  most = ReduceMax<keepdims = 0>(spread)  y = Mul(x, most) }"""
    files = [repository.onnx("m", graph % (k, weights)).read_bytes() for k in (3, 2)]
    target = repository.root / "m" / "1" / "model.onnx"
    flags = (*EXPLICIT, "--use_ascend_cl", "--no_fallback")

    with repository.serving(*flags, prefix=emulator.prefix) as server:
        client = Client(server, "grpc")

        def replace(times):
            with traffic(client):
                for number in range(times):
                    target.with_name(".next").write_bytes(files[number % 2])
                    target.with_name(".next").replace(target)
                    client.load_model("m")
                    assert factor(client) == 3 - number % 2
            wait_until(lambda: len(server.workers) == 1)

        replace(4)
        memory, *counts = footprint(server, emulator)
        replace(30)

        wait_until(lambda: all(map(int.__le__, footprint(server, emulator)[1:], counts)))
        assert footprint(server, emulator)[0] - memory < 10 << 20
    assert emulator.report() == []


def test_a_python_model_replaced_many_times_leaves_no_process_or_descriptor(repository):
    script = repository.python("m", GATED, x_to_y())
    with repository.serving(*EXPLICIT) as server:
        client, process = Client(server, "http"), psutil.Process(server.process.pid)
        descriptors = process.num_fds()
        with traffic(client):
            for _ in range(6):
                os.utime(script)
                client.load_model("m")

        assert server.log.count("version 1 is ready") == 7
        wait_until(lambda: len(server.descendants) == 1 and process.num_fds() <= descriptors)


def test_one_broken_model_stops_the_others_only_under_exit_on_error(repository):
    repository.scale("m")
    repository.add("broken", "max_batch_size: many")

    assert "config.pbtxt:1: max_batch_size:" in failed_start("--model-repository", repository.root)
    with repository.serving("--exit-on-error=false", wait=False) as server:
        server.wait_for(lambda: "INFO ready" in server.log)
        assert factor(Client(server, "http")) == 2
        assert server.is_ready()  # As in Triton, which counts no model whose config it refused.
        assert list(server.status()["repository"]["errors"]) == ["broken"]


@pytest.mark.slow
def test_on_demand_loads_at_the_first_request_and_evicts_the_longest_idle(repository, tmp_path):
    import onnx

    emulator = Emulator(tmp_path / "host", "310P:0", memory_mb=20)
    config = "max_batch_size: 1 instance_group { count: 1 }"
    for number, name in enumerate("abc", start=1):
        graph = """(float[N, 4] x) => (float[N, 4] y)
            { most = ReduceMax<keepdims = 0>(w)  y = Mul(x, most) }"""
        model = onnx.load(file := repository.onnx(name, graph, config))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.full(4 << 20, number, "f"), "w")
        )
        onnx.save(model, file)
    flags = ("--model-control-mode=on_demand", "--use_ascend_cl", "--no_fallback")

    with repository.serving(*flags, prefix=emulator.prefix) as server:
        client = Client(server, "grpc")

        def loaded():
            return "".join(filter(client.is_model_ready, "abc"))

        assert (loaded(), emulator.memory_used()) == ("", 0)
        assert {each["y"][0, 0] for each in client.run_together("a", [{"x": row(1)}] * 6)} == {1}
        assert server.log.count("model 'a' version 1 is ready") == 1
        assert (factor(client, "b"), factor(client, "a"), loaded()) == (2, 1, "ab")
        assert (factor(client, "c"), loaded()) == (3, "ac")
        assert (factor(client, "b"), loaded()) == (2, "bc")
        assert server.is_ready()
    assert emulator.report() == []


@pytest.mark.parametrize("in_repository", [False, True])
@pytest.mark.slow
def test_touching_fluid_time_file_reloads_a_paddle_model(repository, in_repository):
    folder = repository.copy("m", paddle_models.linear_model())
    flags = ["--model-repository", repository.root] if in_repository else ["--model", folder]
    x = {"x": np.ones((1, 13), np.float32)}
    with serving(*flags, "--request_cache_size", 1 << 20) as server:
        [before] = server.predict(x).values()
        [weights] = folder.glob("*.pdiparams")
        data = weights.read_bytes()
        weights.write_bytes(data[:-4] + np.float32(1000).tobytes())
        assert np.array_equal(*server.predict(x).values(), before)

        (folder / "fluid_time_file").touch()
        server.wait_for(lambda: not np.array_equal(*server.predict(x).values(), before))

        weights.write_bytes(data[:20])
        (folder / "fluid_time_file").touch()
        server.wait_for(lambda: "goes on serving" in server.log)
        assert not np.array_equal(*server.predict(x).values(), before)


def test_a_web_page_cannot_change_the_server(repository):
    repository.scale("m")
    with repository.serving(*EXPLICIT, "--allow-client-shm") as server:
        for path in ("repository/models/m/unload", "systemsharedmemory/unregister", "logging"):
            body, page = json.dumps({"log_info": False}), {"Origin": "http://127.0.0.1:1"}
            assert server.request("POST", f"/v2/{path}", body, page)[0] == 403
        assert factor(Client(server, "http")) == 2


def test_a_load_tries_a_failed_member_again_and_a_later_unload_wins(repository, tmp_path, gate):
    script = f"""
        def initialize(self, arguments):
            os.rename("{tmp_path}/needed", "{tmp_path}/starting")
            while not os.path.exists("{tmp_path}/gate"):
                time.sleep(0.005)

        def execute(self, requests):
            return [reply(y=get(each)) for each in requests]
    """
    repository.python("member", script, x_to_y())
    repository.add("m", x_to_y() + ensemble(("member", {"x": "x"}, {"y": "y"})))
    with repository.serving("--model-control-mode=explicit") as server:
        client = Client(server, "http")
        with refused(400, "FileNotFoundError"):
            client.load_model("m")
        (tmp_path / "needed").touch()

        loading = gate.pool.submit(client.load_model, "m")
        wait_until((tmp_path / "starting").exists)
        with socket.create_connection(("127.0.0.1", server.port)) as line:
            line.sendall(b"POST /v2/repository/models/m/unload HTTP/1.0\r\n\r\n")
            assert client.is_server_live()
            gate.open()
            assert b" 200 " in line.recv(100)
        loading.result()

        assert (client.is_model_ready("member"), client.is_model_ready("m")) == (True, False)


def test_an_ensemble_is_unavailable_while_a_member_does_not_fit_it(repository):
    repository.scale("member")
    repository.add("m", x_to_y(rows=4) + ensemble(("member", {"x": "x"}, {"y": "y"})))
    with repository.serving(*EXPLICIT) as server:
        client = Client(server, "http")
        for width, is_ready in ((5, False), (4, True)):
            repository.scale("member", width=width)
            client.load_model("member")
            assert client.is_model_ready("m") == is_ready
            with nullcontext() if is_ready else refused(404, "no longer fits its members"):
                factor(client)


@pytest.mark.slow
def test_on_demand_a_slow_load_holds_up_no_other_and_no_request_past_its_deadline(
    repository, tmp_path, gate
):
    script = f"""
        def initialize(self, arguments):
            x = pb.Tensor("x", np.ones((1, 4), np.float32))
            assert not pb.InferenceRequest(model_name="leaf", inputs=[x]).exec().has_error()
            open("{tmp_path}/called", "w").close()
            while not os.path.exists("{tmp_path}/gate"):
                time.sleep(0.005)

        def execute(self, requests):
            return [reply(y=get(each)) for each in requests]
    """
    repository.python("m", script, x_to_y())
    repository.scale("leaf")
    flags = ("--model-control-mode=on_demand", "--request_timeout=5")
    with repository.serving(*flags) as server:
        client = Client(server, "http")
        with refused(504, "deadline passed while model 'm' loaded"):
            factor(client)
        wait_until((tmp_path / "called").exists)
        gate.open()

        assert factor(client) == 1
