import logging
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from npu_serving.core.log_handlers import Rotation, SharedFile

FORKING_WRITERS = """
import logging, os, pathlib, sys
from npu_serving.core.log_handlers import Rotation, SharedFile
file = SharedFile(pathlib.Path(sys.argv[1]), Rotation(8000, 100))
file.handle(logging.makeLogRecord({"msg": "opened before the fork"}))
for writer in range(4):
    if not os.fork():
        for number in range(2000):
            file.handle(logging.makeLogRecord({"msg": f"writer {writer} line {number}"}))
        os._exit(0)
sys.exit(max(os.wait()[1] for _ in range(4)))
"""
A_DISK_THAT_FILLS = """
import logging, pathlib, resource, sys
from npu_serving.core.log_handlers import Rotation, SharedFile
file = SharedFile(pathlib.Path(sys.argv[1]), Rotation())
most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
for room, text in [(9, "first"), (9, "second"), (9, "third"), (most, "fourth")]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))
    file.handle(logging.makeLogRecord({"msg": text}))
"""


def write(file, *texts):
    for text in texts:
        file.handle(logging.makeLogRecord({"msg": text}))


def python(source, *arguments, **options):
    options = {"stderr": subprocess.PIPE, **options}
    command = [sys.executable, "-B", "-c", source, *arguments]
    return subprocess.run(command, text=True, check=True, timeout=60, **options).stderr


def test_a_full_file_moves_down_the_backups_and_the_oldest_goes(tmp_path):
    with closing(SharedFile(tmp_path / "new" / "log", Rotation(4, backups=2))) as file:
        write(file, *"abcdefg")

    kept = {path.name: path.read_text() for path in (tmp_path / "new").iterdir()}
    assert kept == {"log": "g\n", "log.1": "e\nf\n", "log.2": "c\nd\n"}


def test_processes_that_share_a_file_lose_and_garble_nothing(tmp_path):
    assert python(FORKING_WRITERS, tmp_path / "log") == ""

    files = [path.read_text() for path in tmp_path.iterdir()]
    expected = [f"writer {writer} line {number}" for writer in range(4) for number in range(2000)]
    assert sorted("".join(files).splitlines()) == sorted(["opened before the fork", *expected])
    assert len(files) > 2
    assert sum(len(text) < 7900 for text in files) <= 1, "a file was rotated before it was full"


def test_a_file_that_another_program_moves_away_is_begun_again(tmp_path):
    with closing(SharedFile(tmp_path / "log", Rotation())) as file:
        write(file, "old")
        (tmp_path / "log").rename(tmp_path / "moved")
        write(file, "new")

    assert (tmp_path / "log").read_text() == "new\n"


def test_a_link_is_never_rotated(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with closing(SharedFile(tmp_path / "link", Rotation(2))) as file:
        write(file, "a", "b")

    assert (tmp_path / "target").read_text() == "a\nb\n"


def test_a_file_with_no_room_is_told_of_once_and_taken_up_again(tmp_path):
    message, *records = python(A_DISK_THAT_FILLS, tmp_path / "log").splitlines()

    assert message.startswith(f"cannot write the log {tmp_path}/log: File too large")
    assert records == ["second", "third"]
    assert (tmp_path / "log").read_text() == "first\nsec\nfourth\n"


def test_a_full_standard_error_fails_neither_a_record_nor_the_exit():
    source = "import logging, npu_serving.core.logs as logs; logs.log_to_stderr(); "
    with Path("/dev/full").open("w") as full:
        python(source + "logging.getLogger('npu_serving').info('lost')", stderr=full)
