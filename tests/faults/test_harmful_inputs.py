"""An input that crashes, hangs or balloons an engine fails alone, under default settings."""

import json

import numpy as np
import psutil
import pytest

from tests.support import onnx_models
from tests.support.server import serving

GRAPHS = {
    "ratio": "(int32[1] a, int32[1] b) => (int32[1] y) { y = Div(a, b) }",
    "total": """(int64[1] count) => (float[1] y) <float[1] one = {1.0}>
        { many = Expand(one, count)  y = ReduceMax(many) }""",
    "filled": "(int64[1] count) => (float[N] y) <float[1] one = {1.0}> { y = Expand(one, count) }",
    "both": """(int64[1] count) => (float[1] y, float[N] many) <float[1] one = {1.0}>
        { many = Expand(one, count)  y = ReduceMax(many) }""",
    "fixed": "(float[4096] x) => (float[4096] y) { y = Add(x, x) }",
    "widened": f"""(float[N, 1] x) => (float[N, 1] y) <float[1, 4096] w = {{{"2," * 4095}3}}>
        {{ wide = MatMul(x, w)  y = ReduceMax<axes = [1]>(wide) }}""",
}
ENDLESS = """(int64[1] count) => (float[1] y) <float[1] start = {1.0}, bool on = {1}>
        { y = Loop(count, on, start) <body = b (int64 n, bool go, float[1] old)
              => (bool more, float[1] new) { more = Identity(go)  new = Neg(old) }> }"""
WORDS = """(int64[1] count) => (string[N] y) <string[1] word = {"ab"}>
        { y = Expand(word, count) }"""
WIDENED_CONFIG = """input { name: "x" data_type: TYPE_FP32 dims: [-1, 1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, 1] }"""
PYTHON_CONFIG = """backend: "python"
input { name: "count" data_type: TYPE_INT64 dims: 1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }"""
PYTHON_MODEL = """
import time, numpy as np, triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        count = pb.get_input_tensor_by_name(requests[0], "count").as_numpy()
        if count[0] < 0:
            return [pb.InferenceResponse([pb.Tensor("y", np.zeros(-count[0], np.int64))])]
        kept = [(np.ones(1 << 20), time.sleep(0.005)) for _ in range(count[0])]
        return [pb.InferenceResponse([pb.Tensor("y", np.int64([len(kept)]))])]
"""
TYPES = {"int32": "INT32", "int64": "INT64", "float32": "FP32"}
MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name in (*GRAPHS, "script"):
        (root / name / "1").mkdir(parents=True)
    for name, graph in GRAPHS.items():
        onnx_models.save(root / name / "1", "model", graph)
    (root / "widened/config.pbtxt").write_text(WIDENED_CONFIG)
    (root / "script/config.pbtxt").write_text(PYTHON_CONFIG)
    (root / "script/1/model.py").write_text(PYTHON_MODEL)
    flags = ["--model-repository", root, "--run_memory_mb", 700]
    with serving(*flags, prefix=["prlimit", "--core=0"]) as server:
        yield server


def infer(server, model, **arrays):
    """The status, and the output's values or the error."""
    inputs = [
        {"name": name, "datatype": TYPES[each.dtype.name], "shape": each.shape}
        | {"data": each.ravel().tolist()}
        for name, each in arrays.items()
    ]
    status, reply = server.post_json({"inputs": inputs}, f"/v2/models/{model}/infer")
    return status, reply["outputs"][0]["data"] if status == 200 else reply["error"]


def count(value):
    return {"count": np.int64([value])}


def memory(server):
    return sum(
        each.memory_info().rss for each in [psutil.Process(server.process.pid), *server.workers]
    )


@pytest.mark.slow
def test_a_division_that_traps_ends_no_more_than_a_worker(server):
    status, said = infer(server, "ratio", a=np.int32([-(2**31)]), b=np.int32([-1]))

    # An Arm processor does not trap.
    assert (status == 500 and "SIGFPE" in said) or said == [-(2**31)]
    assert infer(server, "ratio", a=np.int32([6]), b=np.int32([3])) == (200, [2])


@pytest.mark.slow
def test_an_endless_run_is_ended_and_the_model_goes_on(tmp_path):
    model = onnx_models.save(tmp_path, "steps", ENDLESS)
    with serving("--model", model, "--run_timeout", 2) as server:
        status, said = infer(server, "steps", **count(1 << 50))

        assert status == 500 and "--run_timeout" in said
        assert infer(server, "steps", **count(3)) == (200, [-1])


def test_a_run_past_the_memory_limit_is_refused_and_costs_no_worker(server):
    restarts = server.log.count("restarts")

    status, said = infer(server, "total", **count(200 * MIB))

    assert status == 413 and "more than 700 MiB of memory (--run_memory_mb)" in said
    assert infer(server, "total", **count(3)) == (200, [1])
    assert server.log.count("restarts") == restarts


@pytest.mark.slow
def test_the_memory_of_a_large_run_is_given_back(server):
    before = memory(server)

    assert infer(server, "total", **count(100 * MIB)) == (200, [1])

    server.wait_for(lambda: memory(server) < before + 100 * MIB)


def test_a_run_under_the_limit_passes_whatever_ran_before_it(server):
    assert infer(server, "filled", **count(150 * MIB))[0] == 413
    for megabytes in (100, 200, 300, 400, 500, 600):
        assert infer(server, "total", **count(megabytes * MIB // 4)) == (200, [1])
    workers = server.workers
    server.wait_for(lambda: all(each.memory_info().rss < 200 * MIB for each in workers))


@pytest.mark.slow
def test_the_shared_memory_of_a_large_reply_is_given_back(server):
    before = memory(server)
    document = {
        "inputs": [{"name": "count", "datatype": "INT64", "shape": [1], "data": [40 * MIB]}],
        "parameters": {"binary_data_output": True},
    }

    status, body = server.request("POST", "/v2/models/filled/infer", json.dumps(document))

    assert status == 200 and body.endswith(np.ones(40 * MIB, np.float32).tobytes())
    server.wait_for(lambda: memory(server) < before + 100 * MIB)
    assert infer(server, "filled", **count(2)) == (200, [1, 1])


@pytest.mark.parametrize(("model", "value"), [("filled", 129 * MIB), ("script", -65 * MIB)])
def test_outputs_past_the_limit_on_a_body_never_leave_the_worker(server, model, value):
    status, said = infer(server, model, **count(value))

    assert status == 413 and "the outputs take" in said and "--max_body_size" in said
    assert infer(server, model, **count(2))[0] == 200


def test_many_short_strings_count_as_the_objects_that_they_become(tmp_path):
    with serving("--model", onnx_models.save(tmp_path, "words", WORDS)) as server:
        status, said = infer(server, "words", **count(4 * MIB))

        assert status == 413 and f"the outputs take {130 * 4 * MIB} bytes" in said
        assert infer(server, "words", **count(2)) == (200, ["ab", "ab"])


def test_an_output_that_was_not_asked_for_does_not_count(server):
    given = {"name": "count", "datatype": "INT64", "shape": [1], "data": [140 * MIB]}
    document = {"inputs": [given], "outputs": [{"name": "y"}]}

    status, reply = server.post_json(document, "/v2/models/both/infer")

    assert (status, reply["outputs"][0]["data"]) == (200, [1])


def test_a_small_model_runs_in_the_server_and_its_large_requests_in_a_worker(server):
    def widened(rows):
        return infer(server, "widened", x=np.ones((rows, 1), np.float32))

    workers = len(server.workers)
    assert widened(2) == (200, [3, 3])
    assert infer(server, "fixed", x=np.ones(4096, np.float32)) == (200, [2] * 4096)
    assert len(server.workers) == workers

    assert widened(5000) == (200, [3] * 5000)
    assert len(server.workers) == workers + 1
    status, said = widened(100_000)
    assert status == 413 and "--run_memory_mb" in said


@pytest.mark.slow
def test_a_python_model_that_balloons_is_ended_and_starts_again(server):
    status, said = infer(server, "script", **count(400))

    assert status == 500 and "--run_memory_mb" in said
    assert infer(server, "script", **count(2)) == (200, [2])
