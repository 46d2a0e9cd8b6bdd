"""The audit catches and cures faults that no check at load can see, and raises no false alarm."""

import shutil
from itertools import count

import numpy as np
import onnx
import onnx.parser
import pytest

from npu_serving.compiler import cache
from npu_serving.compiler.to_onnx import to_onnx
from tests.end_to_end.cards import on_cards, where
from tests.end_to_end.test_batching import at_once
from tests.support import onnx_models, paddle_models
from tests.support.audits import assert_audited_with_no_alarm, findings, finished_audit
from tests.support.emulator import Emulator
from tests.support.engines import spec_of
from tests.support.server import serving
from tests.support.triton import Client, Repository, x_to_y

SCALED = """(float[N, 2] x) => (float[N, 2] y) <float least = {100.0}>
    { most = ReduceMax%s(x)  scale = Max(most, least)  y = Div(x, scale) }"""
OFFSET = """(float[N, 2] x) => (float[N, 2] y) <float base = {30000.0}> { y = Sub(x, base) }"""


@pytest.fixture
def emulator(tmp_path):
    return Emulator(tmp_path / "host", "910B3:0")


def assert_cured(server, step, is_right):
    """`is_right(n)` sends the nth request, which is unlike the others."""
    numbers = count()
    assert not is_right(next(numbers))
    server.wait_for(lambda: [is_right(next(numbers)), findings(server)["turned_off"]][1], 120)

    assert list(findings(server)["turned_off"]) == [step]
    assert all(is_right(next(numbers)) for _ in range(5))
    assert server.metric("npu_serving_audit_turned_off", step=step) == 1
    assert server.metric("npu_serving_audit_turned_off") == 1
    assert server.metric("npu_serving_audit_disagreements_total", step=step) >= 1
    assert f"ERROR the audit turns off {step} for model" in server.log


def wait_for_the_card(server, is_right):
    """It is compiled again without the step. No request is lost or wrong meanwhile."""

    def is_back():
        assert is_right(0)
        return where(server) == ["npu:0"]

    server.wait_for(is_back, 120)
    assert is_right(1)


def test_a_compiled_file_that_mixes_rows_stops_being_batched(tmp_path, emulator):
    (folder := tmp_path / "model").mkdir()
    onnx_models.save(folder, "by_row", SCALED % "<axes = [1]>")
    wrong = onnx_models.save(tmp_path, "by_batch", SCALED % "")
    flags = ["--input_shape=x:-1,2", "--dynamic_batch_size=1,2,4", "--soc_version=Ascend910B3"]
    command = ["atc", f"--model={wrong}", "--framework=5", f"--output={folder}/by_row", *flags]
    emulator.run(*command, check=True, cwd=tmp_path)

    with on_cards(emulator, folder) as server:

        def is_right(n):
            answers = at_once(server, [{"x": np.float32([r])} for r in ([25, 50], [0, 800 + n])])
            return np.allclose(answers, [[[0.25, 0.5]], [[0, 1]]], atol=1e-3)

        assert_cured(server, "batching", is_right)
        (status,) = server.status()["models"]
        assert (status["devices"], status["max_batch_size"]) == (["npu:0"], 1)
        assert "on real requests" in status["unbatched_because"]


@pytest.mark.slow
def test_batching_that_only_a_config_vouches_for_is_turned_off(tmp_path):
    graph = """(float[N, 2] x) => (float[N, 2] y) <int64 once = {1}, float least = {100.0}> {
        y = Loop(once, "", x) <body = step (int64 n, bool go, float[N, 2] v) =>
            (bool more, float[N, 2] w) {
                more = Identity(go)  most = ReduceMax(v)  by = Max(most, least)  w = Div(v, by)
        }> }"""
    repository, waiting = Repository(tmp_path), "max_queue_delay_microseconds: 200000"
    repository.onnx("m", graph, x_to_y(dims=(2,), rows=2) + f"dynamic_batching {{ {waiting} }}")

    with repository.serving() as server:

        def is_right(n):
            feeds = [{"x": np.float32([row])} for row in ([25, 50], [0, 800 + n])]
            first, _ = Client(server, "http").run_together("m", feeds)
            return first["y"].tolist() == [[0.25, 0.5]]

        assert_cured(server, "batching", is_right)


@pytest.mark.slow
def test_padding_whose_mask_is_too_weak_for_real_scores_is_turned_off(tmp_path, emulator):
    graph = """(float[N, L] x, float[N, L] mask) => (float[N, L] y)
        <float one = {1.0}, float low = {-10000.0}> {
            hidden = Sub(one, mask)  penalty = Mul(hidden, low)  scores = Add(x, penalty)
            y = Softmax(scores) }"""
    model = onnx_models.save(tmp_path, "attention", graph)

    with on_cards(emulator, model, "--shape_gears", "x:-1,8;mask:-1,8") as server:

        def is_right(n):
            feed = {"x": np.full((1, 4), -20000 - 16 * n, "f"), "mask": np.ones((1, 4), "f")}
            return np.allclose(server.predict(feed)["y"], 0.25)

        assert_cured(server, "padding", is_right)
        wait_for_the_card(server, is_right)


@pytest.mark.slow
def test_fp16_that_loses_what_real_inputs_differ_in_gives_way_to_fp32(tmp_path, emulator):
    with on_cards(emulator, onnx_models.save(tmp_path, "offset", OFFSET)) as server:

        def is_right(n):
            x = np.float32([[30001, 30002 + n / 64]])
            return np.array_equal(server.predict({"x": x})["y"], x - 30000)

        assert_cured(server, "fp16", is_right)
        wait_for_the_card(server, is_right)
        assert server.status()["models"][0]["precision"] == "fp32"


@pytest.mark.slow
def test_a_conversion_that_is_wrong_for_some_values_gives_way_to_paddle(tmp_path):
    model, cache_dir = paddle_models.doubling_model(), tmp_path / "cache"
    converted = to_onnx(spec_of(model, cache_dir)).path
    good = shutil.copytree(converted.parent, tmp_path / "good", ignore=lambda *_: ["manifest.json"])
    ((key, folder),) = cache.entries(cache_dir, "onnx")
    cache.discard(folder)
    cache.cached(cache_dir, "onnx", key, lambda to: plant_a_gap(good, to, converted.name))

    with serving("--model", model, "--cache_dir", cache_dir) as server:

        def is_right(n):
            (y,) = server.predict({"x": np.float32([[777 + n / 1024]])}).values()
            return y.item() == 2 * (777 + n / 1024)

        assert_cured(server, "conversion", is_right)
        server.wait_for(lambda: server.status()["models"][0]["fallback"] is None)
        assert server.status()["models"][0]["backend"] == "paddle"
        assert is_right(0)


def plant_a_gap(good, folder, name):
    """The copy gives 0 for the inputs near 777."""
    shutil.copytree(good, folder, dirs_exist_ok=True)
    model = onnx.load(folder / name)
    output = model.graph.output[0].name
    next(node for node in model.graph.node if output in node.output).output[0] = "right"
    text = """g () => () <float at = {1554.0}, float near = {9.0}, float none = {0.0}> {
        off = Sub(right, at)  far = Abs(off)  hit = Less(far, near)
        y = Where(hit, none, right) }"""
    gap = onnx.parser.parse_graph(text)
    gap.node[-1].output[0] = output
    model.graph.node.extend(gap.node)
    model.graph.initializer.extend(gap.initializer)
    onnx.save(model, folder / name)


@pytest.mark.slow
def test_one_odd_input_however_often_it_comes_moves_no_model(tmp_path, emulator):
    with on_cards(emulator, onnx_models.save(tmp_path, "offset", OFFSET)) as server:
        for _ in range(12):
            server.predict({"x": np.float32([[30001, 30002]])})

        seen = finished_audit(server)
        assert (seen["disagreements"]["fp16"], seen["turned_off"]) == (12, {})
        assert server.status()["models"][0]["precision"] == "fp16"


@pytest.mark.slow
@pytest.mark.parametrize("scores", ["", ", float[N, 2] y"], ids=["alone", "beside scores"])
def test_near_ties_that_rounding_decides_raise_no_alarm(tmp_path, emulator, scores):
    graph = f"""(float[N, 2] x) => (int64[N, 1] label{scores})
        {{ y = Tanh(x)  label = ArgMax<axis = 1>(y) }}"""

    with on_cards(emulator, onnx_models.save(tmp_path, "ties", graph)) as server:
        ties = [server.predict({"x": [[n / 16, n / 16 + 1e-6]]})["label"] for n in range(4, 16)]

        assert not np.all(ties)
        assert_audited_with_no_alarm(server)


@pytest.mark.slow
def test_a_random_model_raises_no_alarm(tmp_path, emulator):
    graph = """(float[N, 2] x) => (float[N, 2] y) <float least = {9.0}>
        { noise = RandomNormalLike(x)  high = Greater(x, least)  y = Where(high, noise, x) }"""

    with on_cards(emulator, onnx_models.save(tmp_path, "noisy", graph)) as server:
        for seed in range(12):
            server.predict({"x": onnx_models.rows(1, 2, seed) + 9})

        assert where(server) == ["npu:0"]
        assert_audited_with_no_alarm(server)


@pytest.mark.slow
def test_a_label_map_with_a_few_ties_raises_no_alarm(tmp_path, emulator):
    graph = """(int64[N, 2, 500] x) => (int64[N, 1, 500] y) <float by = {4096.0}>
        { f = Cast<to = 1>(x)  d = Div(f, by)  t = Tanh(d)  y = ArgMax<axis = 1>(t) }"""
    random, wrong = np.random.default_rng(0), 0

    with on_cards(emulator, onnx_models.save(tmp_path, "map", graph)) as server:
        for x in random.integers(1800, 2000, (12, 1, 2, 500)):
            x[0, :, :3] = [[4096], [4097]]
            wrong += np.any(server.predict({"x": x})["y"][:, 0] != x.argmax(axis=1))

        assert wrong == 12
        assert_audited_with_no_alarm(server)


@pytest.mark.slow
def test_a_label_map_that_an_overflow_spoils_is_not_excused_by_its_ties(tmp_path, emulator):
    graph = """(float[N, 2, 500] x) => (int64[N, 1, 500] y)
        { squared = Mul(x, x)  y = ArgMax<axis = 1>(squared) }"""

    with on_cards(emulator, onnx_models.save(tmp_path, "map", graph)) as server:

        def is_right(n):
            x = np.random.default_rng(n).uniform(300, 900, (1, 2, 500)).astype("f")
            return np.array_equal(server.predict({"x": x})["y"][:, 0], x.argmax(axis=1))

        assert_cured(server, "fp16", is_right)
