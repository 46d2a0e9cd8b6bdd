import os
import signal
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.emulator.ascend.machine import Machine
from tests.support.emulator import Emulator
from tests.support.paths import ROOT

PRELUDE = "from tests.cann.cards import *\n"
ONE_SUM = """
    def work(card, member, rank):
        data = card.put([1, 2])
        member.sum(data, data, 2, card.stream)
        card.wait()
        return card.get(data, 2).tolist()
    print(on_rings(work, [0, 1]))
"""
NEVER_COMES = """
    def work(card, member, rank):
        if rank == 0:
            data = card.put([1])
            member.sum(data, data, 1, card.stream)
            print("waiting", flush=True)
            card.wait()
    on_rings(work, [0, 1])
"""


@pytest.fixture
def emulator(tmp_path):
    return Emulator(tmp_path, "910B3:2-7")


def run(emulator, source, **variables):
    environment = {**os.environ, **variables}
    return emulator.python(PRELUDE + dedent(source), cwd=ROOT, env=environment, timeout=60)


def output(emulator, source, **variables):
    done = run(emulator, source, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_rank_gets_the_same_bits_and_keeps_its_source(emulator):
    source = """
        parts = np.random.default_rng(0).normal(size=(4, 50_001)).astype(np.float32)
        def work(card, member, rank):
            source, target = card.put(parts[rank]), card.put(parts[rank] * 0)
            member.sum(source, target, 50_001, card.stream)
            card.wait()
            assert (card.get(source, 50_001) == parts[rank]).all()
            return card.get(target, 50_001)
        sums = on_rings(work, [3, 0, 1, 2])
        assert len({each.tobytes() for each in sums}) == 1
        assert np.allclose(sums[0], parts.sum(0), atol=1e-5)
    """
    output(emulator, source)

    assert [emulator.all_reduces(card) for card in emulator.cards] == [1, 1, 1, 1, 0, 0]
    assert emulator.uploaded_bytes(2) == emulator.downloaded_bytes(2) == 2 * 4 * 50_001


def test_three_rings_queue_sums_in_place_and_do_not_mix(emulator):
    source = """
        values = iter([1, 2, 4, 8, 16, 32])
        def work(card, member, rank):
            data = card.put([value := next(values)])
            for _ in range(20):
                member.sum(data, data, 1, card.stream)
            card.wait()
            return value, card.get(data, 1)[0] / 2**19
        results = on_rings(work, [0, 1], [2, 3], [4, 5])
        for (a, of_a), (b, of_b) in zip(results[::2], results[1::2]):
            assert of_a == of_b == a + b
    """
    output(emulator, source)

    assert emulator.all_reduces() == 120


@pytest.mark.parametrize(
    ("cards", "hccl", "reason"),
    [
        ("910:0,1", False, "cannot load HCCL"),
        ("310:0,1", True, "do not support it"),
        ("310P:0,1", True, "do not support it"),
    ],
)
def test_a_host_that_cannot_sum_is_unavailable(tmp_path, cards, hccl, reason):
    source = """
        with Card(0):
            try:
                HcclGroup([0, 1])
            except ServingError as error:
                print(error.cause.name, error)
    """
    said = output(Emulator(tmp_path, cards, hccl=hccl), source)

    assert said.startswith("UNAVAILABLE") and reason in said


@pytest.mark.parametrize(
    ("mistake", "finding"),
    [
        ("member.sum(np.ones(4).ctypes.data, data, 4, card.stream)", "is not device memory"),
        ("member.sum(data, data, 5, card.stream)", "is short"),
        ("member.sum(data, data + 4, 2, card.stream)", "overlap in part"),
        ("member.sum(data, data, 1 + rank, card.stream); card.wait()", "the counts differ"),
        ("member.sum(data, data, 4, card.stream); card.get(data, 4)", "was not synchronised"),
        ("member.sum(data, data, 4, card.stream); member.close()", "an all-reduce is pending"),
        ("member.sum(data, data, 4, Card(5).stream)", "communicator belongs to another device"),
    ],
)
def test_a_mistake_is_reported(emulator, mistake, finding):
    source = f"""
        def work(card, member, rank):
            data = card.put([1, 2, 3, 4])
            {mistake}
        on_rings(work, [0, 1])
    """
    run(emulator, source)

    assert any(finding in line for line in emulator.report()), emulator.report()


def test_a_virtual_npu_cannot_join(emulator):
    Machine(emulator.folder).chip(2).name = b"910B3vir10"  # A whole 910B3 can.

    assert "do not support it" in run(emulator, ONE_SUM).stderr


def test_the_first_910_joins_only_cards_that_are_wired_together(tmp_path):
    assert "do not support it" in output(Emulator(tmp_path, "910:3,4"), ONE_SUM)


@pytest.mark.parametrize(("cards", "joins"), [("310P-duo:0,1", False), ("910B3:0,1", True)])
def test_a_duo_cannot_join_once_it_has_taken_memory(tmp_path, cards, joins):
    source = """
        with Card(0) as card:
            card.put([1])
            HcclGroup([0]).join(0).close()
    """
    done = run(Emulator(tmp_path, cards), source)

    assert (done.returncode == 0, "P2P memory" in done.stderr) == (joins, not joins)


@pytest.mark.parametrize(("setting", "megabytes"), [("", 400), ("3", 6)])
def test_a_communicator_holds_two_buffers_until_it_is_destroyed(emulator, setting, megabytes):
    source = """
        with Card(0) as card:
            before, member = card.acl.memory()[0], HcclGroup([0]).join(0)
            print(before - card.acl.memory()[0] >> 20)
            member.close()
            print(before - card.acl.memory()[0])
    """
    assert output(emulator, source, HCCL_BUFFSIZE=setting) == f"{megabytes}\n0\n"


def test_a_card_has_communicators_of_one_process_at_a_time(emulator):
    source = f"""
        import subprocess, sys
        other = [sys.executable, "-c", {PRELUDE!r} + "on_rings(lambda *_: print('joined'), [0])"]
        on_rings(lambda *_: subprocess.run(other), [0])
        subprocess.run(other)
    """
    refused, joined = output(emulator, source).splitlines()

    assert "gave 7" in refused and joined == "joined"


def test_a_forgotten_communicator_is_a_leak(emulator):
    run(emulator, "Card(0); HcclGroup([0]).join(0)")

    assert "exited with 1 communicator" in emulator.report()[0]


def test_two_ranks_on_one_card_are_refused(emulator):
    run(emulator, "on_rings(print, [0, 0])", HCCL_CONNECT_TIMEOUT="1")

    assert any("are on one device" in line for line in emulator.report())


def test_a_rank_that_cannot_join_fails_them_all(emulator):
    emulator.fail(3, 507010, at="join")

    said = output(emulator, ONE_SUM, HCCL_CONNECT_TIMEOUT="1")

    assert "0 UNAVAILABLE HcclCommInitRootInfo gave 9" in said
    assert "1 UNAVAILABLE HcclCommInitRootInfo gave 15" in said


def test_a_failed_sum_is_the_devices_fault_and_the_other_rank_times_out(emulator):
    emulator.fail(3, 507010, at="reduce")

    said = output(emulator, ONE_SUM, HCCL_EXEC_TIMEOUT="1")

    assert "1 DEVICE HcclAllReduce gave 15" in said
    assert "a rank did not come" in said
    assert emulator.all_reduces() == 0


def test_a_process_that_waits_for_a_rank_can_be_killed(emulator):
    command = [*emulator.prefix, sys.executable, "-c", PRELUDE + dedent(NEVER_COMES)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        process.terminate()

        assert process.wait(10) == -signal.SIGTERM
    assert emulator.pids() == []
