import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from examples.resnet50.client import sample_photograph
from npu_serving import readers
from tests.support.pipelines import RUN
from tests.support.stock import stock_server_environment

READINGS = Path(__file__).with_name("readings.py")
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] hello world ##s , ! 你 好 un ##known"


def text_map():
    """Level, slanted, upright, faint, tiny and overhanging lines, and two side by side."""
    probabilities = np.zeros((320, 450), np.float32)
    for centre, size, angle, value in [
        ((100, 30), (150, 12), 0, 0.9),
        ((330, 27), (120, 12), 0, 0.9),
        ((200, 110), (200, 14), 12, 0.8),
        ((420, 200), (12, 120), 0, 0.9),
        ((100, 200), (100, 14), 0, 0.45),
        ((250, 220), (2, 2), 0, 0.9),
        ((40, 314), (100, 14), -3, 0.9),
    ]:
        corners = cv2.boxPoints((centre, size, angle)).astype(np.int32)
        cv2.fillPoly(probabilities, [corners], value)
    return probabilities[np.newaxis, np.newaxis]


@pytest.mark.slow
def test_the_readers_give_what_the_stock_ones_give(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS.split()) + "\n")
    (tmp_path / "ppocr_keys_v1.txt").write_text("a\n好\nc\nd\n")
    np.save(tmp_path / "map.npy", text_map())
    arguments = [sample_photograph(), tmp_path]

    done = stock_server_environment().run(READINGS, *arguments)
    assert done.returncode == 0, done.stderr
    stock = dict(np.load(tmp_path / "results.npz"))
    subprocess.run([*RUN, READINGS, *arguments], check=True)
    ours = dict(np.load(tmp_path / "results.npz"))

    assert ours.keys() == stock.keys() and len(stock["sorted"]) == 5
    for name, expected in stock.items():
        if name.startswith(("line", "fitted")):
            # OpenCV's releases interpolate a slanted crop differently, by 2 levels in 255.
            margin = 2 if name.startswith("line") else 2 / 127
            np.testing.assert_allclose(ours[name] * 1.0, expected * 1.0, 0, margin, strict=True)
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(ours[name], expected, 0, 1e-6, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(ours[name], expected, name, strict=True)


@pytest.mark.parametrize("text", ["", "bm90IGFuIGltYWdl", "a", "图"])
def test_what_is_no_image_raises_and_says_so(text):
    with pytest.raises(ValueError, match="expected an image"):
        readers.Base64ToImage()(text)


def test_an_address_cannot_name_a_file():
    with pytest.raises(ValueError, match="http"):
        readers.URL2Image()(sample_photograph().as_uri())
