import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npu_serving.core.errors import Cause, ServingError
from tests.backends.ascend import graphs, remote
from tests.backends.ascend.graphs import saved
from tests.support import onnx_models, paddle_models


def numbers(*shape, start=0):
    """Small whole numbers, which fp16 holds exactly."""
    return ((np.arange(np.prod(shape)) + start) % 64).reshape(shape).astype(np.float32)


def centred(x):
    return x - x.mean((2, 3), keepdims=True)


@pytest.mark.parametrize("chip", ["910", "310"])
def test_a_paddle_model_is_compiled_and_gives_its_answer_in_fp16(new_host, chip):
    host = new_host(chip)
    model = host.load(paddle_models.linear_model())
    x = numbers(3, 13) / 64

    (price,) = model.run(x=x).values()

    assert price.dtype == np.float32
    assert_allclose(price, paddle_models.linear_answer(x), rtol=5e-3)
    assert "runs in fp16, the default on a card" in host.log


def test_a_batch_is_padded_to_its_gear_in_buffers_that_keep_nothing(host, tmp_path):
    model = host.load(saved(tmp_path, graphs.TRIPLE))
    held = host.emulator.memory_used()

    for start, rows in enumerate([8, 3, 8, 1, 17]):
        x = numbers(rows, 4, start=start)
        assert_array_equal(model.run(x=x)["y"], 3 * x)

    assert host.emulator.rows() == 8 + 4 + 8 + 1 + 32
    assert host.emulator.memory_used() == held


def test_an_output_that_nobody_wants_stays_on_the_card_but_shows_its_rows(host, tmp_path):
    model, x = host.load(onnx_models.affine(tmp_path)), numbers(3, 4)
    before = host.emulator.downloaded_bytes()

    some = host.worker.call(remote.run_for, model.number, {"x": x}, ["negated"])
    for_one = host.emulator.downloaded_bytes() - before
    both = model.run(x=x)

    assert_array_equal(some["negated"], -x)
    assert some["doubled"].shape == (3, 0)
    assert_array_equal(both["doubled"], 2 * x)
    assert host.emulator.downloaded_bytes() - before == 3 * for_one


@pytest.mark.slow
def test_hold_mode_gives_zeros_for_a_large_output_even_after_real_values(host, tmp_path):
    model, x = host.load(onnx_models.affine(tmp_path, 1 << 16)), numbers(8, 1 << 16, start=1)
    model.run(x=x)

    host.emulator.hold(0)
    held = [model.run(x=x)["negated"] for _ in range(2)]
    host.emulator.compute()

    assert not np.any(held)
    assert_array_equal(model.run(x=x)["negated"], -x)


def test_two_instances_run_at_once_and_keep_their_answers_apart(host, tmp_path):
    build = host.build(saved(tmp_path, graphs.TRIPLE))
    instances = [host.open(build).number for _ in range(2)]
    batches = [[{"x": numbers(1 + n % 7, 4, start=n + own)} for n in range(30)] for own in (0, 9)]

    answers = host.worker.call(remote.run_in_threads, instances, batches)

    for own_batches, own_answers in zip(batches, answers, strict=True):
        for batch, answer in zip(own_batches, own_answers, strict=True):
            assert_array_equal(answer["y"], 3 * batch["x"])


def test_a_masked_sequence_is_padded_to_a_length_gear_and_cropped_again(host, tmp_path):
    model = host.load(saved(tmp_path, graphs.MASKED), max_batch_size=4)

    for shape in [(4, 64), (2, 33), (1, 5)]:
        ids = numbers(*shape).astype(np.int64) % 8
        outputs = model.run(ids=ids, mask=np.ones(shape, np.float32))
        assert_array_equal(outputs["steps"], ids)
        assert_allclose(outputs["mean"], ids.mean(1, keepdims=True), rtol=2e-3)

    too_long = {"ids": (1, 513), "mask": (1, 513)}
    assert "ids:-1,512;mask:-1,512" in model.coverage.why_not(too_long, pad_rows=True)


@pytest.mark.slow
def test_listed_image_sizes_are_gears_and_nothing_is_padded_to_them(new_host, tmp_path):
    sizes = ({"x": (-1, 1, 8, 8)}, {"x": (-1, 1, 8, 16)})
    model = new_host("310").load(saved(tmp_path, graphs.CENTRED), shape_gears=sizes)
    x = numbers(3, 1, 8, 16)

    assert_allclose(model.run(x=x)["y"], centred(x), atol=0.05)
    with pytest.raises(ServingError, match=r"fits no gear.*x:-1,1,8,8 or x:-1,1,8,16") as refusal:
        model.run(x=numbers(1, 1, 8, 12))
    assert refusal.value.cause is Cause.ENGINE


def test_images_of_ever_new_sizes_keep_memory_flat_and_one_too_large_fails_alone(
    new_host, tmp_path
):
    host = new_host("310P", memory_mb=64)
    model = host.load(saved(tmp_path, graphs.CENTRED))
    model.run(x=numbers(1, 1, 100, 100))
    held = host.emulator.memory_used()

    for side in range(20, 80):
        x = numbers(1, 1, side, 100 - side)
        assert_allclose(model.run(x=x)["y"], centred(x), atol=0.05)
    assert (model.coverage, host.emulator.memory_used()) == (None, held)

    # The first leaves no room for its output; the second does not fit itself.
    for side in (3000, 4200):
        with pytest.raises(ServingError) as refusal:
            model.run(x=np.zeros((1, 1, side, side), np.float32))
        assert refusal.value.cause is Cause.ENGINE
        assert_allclose(model.run(x=x)["y"], centred(x), atol=0.05)
        assert host.emulator.memory_used() <= held


@pytest.mark.slow
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_model_whose_rows_are_boxes_gives_them_all_and_is_never_batched(
    new_host, tmp_path, has_ranges
):
    host = new_host(cache_dir=tmp_path / "cache")
    host.emulator.atc(reject_ranges=not has_ranges)
    build = host.build(saved(tmp_path, graphs.PLACES))
    model = host.open(build)

    for row in ([1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]):
        x = np.array([row], np.float32)
        assert_array_equal(model.run(x=x)["places"], np.argwhere(x))
    assert "NonZero" in build.why_not_batch


@pytest.mark.slow
def test_where_atc_rejects_gears_and_ranges_static_files_serve(new_host, tmp_path):
    host = new_host(cache_dir=tmp_path / "cache")
    host.emulator.atc(reject_gears=True, reject_ranges=True)
    model = host.load(saved(tmp_path, graphs.TRIPLE), max_batch_size=8)

    for rows in (8, 1, 3):
        assert_array_equal(model.run(x=numbers(rows, 4))["y"], 3 * numbers(rows, 4))
    assert host.emulator.rows() == 8 + 1 + 8
    assert "cannot compile with gears, so trying another way" in host.log


@pytest.mark.slow
def test_an_old_opset_and_names_that_atc_cannot_spell_are_no_obstacle(host, tmp_path):
    graph = graphs.parsed(graphs.TRIPLE, opset=9)
    graph.graph.input[0].name = graph.graph.node[0].input[0] = "输入:0; x"
    graph.graph.output[0].name = graph.graph.node[0].output[0] = "y:0"
    onnx.save(graph, tmp_path / "odd.onnx")
    x = numbers(2, 4)

    outputs = host.load(tmp_path / "odd.onnx").run(**{"输入:0; x": x})

    assert_array_equal(outputs["y:0"], 3 * x)
