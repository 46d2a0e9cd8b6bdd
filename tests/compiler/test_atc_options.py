from pathlib import Path

import pytest

from npu_serving.compiler import atc_options
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import EngineOptions


def test_an_option_may_be_written_in_any_way_that_atc_takes():
    words = ["--log=error", "--op_debug_level", "0", "--out_nodes a:0;b:0", "--help"]

    assert atc_options.flag_words(atc_options.parse_flags(words)) == [
        "--log=error",
        "--op_debug_level=0",
        "--out_nodes=a:0;b:0",
        "--help",
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"atc_options": ("log=error",)}, "write each as --name=value"),
        ({"atc_options": ("--output=/tmp/x",)}, "may not have --output"),
        ({"aipp_config": Path("absent.cfg")}, "absent.cfg"),
    ],
)
def test_a_bad_option_is_refused_before_any_compile(options, complaint):
    with pytest.raises(ServingError, match=complaint) as refusal:
        atc_options.user_flags(EngineOptions(**options))

    assert refusal.value.cause is Cause.BAD_SETUP


@pytest.mark.parametrize(
    ("asked", "given", "expected"),
    [
        (None, {}, "fp16"),
        ("fp32", {}, "fp32"),
        (None, {"precision_mode_v2": "origin"}, "fp32"),
        ("fp32", {"precision_mode": "allow_mix_precision"}, "fp16"),
    ],
)
def test_fp16_is_the_default_and_what_the_user_gives_wins(asked, given, expected):
    flags = given | atc_options.precision_flags(asked, given)

    assert len(flags) == 1
    assert atc_options.precision_of(flags, operators=["Conv"]) == expected


def test_a_precision_that_the_card_cannot_give_is_a_warning(caplog):

    atc_options.log_precision("m", "int8", "fp16", "fp16", "Ascend310P3")

    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "not int8: atc does not quantise" in caplog.text


def test_a_file_counts_in_the_cache_key_by_its_bytes(tmp_path):
    def key(name, text):
        (tmp_path / name).write_text(text)
        return atc_options.fingerprint({"insert_op_conf": str(tmp_path / name)})

    assert key("a.cfg", "one") == key("b.cfg", "one") != key("a.cfg", "two")


def test_an_aipp_file_from_windows_reaches_atc_as_plain_text(tmp_path):
    (tmp_path / "my aipp.cfg").write_bytes(b"\xef\xbb\xbfaipp_op {\r\n}\r\n")

    flags = atc_options.staged({"insert_op_conf": str(tmp_path / "my aipp.cfg")}, tmp_path)

    assert Path(flags["insert_op_conf"]).read_bytes() == b"aipp_op {\n}\n"
