import pytest

from npu_serving.core.errors import ServingError
from npu_serving.core.labels import read_labels


def names(folder, text, classes, **options):
    (folder / "labels.txt").write_bytes(text.encode())
    return read_labels(folder / "labels.txt", **options).names(classes)


@pytest.mark.parametrize(
    "text",
    [
        "red\ngreen\nblue",
        "\nred\ngreen\nblue\n\n\n",
        "red\n\ngreen\n\nblue\n",
        "red\r\r\ngreen\r\r\nblue\r\r\n",
        " red \ngreen\t\nblue\n  \n",
        "__background__\nred\ngreen\nblue\n",
        "red\ngreen\nblue\nBackground\n",
    ],
)
def test_lines_that_name_no_class_shift_nothing(tmp_path, text):
    assert names(tmp_path, text, 3) == ["red", "green", "blue"]


@pytest.mark.parametrize("lines", [["background", "a", "b"], ["", "a", "b"], ["a", "b", " "]])
def test_every_line_counts_if_the_model_has_that_many_classes(tmp_path, lines):
    assert names(tmp_path, "\n".join(lines), 3) == lines


@pytest.mark.parametrize("may_be_partial", [False, True])
@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("name\na\nb\n", 2, "has 3 lines, but the model has 2 classes; .*'name', is a title"),
        ("a\n" * 1000 + "\n", 1001, "has 1000 lines, .* 1001 classes; .* background"),
    ],
    ids=["title", "background"],
)
def test_labels_that_may_be_shifted_are_refused(tmp_path, text, classes, message, may_be_partial):
    with pytest.raises(ServingError, match=f"labels.txt {message}"):
        names(tmp_path, text, classes, may_be_partial=may_be_partial)


def test_only_triton_may_leave_the_last_classes_unnamed(tmp_path, caplog):
    assert names(tmp_path, "a\nb\n", 5, may_be_partial=True) == ["a", "b"]
    assert "labels.txt names only 2 of 5 classes" in caplog.text
    with pytest.raises(ServingError, match="has 2 lines"):
        names(tmp_path, "a\nb\n", 5)
