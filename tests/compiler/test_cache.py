import shutil
import subprocess
import sys

import pytest

from npu_serving.compiler.cache import cached, digest, discard, entries, find
from npu_serving.core.spec import Format, ModelFiles

KEY = {"model": "abc", "gears": (1, 2)}
MAKER = """
import os, pathlib, sys, time
from npu_serving.compiler.cache import cached

def make(folder):
    (folder / "result").write_text("made")
    print("making", flush=True)
    os.kill(os.getpid(), 9) if sys.argv[2] == "die" else time.sleep(0.5)

cached(pathlib.Path(sys.argv[1]), "kind", {"by": "child"}, make)
"""


def write(folder):
    (folder / "result").write_text("made")


def never(folder):
    pytest.fail("the entry was made again")


def start_maker(cache, fate):
    return subprocess.Popen([sys.executable, "-c", MAKER, cache, fate], stdout=subprocess.PIPE)


def test_an_entry_is_made_once_whatever_the_order_of_its_key(tmp_path):
    folder = cached(tmp_path, "kind", KEY, write)

    assert cached(tmp_path, "kind", dict(reversed(KEY.items())), never) == folder
    assert (folder / "result").read_text() == "made"
    assert find(tmp_path, "kind", {"model": "other"}) is None


def test_a_listed_key_finds_its_entry(tmp_path):
    folder = cached(tmp_path, "kind", KEY, write)

    [(key, listed)] = entries(tmp_path, "kind")
    assert key == {"model": "abc", "gears": [1, 2]}
    assert find(tmp_path, "kind", key) == listed == folder


@pytest.mark.parametrize(
    ("name", "damage"),
    [("result", "mode"), ("result", ""), ("manifest.json", "{"), ("manifest.json", "[]")],
)
def test_a_damaged_entry_is_made_again(tmp_path, name, damage):
    (cached(tmp_path, "kind", KEY, write) / name).write_text(damage)

    assert find(tmp_path, "kind", KEY) is None
    assert (cached(tmp_path, "kind", KEY, write) / "result").read_text() == "made"


def test_a_discarded_entry_is_gone(tmp_path):
    discard(cached(tmp_path, "kind", KEY, write))

    assert entries(tmp_path, "kind") == []


def test_a_failed_make_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cached(tmp_path, "kind", KEY, lambda folder: write(folder) or 1 / 0)

    assert list((tmp_path / "kind").iterdir()) == []


def test_what_a_killed_process_left_is_gone_after_the_next_run(tmp_path):
    start_maker(tmp_path, "die").communicate()
    assert len(list((tmp_path / "kind").iterdir())) == 1

    folder = cached(tmp_path, "kind", KEY, write)

    assert list((tmp_path / "kind").iterdir()) == [folder]


def test_two_processes_make_an_entry_once(tmp_path):
    makers = [start_maker(tmp_path, "live") for _ in range(2)]

    assert sorted(maker.communicate()[0] for maker in makers) == [b"", b"making\n"]
    assert [maker.returncode for maker in makers] == [0, 0]


def test_a_cache_that_cannot_be_written_serves_hits_and_warns_on_a_miss(tmp_path, caplog):
    hit = cached(tmp_path, "kind", KEY, write)
    # File modes do not stop root, so put a file where the cache needs a folder.
    shutil.rmtree(tmp_path / "locks")
    (tmp_path / "locks").touch()

    assert cached(tmp_path, "kind", KEY, never) == hit
    assert not caplog.text
    miss = cached(tmp_path, "kind", {"model": "new"}, write)
    assert not miss.is_relative_to(tmp_path)
    assert cached(tmp_path, "kind", {"model": "new"}, never) == miss
    assert caplog.text.count("--cache_dir") == 1


def test_the_digest_follows_the_bytes_and_not_the_names(tmp_path):
    for name in "abw":
        (tmp_path / name).write_text("same")
    first, second = (ModelFiles(Format.PADDLE, tmp_path / n, (tmp_path / "w",)) for n in "ab")
    before = digest(first)

    assert digest(second) == before
    (tmp_path / "w").write_text("retrained")
    assert digest(first) != before
