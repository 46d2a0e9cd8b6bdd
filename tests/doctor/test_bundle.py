import json
import os
import tarfile
import zipfile

import pytest

from npu_serving.core.errors import ServingError
from npu_serving.tools.doctor.host import HostFacts
from npu_serving.tools.doctor.report import recent_logs, scrub, write_bundle

ERROR = (
    "[ERROR] RUNTIME(812,python3):2025-03-01-10:02:11.123.456 [stream.cc:1510]812 GetError: "
    "model execute failed, retCode=0x91, shape=[8, 3, 224, 224], "
    "path /usr/local/Ascend/ascend-toolkit/latest/opp/built-in/op_impl/ai_core/tbe/kernel"
)


@pytest.fixture
def plog(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("ASCEND_PROCESS_LOG_PATH", "ASCEND_WORK_PATH"):
        monkeypatch.delenv(variable, raising=False)
    folder = tmp_path / "ascend/log/debug/plog"
    folder.mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "api_key=4242",
        "Authorization: Basic 4242",
        "sent Bearer abc4242",
        "argv: serve --api-key 4242 --port 1",
        "HF_TOKEN[4242]",
        "proxy http://me:4242@proxy:80",
        'request {"text": "4242"}',
        "payload: call me on 4242",
        "ids [101, 4242, 2003, 1037, 7099, 6251, 102, 0, 0, 0]",
        "x = 0.5 -1e-3 4242.25 1 2 3 4 5 6",
        f"blob {'QUJD' * 10}4242{'QU/D' * 10}",
        "opened with sesame4242",
    ],
)
def test_keys_and_payloads_are_removed(line):
    assert "4242" not in scrub(line, {"MY_SECRET": "sesame4242"})


def test_an_ordinary_error_is_kept_whole():
    assert scrub(ERROR, {"KEY_COUNT": "8"}) == ERROR


def test_only_the_ends_of_recent_logs_are_taken(plog, tmp_path):
    (plog / "new.log").write_text("x" * (1 << 20) + f"\n[DEBUG] data\n{ERROR}\n")
    (plog / "old.log").write_text(ERROR)
    os.utime(plog / "old.log", (0, 0))
    (plog / "tensor.bin").write_text("a dump")
    (plog / "link.log").symlink_to(plog / "tensor.bin")
    os.mkfifo(plog / "pipe.log")

    assert recent_logs() == {str(plog / "new.log"): [ERROR]}


def test_a_bundle_holds_the_logs_and_no_secret(plog, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_API_KEY", "sesame4242")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1")
    (plog / "plog-1.log").write_text(f"{ERROR}\n[INFO] sesame4242\n")

    write_bundle(tmp_path / "report", HostFacts(), {"format": 1})

    text = (tmp_path / "report").read_text()
    assert "sesame4242" not in text
    assert json.loads(text)["logs"] == {str(plog / "plog-1.log"): [ERROR, "[INFO] [removed]"]}
    assert json.loads(text)["environment"]["ASCEND_RT_VISIBLE_DEVICES"] == "0,1"
    assert (tmp_path / "report").stat().st_mode & 0o077 == 0


def test_a_bundle_is_the_archive_that_its_name_says(plog, tmp_path):
    for name in ("a.ZIP", "a.tar.gz"):
        write_bundle(tmp_path / name, HostFacts(), {"format": 1})

    with (
        zipfile.ZipFile(tmp_path / "a.ZIP") as zipped,
        tarfile.open(tmp_path / name, "r:gz") as tar,
    ):
        assert json.load(zipped.open("npu-serving-doctor.json"))["format"] == 1
        assert json.load(tar.extractfile("npu-serving-doctor.json"))["format"] == 1


def test_a_bundle_that_cannot_be_written_is_named(plog, tmp_path):
    with pytest.raises(ServingError, match=r"cannot write .*gone/report"):
        write_bundle(tmp_path / "gone/report", HostFacts(), {})
