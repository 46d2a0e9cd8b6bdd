"""Models whose last nodes run on the host."""

import numpy as np
import onnxruntime
import pytest

from tests.end_to_end.cards import on_cards
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.server import failed_start

pytestmark = pytest.mark.slow

FOLDED = """(float[N, 2, 4] x) => (int64[2, M] y) <int64[2] flat = {-1, 4}, float t = {200.0}>
    { twice = Add(x, x)  lines = Reshape(twice, flat)  high = Greater(lines, t)
      y = NonZero(high) }"""
POINTS = """(float[N, 4] x, float[P, 4] q) => (float[] y) <float t = {200.0}>
    { a = Add(x, x)  b = Neg(a)  c = Neg(b)  high = Greater(c, t)  found = NonZero(high)
      %s }"""
ON_THE_HOST = "y = Gather(q, found)"
ON_THE_CARD = "doubled = Add(q, q)  y = Gather(doubled, found)"
SHAPES = "--atc_options=--input_shape=x:3,4;q:5,4"
SIZED = """(float[N, 3, 16, 16] x) => (int64[4, M] y) <float t = {0.5}>
    { a = Tanh(x)  b = Neg(a)  c = Neg(b)  high = Greater(c, t)  found = NonZero(high)
      n = Size(x)  y = Add(found, n) }"""


def assert_right(server, model, feed):
    (expected,) = onnxruntime.InferenceSession(model).run(None, feed)
    assert np.array_equal(server.predict(feed)["y"], expected)


def test_padded_rows_never_reach_the_host(tmp_path):
    model = onnx_models.save(tmp_path, "folded", FOLDED)

    with on_cards(Emulator(tmp_path / "host", "310P:0"), model, "--no_fallback") as server:
        for rows in (1, 3, 5, 40):
            assert_right(server, model, {"x": onnx_models.rows(rows, 8).reshape(-1, 2, 4)})


@pytest.mark.parametrize(
    ("last", "flags"), [(ON_THE_HOST, []), (ON_THE_HOST, [SHAPES]), (ON_THE_CARD, [SHAPES])]
)
def test_an_input_may_have_a_first_axis_of_its_own(tmp_path, last, flags):
    model, emulator = (
        onnx_models.save(tmp_path, "points", POINTS % last),
        Emulator(tmp_path / "h", "310P:0"),
    )

    with on_cards(emulator, model, "--no_fallback", *flags) as server:
        assert_right(server, model, {"x": onnx_models.rows(3), "q": onnx_models.rows(5)})


def test_aipp_is_refused_for_an_image_that_the_host_reads_too(tmp_path):
    (aipp := tmp_path / "aipp.cfg").write_text(
        "aipp_op {\naipp_mode: static\ninput_format: RGB888_U8\n"
        "src_image_size_w: 16\nsrc_image_size_h: 16\n}"
    )
    flags = ("--model", onnx_models.save(tmp_path, "sized", SIZED), "--aipp_config", aipp)

    error = failed_start(
        *flags, "--use_ascend_cl", prefix=Emulator(tmp_path / "h", "310P:0").prefix
    )

    assert "AIPP changes input 'x', which the host must read" in error
