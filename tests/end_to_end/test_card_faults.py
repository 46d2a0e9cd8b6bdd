"""Cards that fail while they serve. Every card here is emulated."""

import os
import signal

import numpy as np
import pytest

from tests.end_to_end.cards import check_affine, device, on_cards, steady_load, where
from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support.emulator import Emulator
from tests.support.server import RefusedError

HEARTBEAT_LOST, KERNEL_FAILED = 507010, 507011
FAULTS = {
    "card error": lambda host: host.fail(5, HEARTBEAT_LOST),
    "kernel errors": lambda host: host.fail(5, KERNEL_FAILED),
    "hang": lambda host: host.hang(5),
    "kill -9": lambda host: os.kill(*host.pids(5), signal.SIGKILL),
}


@pytest.fixture(scope="module")
def four_cards(tmp_path_factory, affine_model):
    host = Emulator(tmp_path_factory.mktemp("four") / "host", "910:4,5,6,7")
    flags = ["--npu_ids", "all", "--no_fallback", "--run_timeout", "5"]
    with on_cards(host, affine_model, *flags) as server:
        for card in host.cards:
            host.slow(card, 0.02)  # So that every card has work in hand when the fault comes.
        yield host, server


@pytest.mark.parametrize("fault", FAULTS)
def test_under_load_a_fault_loses_no_request_and_the_card_returns(four_cards, fault):
    host, server = four_cards

    def batches():
        return server.status()["models"][0]["batches"].get("npu:5", 0)

    def card_5_works():
        before = batches()
        server.wait_for(lambda: batches() > before + 3)

    with steady_load(server):
        card_5_works()
        errors = device(server, "npu:5")["errors"]
        FAULTS[fault](host)
        server.wait_for(lambda: "npu:5" not in where(server))
        assert server.is_ready()
        host.clear(5)
        host.slow(5, 0.02)
        card_5_works()

    assert where(server) == ["npu:4", "npu:5", "npu:6", "npu:7"]
    assert server.metric("npu_serving_device_errors_total", device="npu:5") > errors
    assert server.metric("pd_query_request_failure_total") == 0


def test_an_input_that_faults_a_kernel_fails_alone_and_the_card_serves_on(tmp_path, affine_model):
    host = Emulator(tmp_path / "host", "910:0")
    host.poison(12345)

    with on_cards(host, affine_model, "--no_fallback") as server:
        with steady_load(server), pytest.raises(RefusedError, match="507011"):
            server.predict({"x": np.full((1, 4), 12345, "float32")})
        check_affine(server)

        assert where(server) == ["npu:0"]
        assert server.metric("pd_query_request_failure_total") == 1


def test_it_fails_alone_in_a_group_too_and_faults_only_two_runs(tmp_path, affine_model):
    host, path = Emulator(tmp_path / "host", "910:0"), "/v2/models/affine/infer"
    host.poison(12345)

    with on_cards(host, affine_model, "--no_fallback") as server:
        burst(server, path, [kserve(1, 1, 1, 1)] * 4)

        answers = first_outputs(burst(server, path, [kserve(*[n] * 4) for n in (1, 12345, 3)]))

        assert answers == [[2] * 4, 500, [6] * 4]
        assert server.log.count("is out of service") == 2


@pytest.mark.slow
def test_when_a_run_never_returns_readiness_follows_the_restart(tmp_path, affine_model):
    host = Emulator(tmp_path / "host", "910:0")

    with on_cards(host, affine_model, "--no_fallback", "--run_timeout", "3") as server:
        hung = host.pids()
        host.hang(0, times=1)
        with steady_load(server, clients=1):
            server.wait_for(lambda: not server.is_ready())
            server.wait_until_ready()

        assert host.pids() != hung


def test_with_no_card_left_it_falls_back_and_later_moves_back(tmp_path, affine_model):
    host = Emulator(tmp_path / "host", "910:0")

    with on_cards(host, affine_model) as server, steady_load(server):
        host.fail(0, HEARTBEAT_LOST)
        server.wait_for(lambda: where(server) == ["cpu"])
        assert str(HEARTBEAT_LOST) in server.status()["models"][0]["fallback"]
        assert server.metric("npu_serving_fallback") == 1

        host.clear()
        server.wait_for(lambda: where(server) == ["npu:0"])
        assert server.metric("npu_serving_fallback") == 0

    assert "falls back from the NPU" in server.log


def test_with_no_card_left_and_no_fallback_callers_are_told_why(tmp_path, affine_model):
    host = Emulator(tmp_path / "host", "910:0")

    with on_cards(host, affine_model, "--no_fallback") as server:
        host.fail(0, HEARTBEAT_LOST)
        with pytest.raises(RefusedError, match=r"503: .*no working device.*507010"):
            check_affine(server)
        assert not server.is_ready()


@pytest.mark.slow
def test_a_card_that_was_held_at_the_start_is_taken_once_it_is_free(tmp_path, affine_model):
    host = Emulator(tmp_path / "host", "910:0")
    host.occupy()

    with on_cards(host, affine_model) as server, steady_load(server, clients=2):
        assert "another container" in server.status()["models"][0]["fallback"].lower()
        host.clear()
        server.wait_for(lambda: where(server) == ["npu:0"])

        assert server.status()["models"][0]["fallback"] is None
