import os
import subprocess
import sys
from contextlib import closing

from npu_serving.compiler.cache import cached, find
from npu_serving.compiler.cache_limit import trim
from npu_serving.core.cache_holds import Holds, hold_folder
from npu_serving.core.snapshot import Snapshot

SIZE = 100_000
HOLDER = """
import pathlib, sys
from npu_serving.compiler.cache import find
print(find(pathlib.Path(sys.argv[1]), "om", {"model": "held"}), flush=True)
input()
"""


def room_for(entries):
    return entries * SIZE + SIZE // 2


def fill(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(SIZE))
    return file


def stored(cache, name, last_used=0, kind="om"):
    with closing(Holds()) as holds, holds.collecting():
        entry = cached(cache, kind, {"model": name}, lambda folder: fill(folder / "file"))
    os.utime(entry, (last_used, last_used))
    return entry


def test_the_entries_that_went_unused_for_longest_go_first(tmp_path):
    entries = [stored(tmp_path, name, last_used=at) for at, name in enumerate("abcd")]
    with closing(Holds()) as holds, holds.collecting():
        find(tmp_path, "om", {"model": "a"})

    assert trim(tmp_path, room_for(2)) <= room_for(2)

    assert [entry.exists() for entry in entries] == [True, False, False, True]


def test_an_entry_stays_while_another_process_holds_it_and_no_longer(tmp_path):
    held, newer = stored(tmp_path, "held"), stored(tmp_path, "newer", last_used=4e9)
    command = [sys.executable, "-c", HOLDER, tmp_path]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().decode() == f"{held}\n"
        assert trim(tmp_path, 1) > SIZE
        assert (held.exists(), newer.exists()) == (True, False)
        holder.kill()

    assert trim(tmp_path, 1) == 0


def test_what_other_programs_fill_counts_and_goes_unless_it_is_in_use(tmp_path):
    stored(tmp_path, "model")
    places = ["operators/8.0/k.o", f"tensorrt/{'a' * 32}-1/e", f"sealed/{'a' * 32}.sealed"]
    files = [fill(tmp_path / place) for place in [*places, "logs/atc-1.log"]]

    with closing(Holds()) as holds, holds.collecting():
        hold_folder(tmp_path / "operators/8.0")
        assert trim(tmp_path, 1) == SIZE
    assert [file.exists() for file in files] == [True, False, False, False]
    assert trim(tmp_path, 1) == 0


def test_a_loaded_models_copy_counts_and_stays_but_a_killed_servers_goes(tmp_path):
    cache, model = tmp_path / "cache", fill(tmp_path / "model" / "file")
    entry = stored(cache, "model")

    with closing(Snapshot([model], cache)) as snapshot:
        left = fill(cache / "loaded/npu_serving-loaded-x/file")
        assert trim(cache, room_for(1)) == SIZE
        assert snapshot.path_of(model).exists()
    assert (entry.exists(), left.exists()) == (False, False)


def test_the_installed_converter_and_the_users_own_files_stay(tmp_path):
    own = [fill(tmp_path / place) for place in ("notes", f"runs/{'a' * 32}/x", "logs/my.log")]
    converter = stored(tmp_path, "paddle2onnx", kind="converter")

    trim(tmp_path, 1)

    assert all(path.exists() for path in (*own, converter))
