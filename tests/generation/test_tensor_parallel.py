"""Cards that share a layer: when they sum with HCCL, and what happens when one fails."""

import re

import pytest

from npu_serving.core.device import Device
from npu_serving.devices.card import Card
from npu_serving.generation.hccl_rules import why_no_hccl
from tests.generation.cards import complete, cut, on
from tests.support.emulator import Emulator
from tests.support.language import client_of, tiny
from tests.support.paths import ROOT

ONE_RANK_FAILS = """
import sys
from contextlib import closing
from npu_serving.core.errors import ServingError
from npu_serving.generation.loader import DecoderLoader
from npu_serving.generation.options import *
from npu_serving.generation.worker.jobs import StepRow
from tests.support.emulator import Emulator

model, cache, host, cards, stage = sys.argv[1:]
language = LanguageOptions(tensor_model_parallel_size=2, max_context=300, max_streams=4)
plan = LanguagePlan("m", Path(model), language, EngineOptions(Path(cache)), Placement(use_npu=True))
with closing(DecoderLoader(plan).prepare("npu").open()) as decoder:
    decoder.start([StepRow(0, [1], 0, None)]).result()
    Emulator(host, cards).fail(1, 507011, at=stage, times=1)
    steps = [decoder.start([StepRow(slot, [1], 0, None)]) for slot in (1, 2)]
    print(steps[0].exception())
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def answers(server):
    with client_of(server) as client:
        return complete(client, 4).usage.completion_tokens == 4


@pytest.mark.slow
def test_a_duo_joins_before_it_takes_memory_with_small_buffers_on_loopback(tmp_path, cache):
    emulator = Emulator(tmp_path / "host", "310P-duo:0,1", memory_mb=100)

    with on(emulator, tiny(), *cut(2, 1), cache=cache) as server:
        assert answers(server) and "through the host" not in server.log

    assert emulator.all_reduces(0) == emulator.all_reduces(1) > 0
    assert (emulator.hccl_interfaces(), emulator.report()) == (["lo"], [])


@pytest.mark.slow
def test_the_users_own_hccl_settings_win(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("HCCL_SOCKET_IFNAME", "=eth7")
    monkeypatch.setenv("HCCL_BUFFSIZE", "300")
    emulator = Emulator(tmp_path / "host", "310P-duo:0,1")

    with on(emulator, tiny(), *cut(2, 1), cache=cache):
        assert emulator.memory_used(0) > 600 << 20

    assert emulator.hccl_interfaces() == ["=eth7"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cards", "reason"), [("310P:0,1", "only the Atlas 300I Duo"), ("910:3,4", "within 0 to 3")]
)
def test_cards_that_hccl_does_not_support_never_start_it(tmp_path, cache, cards, reason):
    emulator = Emulator(tmp_path / "host", cards)

    with on(emulator, tiny(), *cut(2, 1), cache=cache) as server:
        assert answers(server) and re.search(f"through the host.*{reason}", server.log)

    assert emulator.hccl_interfaces() == []


@pytest.mark.slow
def test_a_second_process_on_a_card_sums_through_the_host_and_does_not_wait(tmp_path, cache):
    emulator = Emulator(tmp_path / "host", "310P-duo:0,1,2")

    with (
        on(emulator, tiny(), *cut(2, 1), "--npu_ids", "0,1", cache=cache),
        on(emulator, tiny(), *cut(2, 1), "--npu_ids", "1,2", cache=cache) as second,
    ):
        assert answers(second) and "another process uses HCCL on npu:1" in second.log

    assert len(emulator.hccl_interfaces()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "error"), [("execute", "507011"), ("reduce", "HcclAllReduce")])
def test_a_rank_that_fails_wakes_the_other_and_both_cards_are_released(
    tmp_path, cache, stage, error
):
    emulator = Emulator(tmp_path / "host", cards := "310P-duo:0,1")
    arguments = tiny(), cache, emulator.folder, cards, stage

    done = emulator.python(ONE_RANK_FAILS, *arguments, cwd=ROOT, timeout=100)

    assert (done.returncode, emulator.report()) == (0, []), done.stderr
    assert error in done.stdout and emulator.all_reduces() > 0


@pytest.mark.parametrize(
    ("chip", "name", "ids", "is_supported"),
    [
        ("910B3", "910B3", [1, 4, 6], True),
        ("910_9382", "Ascend910", [3, 4], True),
        ("910B3", "910B3vir10", [0, 1], False),
        ("910B", "910B", [3, 4], False),
        ("910A", "910A", [4, 5, 6], False),
        ("910A", "910A", [4, 5, 6, 7], True),
        ("910A", "910A", range(8), True),
        ("310", "310", [0, 1], False),
        ("310P3", None, [0, 1], True),
    ],
)
def test_which_cards_hccl_joins(chip, name, ids, is_supported):
    devices = [Device("npu", number, chip=f"Ascend{chip}") for number in ids]

    reason = why_no_hccl(devices, [Card(number, name=name) for number in ids])

    assert (reason is None) == is_supported
