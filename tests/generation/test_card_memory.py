"""What a language model takes of an emulated card's memory, and what it says when that is short."""

import re

import pytest

from tests.generation.cards import cut, on
from tests.support.emulator import Emulator
from tests.support.language import tiny
from tests.support.server import failed_start

pytestmark = pytest.mark.slow

STREAMS = ("--max_context", 300, "--max_streams", 64)


@pytest.mark.parametrize(
    ("cards", "sizes", "cann"),
    [
        ("310P:0", (), "8.1.RC1"),
        ("310P-duo:0,1", cut(2, 1), "8.1.RC1"),
        ("310P-duo:0,1", cut(2, 1), "6.3.RC2"),
    ],
)
def test_the_estimate_is_what_the_model_really_takes(tmp_path, monkeypatch, cards, sizes, cann):
    monkeypatch.setenv("HCCL_BUFFSIZE", "5")
    roomy = Emulator(tmp_path / "roomy", cards, cann=cann)
    with on(roomy, tiny(), *STREAMS, *sizes):
        used_mb = roomy.memory_used(0) / 2**20
    small = Emulator(tmp_path / "small", cards, memory_mb=int(used_mb) - 3, cann=cann)
    flags = ("--model", tiny(), "--use_ascend_cl", *STREAMS, "--cache_dir", tmp_path / "cache")

    error = failed_start(*flags, *sizes, "--no_fallback", prefix=small.prefix)

    needed_mb = int(re.search(r"needs (\d+) MB on each device", error)[1])
    assert needed_mb == pytest.approx(used_mb, abs=2)
    assert "for working memory" in error and small.loads() == 0
