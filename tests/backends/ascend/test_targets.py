"""Compiling for what a real chip, toolkit and host take."""

import platform

import numpy as np
import onnx
import pytest

from npu_serving.core.errors import Cause
from tests.backends.ascend.graphs import TRIPLE, parsed, saved
from tests.support.engines import refusal

pytestmark = pytest.mark.slow

OTHER_CPU = "x86_64" if platform.machine() == "aarch64" else "aarch64"
X = np.float32([[1, -2, 3, 0]])
# The second weight differs from the first only in bits that fp16 and HF32 lack.
DIFFERENCE = """(float[1, 2, 1, 1] x) => (float[1, 1, 1, 1] c, float[1, 1] m)
    <float[1, 2, 1, 1] k = {1, -1.0001220703125}, float[2, 1] w = {1, -1.0001220703125}> {
    c = Conv(x, k)
    flat = Flatten(x)
    m = MatMul(flat, w)
}"""
ONES = np.ones((1, 2, 1, 1), np.float32)


def flag(call, name):
    return next((word.partition("=")[2] for word in call if word.startswith(f"--{name}=")), None)


def test_fp32_on_a_910b_keeps_every_bit_in_products_and_convolutions(new_host, tmp_path):
    host = new_host("910B3", tmp_path / "cache")
    build = host.build(saved(tmp_path, DIFFERENCE), precision="fp32")

    outputs = host.open(build).run(x=ONES)

    assert (build.precision, build.judged_as) == ("fp32", "fp32")
    assert outputs["c"].item() == outputs["m"].item() == -(2**-13)


@pytest.mark.parametrize(
    ("chip", "options"),
    [("310P", {"precision": "fp32"}), ("910B3", {"atc_options": ("--precision_mode=force_fp32",)})],
)
def test_force_fp32_rounds_matrix_inputs_and_so_is_judged_as_fp16(
    new_host, tmp_path, chip, options
):
    host = new_host(chip, tmp_path / "cache")
    build = host.build(saved(tmp_path, DIFFERENCE), **options)

    assert (build.precision, build.judged_as) == ("fp32", "fp16")
    assert host.open(build).run(x=ONES)["m"].item() == 0
    assert "multiplies matrices and convolves in fp16" in host.log


def test_a_model_that_does_not_compile_in_true_fp32_gets_force_fp32(new_host, tmp_path):
    host = new_host("910B3", tmp_path / "cache")
    host.emulator.atc(reject_mode="must_keep_origin_dtype")

    build = host.build(saved(tmp_path, DIFFERENCE), precision="fp32")

    modes = [flag(call, "precision_mode") for call in host.emulator.atc_calls()]
    assert (modes, build.judged_as) == (["must_keep_origin_dtype", "force_fp32"], "fp16")


def test_a_scalar_input_still_gets_gears(new_host, tmp_path):
    host = new_host("310P", tmp_path / "cache")
    graph = "(float[N, 4] x, float factor) => (float[N, 4] y) { y = Mul(x, factor) }"

    model = host.load(saved(tmp_path, graph), batch_gears=(1, 2))

    (call,) = host.emulator.atc_calls()
    assert flag(call, "dynamic_dims") == "1;2"
    assert np.array_equal(model.run(x=X, factor=np.array(2, np.float32))["y"], 2 * X)


def test_a_file_that_atc_made_without_the_gears_is_not_taken_for_one_with_them(new_host, tmp_path):
    host = new_host("310P", tmp_path / "cache")
    host.emulator.atc(drop_gears=True)

    model = host.load(saved(tmp_path, TRIPLE))

    assert [flag(call, "dynamic_batch_size") for call in host.emulator.atc_calls()][1:] == [None]
    assert np.array_equal(model.run(x=np.tile(X, (50, 1)))["y"], np.tile(3 * X, (50, 1)))


def test_a_virtual_card_gets_files_of_its_own(new_host, tmp_path):
    whole, virtual = (new_host(chip, tmp_path / "cache") for chip in ("310P", "310Pvir02"))
    path = saved(tmp_path, TRIPLE)

    assert "virtual device" in refusal(Cause.UNSUPPORTED, virtual.open, whole.build(path))
    assert np.array_equal(virtual.load(path).run(x=X)["y"], 3 * X)


def test_a_range_from_another_kind_of_host_is_named_where_it_cannot_be_compiled_again(
    new_host, tmp_path
):
    builder = new_host("310P", tmp_path / "cache")
    path = saved(tmp_path, TRIPLE)
    options = {"atc_options": ("--input_shape=x:-1,4", f"--host_env_cpu={OTHER_CPU}")}
    build = builder.build(path, **options)
    assert f"cpu type is [{OTHER_CPU}]" in refusal(Cause.UNSUPPORTED, builder.open, build)

    host = new_host("310P", tmp_path / "cache", atc=False)

    message = refusal(Cause.UNSUPPORTED, lambda: host.build(path, **options))
    assert f"only on a host with an {OTHER_CPU} processor" in message


def test_weights_outside_the_om_are_refused_before_they_can_be_lost(host, tmp_path):
    path, options = saved(tmp_path, TRIPLE), ("--external_weight=1",)

    assert "--external_weight" in refusal(
        Cause.BAD_SETUP, lambda: host.build(path, atc_options=options)
    )


def test_an_old_toolkit_gets_an_old_opset_and_the_weights_inside_the_file(new_host, tmp_path):
    model = parsed(
        "(float[N, 4] x) => (float[N, 2000] y) { p = MatMul(x, w)  y = HardSwish(p) }", 17
    )
    weights = np.ones((4, 2000), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    host = new_host("310P", tmp_path / "cache", cann="6.0.1")

    outputs = host.load(tmp_path / "m.onnx", max_batch_size=1).run(x=X)

    assert outputs["y"] == pytest.approx(2 * 5 / 6, rel=2e-3)


def test_a_node_whose_type_the_chip_lacks_goes_to_the_host_with_what_follows(new_host, tmp_path):
    graph = """(float[N, 4] x) => (double[N, 4] y) <double[1] slope = {0.5}> {
        wide = Cast<to = 11>(x)
        bent = PRelu(wide, slope)
        y = Neg(bent)
    }"""
    host = new_host("310P", tmp_path / "cache")

    build = host.build(saved(tmp_path, graph, 16), max_batch_size=1)

    assert (build.split["card_nodes"], build.split["host_nodes"]) == (1, 2)
    assert "its PRelu node" in build.split["reason"] and "EZ3003" in build.split["reason"]
    assert host.open(build).run(x=X)["y"].tolist() == [[-1, 1, -3, 0]]


def test_kernels_are_kept_in_the_cache_for_later_compiles(new_host, tmp_path):
    host = new_host("310P", tmp_path / "cache")
    host.build(saved(tmp_path, TRIPLE), max_batch_size=2)

    kernels = list((tmp_path / "cache/operators").rglob("*.o"))

    assert len(kernels) == 2
    assert "with 2 gears for Ascend310P3" in host.log


def test_a_refusal_lists_the_real_gears_of_a_users_own_file_and_advises_no_idle_flag(
    host, tmp_path
):
    source = saved(tmp_path / "source", "(float[N, W] x) => (float[N, W] y) { y = Relu(x) }")
    flags = ["--input_format=ND", "--input_shape=x:-1,-1", "--dynamic_dims=1,16;1,32;8,320"]
    target = [f"--output={tmp_path}/own", f"--soc_version={host.device.chip}"]
    host.emulator.run("atc", f"--model={source}", "--framework=5", *target, *flags, cwd=tmp_path)

    coverage, shapes = host.load(tmp_path / "own.om").coverage, {"x": (1, 20)}

    assert coverage.why_not(shapes, pad_rows=True).endswith("has x:1,16 or x:1,32 or x:8,320")
    assert coverage.gear_for(shapes) == "a gear for x:1,20 to the options that atc gets"
