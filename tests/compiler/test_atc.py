"""What we make of atc's words. The error forms follow Huawei's ATC manual."""

import pytest

from npu_serving.cann.toolkit import Toolkit
from npu_serving.compiler.atc import AtcError, run_atc, scratch_folder


def failure(tmp_path, script):
    atc = tmp_path / "atc"
    atc.write_text(f"#!/bin/sh\n{script}\n")
    atc.chmod(0o755)
    with pytest.raises(AtcError) as refusal:
        run_atc(
            Toolkit(tmp_path, "8.1", atc), tmp_path / "m.onnx", "Ascend310", [], tmp_path / "log"
        )
    return refusal.value


def test_a_failure_is_one_line_with_the_telling_code_the_operator_and_the_log(tmp_path):
    output = """ATC run failed, Please check the detail log
E19999: Inner Error!
EZ3003: [PID: 7] 2025-01-02-03:04:05.678.901 No engine for op [g_0], optype [Lgamma].
        Possible Cause: ..."""

    error = failure(tmp_path, f"echo '{output}'; exit 255")

    assert str(error) == (
        "atc gave EZ3003 at operator Lgamma: No engine for op [g_0], optype [Lgamma]; "
        f"the log is {tmp_path / 'log'}"
    )
    assert output in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("script", "words", "is_final"),
    [
        ("echo 'EC0010: Failed to import decorator.'; exit 255", "npu-serving doctor", True),
        ("echo 'libascend_hal.so: cannot open' >&2; exit 127", "libascend_hal.so", True),
        ("kill -9 $$", "was killed by SIGKILL", False),
        ("echo ATC run success", "wrote no .om", False),
    ],
)
def test_other_shapes_are_tried_only_where_they_could_help(tmp_path, script, words, is_final):
    error = failure(tmp_path, script)

    assert words in str(error)
    assert error.is_final == is_final


@pytest.mark.parametrize("name", ["models.om", "my models", "模型"])
def test_atc_never_works_in_a_folder_whose_path_it_would_garble(tmp_path, name):
    (tmp_path / name).mkdir()

    with scratch_folder(tmp_path / name) as scratch:
        assert name not in str(scratch)

    assert not scratch.exists()
