import numpy as np

from npu_serving.compiler.gears import Gears, Padding

BATCHES = Gears(tuple({"x": (rows, 13)} for rows in (1, 4, 8)), batched=("x",))
TEXT = Gears(
    tuple({"ids": (rows, n), "mask": (rows, n)} for rows in (1, 4) for n in (32, 64)),
    batched=("ids", "mask"),
    padding=Padding(groups=((("ids", 1), ("mask", 1)),), crops=((("tokens", 1), ("ids", 1)),)),
)
IMAGES = Gears(({"x": (1, 3, 32, 32)}, {"x": (1, 3, 64, 64)}), batched=("x",))


def chosen(gears, **shapes):
    index = gears.choose(shapes)
    return None if index is None else gears.shapes[index]


def test_a_batch_runs_in_the_smallest_gear_that_holds_it():
    rows = [chosen(BATCHES, x=(n, 13))["x"][0] for n in range(1, 9)]

    assert rows == [1, 4, 4, 4, 8, 8, 8, 8]


def test_rows_that_may_affect_each_other_are_never_padded():
    assert BATCHES.why_not({"x": (4, 13)}, pad_rows=False) is None
    assert "rows cannot be padded" in BATCHES.why_not({"x": (3, 13)}, pad_rows=False)


def test_an_axis_is_padded_only_with_a_proof():
    assert chosen(TEXT, ids=(2, 33), mask=(2, 33))["ids"] == (4, 64)
    assert chosen(IMAGES, x=(1, 3, 33, 33)) is None


def test_padding_hides_no_mismatch_between_inputs():
    assert chosen(TEXT, ids=(1, 20), mask=(1, 21)) is None
    assert chosen(TEXT, ids=(2, 32), mask=(3, 32)) is None
    assert chosen(TEXT, ids=(1, 32, 1), mask=(1, 32)) is None


def test_results_lose_the_rows_and_steps_that_padding_added():
    shapes = {"ids": (3, 40), "mask": (3, 40)}
    outputs = {"tokens": np.ones((4, 64, 64)), "pooled": np.ones((4, 64))}

    results = TEXT.cropped(outputs, shapes, TEXT.choose(shapes))

    assert (results["tokens"].shape, results["pooled"].shape) == ((3, 40, 64), (3, 64))


def test_a_refusal_gives_the_shape_and_lists_the_gears():
    assert TEXT.why_not({"ids": (1, 65), "mask": (1, 65)}, pad_rows=True) == (
        "ids:1,65;mask:1,65 fits no gear; the card has batch gears 1,4 of "
        "ids:-1,32;mask:-1,32 or ids:-1,64;mask:-1,64"
    )


def test_the_advice_is_the_flag_that_would_cover_the_shape():
    assert BATCHES.gear_for({"x": (12, 13)}) == "--batch_gears 1,4,8,12"
    assert IMAGES.gear_for({"x": (1, 3, 96, 48)}) == "--shape_gears 'x:-1,3,96,48'"


def test_the_example_is_the_cheapest_gear():
    assert (TEXT.example, TEXT.max_rows) == ({"ids": (1, 32), "mask": (1, 32)}, 4)
