import numpy as np
import pytest
from PIL import ExifTags, Image

from examples.resnet50.client import preprocess, read_labels, report, sample_photograph
from npu_serving.core.errors import ServingError
from tests.support.real_models import client_folder, paddle_reference, resnet_model


@pytest.mark.slow
def test_the_coffee_photograph_is_an_espresso_in_any_row_of_a_batch():
    coffee = preprocess(sample_photograph())
    feed = {"image": np.stack([np.zeros_like(coffee), coffee])}

    score = paddle_reference(resnet_model(), [feed])[0]["score"][1]

    # From transformers' ResNetForImageClassification on the same array.
    assert np.argsort(-score)[:5].tolist() == [967, 968, 883, 925, 868]
    np.testing.assert_allclose(np.log(score[[968, 883]]), [-13.283, -13.715], atol=0.05)
    lines = report(score, read_labels(client_folder(resnet_model()))).splitlines()
    assert lines[0] == "100.0%  espresso (class 967)"


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_a_photograph_in_any_colour_mode_becomes_three_channels(mode, tmp_path):
    Image.new(mode, (31, 500)).save(tmp_path / "photograph.tiff")

    image = preprocess(tmp_path / "photograph.tiff")

    assert (image.shape, image.dtype) == ((3, 224, 224), np.float32)


def test_a_photograph_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(sample_photograph()) as upright:
        upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)

    assert np.array_equal(preprocess(tmp_path / "sideways.png"), preprocess(sample_photograph()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_labels_are_read_as_editors_save_them(encoding, tmp_path):
    labels = ["浓缩咖啡", "虎斑猫", "金毛寻回犬"]
    (tmp_path / "labels.txt").write_bytes("\r\n".join([*labels, ""]).encode(encoding))

    assert read_labels(tmp_path) == labels


def test_a_file_that_is_no_photograph_is_refused_by_name(tmp_path):
    (tmp_path / "notes.jpg").write_text("not a photograph")

    with pytest.raises(ServingError, match=r"cannot read .*notes\.jpg"):
        preprocess(tmp_path / "notes.jpg")
