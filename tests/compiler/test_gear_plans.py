import numpy as np
import pytest

from npu_serving.compiler.gear_plans import plans, wanted_shapes
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import EngineOptions, Signature, TensorSpec

RANGE = "a shape range"


def planned(
    shape, chip="Ascend910A", operators=("Conv",), pads=False, config=(), by_data=False, **options
):
    feed = TensorSpec("x", np.dtype("float32"), shape, alias="image", declared_shape=config)
    options = EngineOptions(**options)
    return plans(
        wanted_shapes(Signature((feed,), ()), options), options, chip, operators, pads, by_data
    )


def kinds(*arguments, **options):
    return [plan.kind for plan in planned(*arguments, **options)]


def first_flags(*arguments, **options):
    return " ".join(planned(*arguments, **options)[0].runs[0])


def test_an_open_batch_gets_gears_and_failing_those_a_range_or_static_files():
    geared, ranged, fixed = planned((-1, 3, 224, 224))

    assert "--dynamic_batch_size=1,2,4,8,16,32" in geared.runs[0]
    assert ranged.runs[0][0] == "--input_shape=x:-1,3,224,224"
    assert [run[0] for run in fixed.runs] == [f"--input_shape=x:{n},3,224,224" for n in (1, 8, 32)]


def test_batch_gears_follow_the_largest_batch_unless_they_are_listed():
    assert first_flags((-1, 13), max_batch_size=6).endswith("=1,2,4,6")
    assert first_flags((-1, 13), batch_gears=(64, 8)).endswith("=1,8,64")


def test_large_images_get_no_batch_gear_that_would_never_fill():
    assert first_flags((-1, 3, 640, 640)).endswith("=1,2,4,6")


def test_one_shape_alone_is_compiled_as_a_static_file():
    assert kinds((2, 13)) == ["fixed shapes"]
    assert kinds((-1, 13), max_batch_size=1)[0] == "fixed shapes"


def test_a_sequence_that_may_be_padded_gets_length_gears():
    assert first_flags((-1, -1), pads=True, max_batch_size=2).endswith(
        "--input_format=ND --dynamic_dims=1,32;1,64;1,128;1,256;1,512;2,32;2,64;2,128;2,256;2,512"
    )


@pytest.mark.parametrize(
    ("shape", "config"),
    [((-1, 3, 48, -1), ()), ((-1, 3, 32, -1), (3, 32, 100)), ((-1, 3, -1, -1), (3, 640, 640))],
)
def test_an_axis_that_cannot_be_padded_gets_a_range_whatever_size_the_config_shows(shape, config):
    assert kinds(shape, config=config)[0] == RANGE


@pytest.mark.parametrize("chip", ["Ascend310", "Ascend310B4"])
def test_a_chip_with_no_ranges_gets_the_size_in_the_config(chip):
    assert RANGE not in kinds((-1, 3, -1, -1), chip)
    assert "x:-1,3,96,64" in first_flags((-1, 3, -1, -1), chip, config=(3, 96, 64))


def test_listed_sizes_become_gears_by_name_or_alias():
    sizes = ({"image": (-1, 3, 32, 64)}, {"x": (-1, -1, 64, 32)})

    flags = first_flags((-1, 3, -1, -1), shape_gears=sizes, max_batch_size=1)

    assert flags == "--input_shape=x:1,3,-1,-1 --input_format=ND --dynamic_dims=32,64;64,32"


def test_gears_are_not_tried_where_they_cannot_hold_the_graph():
    assert kinds((-1, 5), operators=["AscendQuant"]) == [RANGE, "fixed shapes"]
    assert kinds((-1, 5), by_data=True) == [RANGE, "fixed shapes"]


def test_the_first_310_gets_no_range_even_with_no_convolution():
    assert RANGE not in kinds((-1, -1), "Ascend310", operators=["Add"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"shape_gears": ({"y": (-1, 3, 8)},)}, "names 'y'; the inputs are image, x"),
        ({"shape_gears": ({"x": (-1, 4, 8)},)}, r"the model has \[-1, 3, -1\]"),
        ({"shape_gears": ({"x": (-1, 3, -1)},)}, "only the batch may be -1"),
        ({"batch_gears": (0, 4)}, "must be 1 or more"),
        ({"batch_gears": tuple(range(1, 200))}, "atc takes 100"),
    ],
)
def test_a_mistake_in_the_gears_stops_the_start(options, complaint):
    with pytest.raises(ServingError, match=complaint) as refusal:
        planned((-1, 3, -1), **options)

    assert refusal.value.cause is Cause.BAD_SETUP
