"""Triton's Python backend: `TritonPythonModel` and `triton_python_backend_utils`."""

import json

import ml_dtypes
import numpy as np
import pytest

from tests.support.server import wait_until
from tests.support.triton import GATED, Client, Repository, refused, row, streaming, tensor, x_to_y

DECOUPLED = "model_transaction_policy { decoupled: true }"
TELLS = tensor("input", "x", dims=[-1, 4]) + tensor("output", "y", "STRING", [1])
PAIRS = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
SCRIPTS = {
    "curious": (
        """
        def initialize(self, arguments):
            import beside
            from . import beside as relative
            config = json.loads(arguments.pop("model_config"))
            kind = pb.triton_string_to_numpy(pb.get_input_config_by_name(config, "x")["data_type"])
            self.facts = {**arguments, "dims": config["input"][0]["dims"], "type": kind.__name__,
                          "own": config["parameters"]["own"]["string_value"],
                          "folder": pb.get_model_dir(), "beside": beside.WORD + relative.WORD}

        def execute(self, requests):
            [r] = requests
            get(r)[:] = 0
            asked = {"id": r.request_id(), "parameters": json.loads(r.parameters()),
                     "outputs": [*r.requested_output_names()], "sequence": r.correlation_id(),
                     "flags": r.flags()}
            told = pb.Tensor("y", np.array([json.dumps({**self.facts, **asked})], object))
            return [pb.InferenceResponse([told], parameters={"mood": "fine"})]
        """,
        TELLS + 'parameters { key: "own" value { string_value: "word" } }',
    ),
    "completed": (
        """
        @staticmethod
        def auto_complete_config(config):
            config.set_max_batch_size(3)
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4]})
            config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [4]})
            config.set_dynamic_batching()
            return config

        def execute(self, requests):
            through = [pb.Tensor.from_dlpack("y", r.inputs()[0].to_dlpack()) for r in requests]
            return [pb.InferenceResponse([each]) for each in through]
        """,
        "",
    ),
    "moody": (
        """
        def execute(self, requests):
            mood = get(requests[0])[0, 0]
            if mood == 1:
                raise KeyError("lost")
            if mood == 2:
                return []
            if mood == 5:
                raise SystemExit(7)
            if mood == 3:
                os._exit(0)
            error = pb.TritonError("not so", pb.TritonError.INVALID_ARG) if mood == 4 else None
            return [pb.InferenceResponse([pb.Tensor("y", get(requests[0]))], error)]
        """,
        x_to_y(),
    ),
    "caller": (
        """
        async def execute(self, requests):
            import asyncio
            [request] = requests
            name = json.loads(request.parameters())["model"]
            calls = [pb.InferenceRequest(model_name=name.encode(), requested_output_names=["y"],
                                         inputs=request.inputs()) for _ in range(3)]
            answers = [calls[0].exec(), *await asyncio.gather(*(c.async_exec() for c in calls[1:]))]
            if answers[0].has_error():
                return [pb.InferenceResponse(error=answers[0].error())]
            return [reply(y=sum(pb.get_output_tensor_by_name(a, "y").as_numpy() for a in answers))]
        """,
        x_to_y(),
    ),
    "threaded": (
        """
        def execute(self, requests):
            import threading

            def answer(sender, x):
                for times in (1, 2, 3):
                    sender.send(reply(y=x * times), flags=int(times == 3))

            for r in requests:
                threading.Thread(target=answer, args=(r.get_response_sender(), get(r))).start()
        """,
        x_to_y() + DECOUPLED,
    ),
    "gatherer": (
        """
        def execute(self, requests):
            call = pb.InferenceRequest(model_name="threaded", requested_output_names=["y"],
                                       inputs=requests[0].inputs())
            answers = call.exec(decoupled=True)
            return [reply(y=sum(each.output_tensors()[0].as_numpy() for each in answers))]
        """,
        x_to_y(),
    ),
    "terse": (
        "def execute(self, rs): rs[0].get_response_sender().send(pb.InferenceResponse([]), 1)",
        x_to_y() + DECOUPLED,
    ),
    "careless": ("def execute(self, requests): pass", x_to_y() + DECOUPLED),
    "endless": (
        """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            while not sender.is_cancelled():
                sender.send(reply(y=get(requests[0])))
                time.sleep(0.01)
            pb.Logger.log_info("endless has stopped")
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
        x_to_y() + DECOUPLED,
    ),
    "refiller": (
        """
        def execute(self, requests):
            text, wide, made = np.empty((1, 1), object), np.zeros((1, 8), np.float32), []
            for r in requests:
                text[:], wide[:] = b"for %d" % get(r)[0, 0], get(r)[0, 0]
                made.append(reply(text=text, y=wide[:, ::2]))
            return made
        """,
        x_to_y(rows=2) + tensor("output", "text", "STRING", [1]) + PAIRS,
    ),
    "halves": (
        """
        def execute(self, requests):
            import torch
            x = torch.from_dlpack(requests[0].inputs()[0].to_dlpack())
            assert x.dtype == torch.bfloat16
            return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", -x)])]
        """,
        x_to_y("BF16"),
    ),
    "meeting": (
        """
        waiting = []

        def execute(self, requests):
            '''Replies only once as many requests wait as the last one names.'''
            self.waiting += requests
            if len(self.waiting) >= get(requests[0])[0, 0]:
                for request in self.waiting:
                    request.get_response_sender().send(reply(y=get(request)), flags=1)
                self.waiting.clear()
        """,
        x_to_y() + DECOUPLED,
    ),
    "overlapper": (
        """
        async def execute(self, requests):
            [request] = requests
            call = pb.InferenceRequest("", 0, request.inputs(), ["y"], "meeting")
            for each in await call.async_exec(decoupled=True):
                request.get_response_sender().send(each, flags=1)
        """,
        x_to_y() + DECOUPLED,
    ),
    "async_gatherer": (
        """
        async def execute(self, requests):
            call = pb.InferenceRequest("", 0, requests[0].inputs(), ["y"], "threaded")
            answers = [each async for each in await call.async_exec(decoupled=True)]
            return [reply(y=sum(each.output_tensors()[0].as_numpy() for each in answers))]
        """,
        x_to_y(),
    ),
    "old": (
        """
        async def execute(self, requests):
            x = np.asfarray([[1, 3]])
            x.itemset(1, 4)
            said = [np.NINF, np.float_(2), x.ptp(), np.trapz(x[0]), np.in1d(x, [4]).sum()]
            return [reply(y=np.array([str(said)], np.string_))]
        """,
        TELLS,
    ),
    "measured": (
        """
        def initialize(self, arguments):
            kinds = pb.MetricFamily
            self.rows = kinds("rows_seen", "Rows", kinds.COUNTER).Metric(labels={"by": "me"})
            self.sizes = kinds("row_counts", "Sizes", kinds.HISTOGRAM).Metric({}, buckets=[1, 2])

        def execute(self, requests):
            self.rows.increment(len(get(requests[0])))
            self.sizes.observe(len(get(requests[0])))
            return [reply(y=np.full((1, 4), self.rows.value(), np.float32))]
        """,
        x_to_y(),
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(tmp_path_factory.mktemp("python"))
    models.scale("double")
    for name, (methods, config) in SCRIPTS.items():
        models.python(name, methods, config)
    (models.root / "curious" / "1" / "beside.py").write_text("WORD = 'hi'")
    with models.serving() as server:
        server.root = models.root
        yield server


def test_a_model_learns_of_itself_and_of_each_request(client):
    options = {
        "request_id": "r",
        "parameters": {"n": 3, "on": True},
        "sequence_id": "s",
        "sequence_end": True,
    }

    result = client.infer("curious", client.inputs({"x": row(1)}), **options)

    folder = client.server.root / "curious"
    assert json.loads(result.as_numpy("y")[0]) == {
        "model_name": "curious",
        "model_version": "1",
        "model_repository": str(folder),
        "model_instance_name": "curious_0",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
        "folder": str(folder / "1"),
        "beside": "hihi",
        "dims": [-1, 4],
        "type": "float32",
        "own": "word",
        "outputs": ["y"],
        "id": "r",
        "parameters": {"n": 3, "on": True},
        "sequence": "s",
        "flags": 2,
    }
    assert "fine" in str(result.get_response())
    assert not list(folder.rglob("__pycache__"))


def test_a_model_may_complete_its_own_config(client):
    assert client.config("completed")["dynamic_batching"]["preferred_batch_size"] == [3]
    assert np.array_equal(client.run("completed", {"x": row(5, rows=3)})["y"], row(5, rows=3))


@pytest.mark.parametrize(
    ("mood", "status", "words"),
    [
        (1, 500, "KeyError: 'lost'"),
        (2, 500, "must return a list of 1 responses"),
        (3, 500, "exited with status 0"),
        (4, 400, "not so"),
        (5, 500, "SystemExit: 7"),
    ],
)
def test_a_failure_reaches_its_caller_once_and_the_next_request_is_served(
    client, mood, status, words
):
    restarts = client.server.log.count("is out of service")

    with refused(status, words):
        client.run("moody", {"x": row(mood)})

    assert client.run("moody", {"x": row(0)})["y"][0, 0] == 0
    assert client.server.log.count("is out of service") - restarts == (mood == 3)


def test_a_model_calls_others_and_gets_their_errors_inside_the_response(client):
    assert client.run("caller", {"x": row(1)}, parameters={"model": "double"})["y"][0, 0] == 6
    assert client.run("gatherer", {"x": row(1)})["y"][0, 0] == 6
    with refused(400, "not so"):
        client.run("caller", {"x": row(4)}, parameters={"model": "moody"})
    with refused(500, "Request for unknown model: 'absent'"):
        client.run("caller", {"x": row(1)}, parameters={"model": "absent"})


def test_a_model_that_refills_one_array_gives_each_caller_its_own_values(client):
    answers = client.run_together("refiller", [{"x": row(1)}, {"x": row(2)}])

    assert [(a["text"][0, 0], a["y"][0, 0]) for a in answers] == [(b"for 1", 1), (b"for 2", 2)]


def test_bf16_reaches_pytorch_and_comes_back_by_dlpack(server):
    x = row(1.5, dtype=ml_dtypes.bfloat16)

    assert Client(server, "grpc").run("halves", {"x": x})["y"].tolist() == [[-1.5] * 4]


def test_more_async_calls_overlap_than_a_thread_pool_would_hold(server):
    with streaming(server) as (send, receive):
        for _ in range(40):
            send("overlapper", {"x": row(40)})

        assert [receive()[0].as_numpy("y")[0, 0] for _ in range(40)] == [40] * 40


def test_a_stream_from_another_model_can_be_read_with_async_for(client):
    assert client.run("async_gatherer", {"x": row(1)})["y"][0, 0] == 6


def test_a_model_written_for_numpy_1_finds_its_names_and_its_printing(client):
    assert client.run("old", {"x": row(1)})["y"][0] == b"[-inf, 2.0, 3.0, 2.5, 1]"


def test_a_decoupled_model_may_reply_from_another_thread(server):
    with streaming(server) as (send, receive):
        send("threaded", {"x": row(1)})
        results = [receive()[0] for _ in range(3)]

    assert [each.as_numpy("y")[0, 0] for each in results] == [1, 2, 3]
    assert results[-1].get_response().parameters["triton_final_response"].bool_param


def test_a_request_that_a_decoupled_model_drops_does_not_hang(server):
    with streaming(server) as (send, receive):
        send("careless", {"x": row(1)})

        assert "without sending its final response" in receive()[1].message()


def test_a_model_sees_that_its_caller_has_left(server):
    with streaming(server) as (send, receive):
        send("endless", {"x": row(1)})
        receive()

    server.wait_for(lambda: "endless has stopped" in server.log)


def test_a_models_own_metrics_are_served(server):
    client = Client(server, "http")

    assert [client.run("measured", {"x": row(1, rows=n)})["y"][0, 0] for n in (2, 3)] == [2, 5]
    text = server.request("GET", "/metrics")[1].decode()
    for line in ('rows_seen{by="me"} 5', 'row_counts_bucket{le="2"} 1', "row_counts_count 2"):
        assert f"\n{line}\n" in text


def test_every_instance_is_warmed_before_ready_and_finalized_at_the_end(repository, tmp_path):
    script = f"""
        def note(self, what):
            with open("{tmp_path}/notes", "a") as notes:
                print(os.getpid(), what, file=notes)

        def execute(self, requests):
            self.note([get(each).tolist() for each in requests])
            return [reply(y=get(each)) for each in requests]

        def finalize(self):
            self.note("end")
    """
    sample = 'inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 input_data_file: "seven" } }'
    config = f"instance_group {{ count: 2 }} model_warmup {{ batch_size: 2 count: 3 {sample} }}"
    folder = repository.python("m", script, x_to_y(dims=[1]) + config).parents[1] / "warmup"
    folder.mkdir()
    (folder / "seven").write_bytes(np.float32(7).tobytes())

    with repository.serving() as server:
        pids = sorted(each.pid for each in server.descendants)
        assert Client(server, "http").executions("m") == 0

    notes = (tmp_path / "notes").read_text().splitlines()
    assert sorted(notes) == sorted(
        f"{pid} {what}" for pid in pids for what in ["[[[7.0]], [[7.0]]]"] * 3 + ["end"]
    )
    assert len(pids) == 2


def test_a_sequence_does_not_go_on_in_a_process_that_has_lost_its_state(repository):
    idle = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    repository.python("m", GATED, x_to_y() + idle)
    with repository.serving() as server:
        client = Client(server, "http")
        client.run("m", {"x": row(1)}, sequence_id=1, sequence_start=True)

        server.descendants[0].kill()
        server.wait_for(lambda: "is out of service" in server.log)

        with refused(400, "START flag"):
            client.run("m", {"x": row(1)}, sequence_id=1)
        assert client.run("m", {"x": row(1)}, sequence_id=1, sequence_start=True)


def test_a_model_says_whether_it_is_ready_and_loads_others(repository, tmp_path):
    script = f"""
        def initialize(self, arguments):
            pb.load_model("other")
            assert pb.is_model_ready("other")

        def is_ready(self):
            return not os.path.exists("{tmp_path}/ill")

        def execute(self, requests):
            pb.unload_model("other")
            return [reply(y=get(requests[0]))]
    """
    repository.python("m", script, x_to_y())
    repository.scale("other")
    with repository.serving("--model-control-mode=explicit", "--load-model=m") as server:
        client = Client(server, "http")
        client.run("m", {"x": row(1)})
        assert not client.is_model_ready("other")

        (tmp_path / "ill").touch()
        wait_until(lambda: not client.is_model_ready("m") and not client.is_server_ready())


def test_a_reply_with_no_outputs_is_still_sent(server):
    with streaming(server) as (send, receive):
        send("terse", {"x": row(1)})

        assert receive()[0].get_response().parameters["triton_final_response"].bool_param
