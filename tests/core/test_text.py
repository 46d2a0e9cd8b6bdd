import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.core.errors import ServingError
from npu_serving.core.text import read_lines, read_text
from npu_serving.formats import prototxt
from npu_serving.formats.triton import reading
from npu_serving.settings.config_file import read_settings


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "file"

    def save(text, encoding="utf-8"):
        file.write_bytes(text.encode(encoding))
        return file

    return save


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gb18030"]
)
@pytest.mark.parametrize("text", ["猫\n狗\n鸟\n", "合格\n缺陷\n", "0 行人\n1 汽车", "cat\ndog\n"])
def test_a_short_file_opens_in_each_encoding(saved, text, encoding):
    assert read_text(saved(text, encoding)) == text


@pytest.mark.parametrize("text", ["Hütte\nBrücke\n", "crème\npêche\n", "niño\naño", "café\n"])
def test_western_accents_do_not_turn_into_chinese(saved, text):
    assert read_text(saved(text, "cp1252")) == text


def test_a_bom_in_gb18030_is_not_text(saved):
    assert read_text(saved("\ufeff合格\n缺陷\n", "gb18030")) == "合格\n缺陷\n"


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["", "OTTO", "GIF89a", "+AGE-", "~{", "# coding: gbk\n", "x" * 250_000]),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
)
def test_utf_8_is_never_misread(saved, start, rest):
    assert read_text(saved(start + rest)) == start + rest


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0", b"\x08\x01\0\0\0\x12", b"\xff\xfea"])
def test_a_binary_file_is_refused(saved, data):
    with pytest.raises(ServingError, match="is not text"):
        read_text(saved(data.decode("latin-1"), "latin-1"))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_lines_end_only_at_line_ends(saved, end):
    lines = ["a\u2028b", "", "c\x85\x0cd"]

    assert read_lines(saved(end.join(lines) + end)) == lines


@pytest.mark.parametrize(
    ("read", "text", "name"),
    [
        (prototxt.read_config, 'fetch_var {\n alias_name\uff1a"y"\n}', "fullwidth colon"),
        (prototxt.read_config, "feed_var { name: \u201cx\u201d }", "left double quotation mark"),
        (reading.read_config, 'backend\uff1a"python"', "fullwidth colon"),
        (reading.read_config, "input { dims: [3\uff0c224] }", "fullwidth comma"),
        (reading.read_config, "input { dims: [\u22121] }", "minus sign"),
        (read_settings, "gpu_ids: 0\uff0c1", "fullwidth comma"),
        (read_settings, "model_name: \u201cshop\u201d", "left double quotation mark"),
        (read_settings, "batch_gears: [1, 8\u3011\nport: 1", "right black lenticular bracket"),
    ],
)
def test_a_character_that_only_looks_like_ascii_is_named(saved, read, text, name):
    with pytest.raises(ServingError, match=f"retype the {name} in ASCII"):
        read(saved(text))


def test_one_in_a_string_or_a_comment_is_not_blamed(saved):
    with pytest.raises(ServingError) as refusal:
        reading.read_config(saved('name: "甲\uff0c乙" size: 1 # 注\uff1a'))

    assert '"size"' in refusal.value.message and "retype" not in refusal.value.message


def test_a_tab_in_yaml_is_named(saved):
    with pytest.raises(ServingError, match=r"line 2: .*spaces here, and no tabs"):
        read_settings(saved("model:\n\t- m"))


def test_yaml_does_not_change_a_word_or_a_folders_name(saved):
    given = read_settings(saved("accuracy_guard: off\nmodel: 1.10\nrequest_timeout: 2.50"))

    assert (given["accuracy_guard"], given["request_timeout"]) == ("off", 2.5)
    assert [each.name for each in given["model"]] == ["1.10"]
