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

PROFILE = (
    "PROFILE\tpid:7\tcall_0#DAG_0:0 prepack_0#@G_0:1 prepack_0#@G_1:2 prep#[a_b|0]_0:1000 "
    "prep#[a_b|0]_1:4000 midp#[a_b|0]_0:4000 midp#[a_b|0]_1:9000 prep#[c|0]_0:9000 "
    "prep#[c|0]_1:9700 postpack_0#@G_0:9800 postpack_0#@G_1:9900 call_0#DAG_1:9999 \n"
)
FILES = {
    "vocab.txt": "\n".join(WORDS.split()) + "\n",
    "ppocr_keys_v1.txt": "a\n好\nc\nd\n",
    "lac_dict/word.dic": "0\t我\n1\tA\n2\t北\n3\t \n7\tOOV\nno tab\n",
    "lac_dict/tag.dic": "0\tn-B\n1\tn-I\n2\tO\n",
    "lac_dict/q2b.dic": "\uff21\tA\n",
    "senta_vocab.txt": "北京\t2\n\t1\n我\t0\n",
    "profile.log": f"another line\n{PROFILE}",
    "cards.yml": "a_b: {midp: '0,1'}",
}


def write_video(path):
    """70 frames that all differ, in a format with no loss."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"FFV1"), 10, (56, 40))
    for frame in np.random.default_rng(0).integers(0, 256, (70, 40, 56, 3), np.uint8):
        writer.write(frame)
    writer.release()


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
    (tmp_path / "lac_dict").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    write_video(tmp_path / "video.avi")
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


@pytest.mark.parametrize(
    ("reader", "file"), [("LACReader", "lac_dict/word.dic"), ("SentaReader", "senta_vocab.txt")]
)
def test_a_dictionary_is_asked_for_and_not_downloaded(tmp_path, monkeypatch, reader, file):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(FileNotFoundError, match=f"downloads nothing: supply {tmp_path / file}"):
        getattr(readers, reader)()


def test_lac_joins_untagged_characters_and_skips_the_spaces_that_it_stripped(tmp_path):
    for name in ("word.dic", "tag.dic", "q2b.dic"):
        (tmp_path / name).write_text(FILES[f"lac_dict/{name}"])

    words = readers.LACReader(tmp_path).parse_result(" 北京!?我\n", [[0], [1], [2], [2], [0]])

    assert words == ["北京", "!?", "我"]


def test_lacs_tags_may_share_a_number_as_in_its_own_package(tmp_path):
    for name in ("word.dic", "tag.dic", "q2b.dic"):
        (tmp_path / name).write_text(FILES[f"lac_dict/{name}"] + "0\tPER-B\n")

    assert readers.LACReader(tmp_path).label_to_ids(["n-B", "PER-B"]) == [0, 0]


def test_only_a_file_with_frames_is_a_video(tmp_path):
    (tmp_path / "empty.mp4").write_text("no video")

    with pytest.raises(ValueError, match="has no frames"):
        readers.VideoDecoder()({"filename": tmp_path / "empty.mp4"})
    with pytest.raises(FileNotFoundError, match="no video at"):
        readers.VideoDecoder()({"filename": "http://127.0.0.1:9/a.mp4"})
