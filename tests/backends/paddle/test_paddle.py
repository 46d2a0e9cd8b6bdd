import numpy as np
import pytest

from npu_serving.backends import paddle
from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import Cause
from tests.support import paddle_models as models
from tests.support.engines import refusal, run_isolated, save_onnx, spec_of, use_pir_converter
from tests.support.real_models import lac_model, lac_words, paddle_reference


def answers(folder, *feeds):
    """For each feed, its error or its outputs, which go by alias."""
    spec = spec_of(folder)
    aliases = {
        tensor.name + suffix: tensor.public_name + suffix
        for tensor in spec.signature.outputs
        for suffix in ("", ".lod")
    }
    return [
        {aliases[name]: v for name, v in outcome.items()} if isinstance(outcome, dict) else outcome
        for outcome in run_isolated(paddle.build(spec, CPU), CPU, *feeds)
    ]


@pytest.mark.slow
def test_the_real_tagger_agrees_with_paddle_run_directly():
    feeds = [lac_words("百度是一家高科技公司", "今天天气好"), lac_words("昇腾")]
    expected = paddle_reference(lac_model(), feeds)

    got = answers(lac_model(), *({k: np.asarray(v) for k, v in feed.items()} for feed in feeds))

    assert [reply["crf_decode.lod"].tolist() for reply in got] == [[0, 10, 15], [0, 2]]
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours["crf_decode"], theirs["crf_decode"])


def test_offsets_reach_the_operators_and_come_back():
    feed = {"words": np.float32([[1], [2], [3]]), "words.lod": np.int32([0, 1, 3])}

    [reply] = answers(models.lod_model(), feed)

    assert {name: values.tolist() for name, values in reply.items()} == {
        "doubled": [[2], [4], [6]],
        "doubled.lod": [0, 1, 3],
        "sums": [[1], [5]],
    }


def test_every_feed_type_passes_through():
    feed = {f"in_{name}": np.array([[0, 1]], name) for name in models.FEED_TYPES}

    [reply] = answers(models.many_types_model(), feed)

    assert {name: (values.dtype.name, values.tolist()) for name, values in reply.items()} == {
        f"out_{name}": (name, [[1, 0]]) for name in models.FEED_TYPES
    }


def test_complex_numbers_keep_their_imaginary_part():
    [reply] = answers(models.complex_model(), {"z": np.complex64([[3 + 4j, 1j]])})

    assert reply["size"].tolist() == [[5, 1]]


@pytest.mark.slow
def test_a_pir_model_saved_by_paddle_3_3_and_then_by_an_editor_answers_as_that_of_3_2(tmp_path):
    program = models.copy_of(models.widened_model("3.3"), tmp_path) / "model.json"
    program.write_text(program.read_text(), "utf-16")
    feed = {"x": np.random.default_rng(0).normal(size=(1, 2, 4, 4)).astype(np.float32)}

    [new], [old] = answers(program, feed), answers(models.widened_model(), feed)

    np.testing.assert_array_equal(new["fetch_name_0"], old["fetch_name_0"])


def test_a_detector_gives_the_offsets_that_divide_its_boxes_among_the_images():
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5], [6, 6, 7, 7]]] * 3)
    scores = np.zeros((3, 2, 4), np.float32)
    scores[1, 0, :2] = scores[2, 1, 3] = 1

    [reply] = answers(models.detector_model(), {"boxes": boxes, "scores": scores})

    assert reply["found"].shape == (3, 6)
    assert reply["found.lod"].tolist() == [0, 0, 2, 3]


@pytest.mark.slow
def test_a_failed_run_gives_one_line_and_harms_nothing():
    bad, good = {"ids": np.int64([[9]])}, {"ids": np.int64([[2]])}

    first, reply, again = answers(models.lookup_model(), bad, good, bad)

    assert first.cause is again.cause is Cause.ENGINE
    assert "but got 9" in first.message
    assert "\n" not in first.message
    assert reply["vectors"].item() == 20


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (models.boxes_model, "NonZero"),
        (models.lod_model, "LoD"),
        (models.unconvertible_model, "cannot be proved"),
        pytest.param(models.widened_model, None, marks=pytest.mark.slow),
    ],
)
def test_only_a_graph_that_keeps_rows_apart_may_be_batched(model, reason):
    if model is models.widened_model:
        use_pir_converter()
    objection = paddle.build(spec_of(model()), CPU).why_not_batch

    assert reason in objection if reason else objection is None


def test_an_onnx_file_is_refused(tmp_path):
    path = save_onnx(tmp_path / "net.onnx", "g (float[N] x) => (float[N] y) { y = Neg(x) }")

    assert "Paddle cannot run" in refusal(Cause.UNSUPPORTED, paddle.build, spec_of(path), CPU)


def test_a_gpu_that_paddle_cannot_use_is_never_taken_for_the_cpu():
    absent = Device("gpu", 99, 99)

    [error] = run_isolated(paddle.build(spec_of(models.linear_model()), absent), absent)

    assert error.cause is Cause.UNAVAILABLE
    assert "paddlepaddle-gpu" in error.message
