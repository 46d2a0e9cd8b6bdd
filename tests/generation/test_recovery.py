"""A language model whose emulated card fails, and comes back."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

from tests.generation.cards import complete, cut, on
from tests.support.emulator import Emulator
from tests.support.language import cases_of, client_of, served_tokens, spelt, tiny
from tests.support.server import wait_until


def test_a_fault_ends_both_open_streams_and_the_next_request_works(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with on(emulator, tiny(), "--precision", "int8") as server, client_of(server) as client:
        expected = complete(client, 8).choices[0].text
        emulator.slow(0, 0.05)
        streams = [complete(client, 290, stream=True) for _ in range(2)]
        emulator.fail(0, 507011, times=1)
        for stream in streams:
            with pytest.raises(openai.APIError, match="507011"):
                list(stream)
        emulator.clear()

        assert complete(client, 8).choices[0].text == expected
        assert server.status()["models"][0]["generation"]["restarts"] == 1
    [record] = [line for line in server.log.splitlines() if "a run failed" in line]
    assert "device=npu:0" in record and "EZ9999" in record


@pytest.mark.slow
def test_a_card_that_hangs_among_four_is_timed_out(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P-duo:0,1,2,3")

    with (
        on(emulator, tiny(), *cut(2, 2), "--run_timeout", 3) as server,
        client_of(server) as client,
    ):
        emulator.hang(2, times=1)

        assert complete(client, 8).usage.completion_tokens == 8
        assert "a step (--run_timeout) took over 3 s" in server.log


@pytest.mark.slow
def test_a_restart_on_a_card_that_still_hangs_is_timed_out_too(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with on(emulator, tiny(), "--run_timeout", 3) as server, client_of(server) as client:
        emulator.hang(0, times=2)
        with pytest.raises(openai.APIStatusError, match="run_timeout"):
            complete(client, 8)
        wait_until(server.is_ready)

        assert complete(client, 8).usage.completion_tokens == 8


@contextmanager
def driven_to_the_cpu(emulator):
    with on(emulator, tiny(), falls_back=True) as server, client_of(server) as client:
        emulator.fail(0, 507010)
        assert complete(client, 8).usage.completion_tokens == 8
        assert status_of(server)["devices"] == ["cpu"] and "507010" in status_of(server)["fallback"]
        [worker] = [each for each in language_workers(server) if is_for_the_cpu(each)]
        yield server, client, worker


def language_workers(server):
    found = []
    for each in server.descendants:
        with suppress(psutil.Error):
            if "generation.worker.main" in " ".join(each.cmdline()):
                found.append(each)
    return found


def is_for_the_cpu(worker):
    with suppress(psutil.Error):
        return "hugetlb" in worker.environ().get("GLIBC_TUNABLES", "")


def status_of(server):
    return server.status()["models"][0]


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_model_returns_to_its_card_while_an_answer_ends_where_it_began(tmp_path, is_killed):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with driven_to_the_cpu(emulator) as (server, client, on_cpu), ThreadPoolExecutor(5) as pool:
        expected = complete(client, 40).choices[0].text
        on_cpu.suspend()
        in_slots = [pool.submit(complete, client, 40) for _ in range(4)]
        wait_until(lambda: status_of(server)["generation"]["streams"] == 4)
        queued = pool.submit(complete, client, 8)
        wait_until(lambda: status_of(server)["queued"] == 1)
        emulator.clear()

        assert queued.result().usage.completion_tokens == 8
        assert status_of(server)["devices"] == ["npu:0"]
        assert not any(each.done() for each in in_slots)
        if is_killed:
            on_cpu.kill()
        else:
            on_cpu.resume()
        assert [each.result().choices[0].text for each in in_slots] == [expected] * 4
        wait_until(lambda: not on_cpu.is_running())
        assert complete(client, 8).usage.completion_tokens == 8
        assert status_of(server)["fallback"] is None
        assert status_of(server)["generation"]["restarts"] == 1


@pytest.mark.slow
def test_a_model_that_starts_on_a_fallback_moves_to_its_card_once_that_is_free(tmp_path):
    emulator = Emulator(tmp_path / "host", "910B3:0")
    emulator.occupy()

    with on(emulator, tiny(), falls_back=True) as server, client_of(server) as client:
        assert status_of(server)["devices"] == ["cpu"] and "NPU" in status_of(server)["fallback"]
        emulator.clear()
        wait_until(lambda: status_of(server)["devices"] == ["npu:0"])

        assert complete(client, 8).usage.completion_tokens == 8
        assert status_of(server)["fallback"] is None
        assert status_of(server)["generation"]["restarts"] == 0
        wait_until(lambda: len(language_workers(server)) == 1)


@pytest.mark.slow
def test_the_fallback_and_the_returning_card_serve_the_files_that_were_loaded(tmp_path):
    emulator, case = Emulator(tmp_path / "host", "910B3:0"), cases_of(tiny("poet"))[1]
    model, poet = (shutil.copytree(tiny(name), tmp_path / name) for name in ("llama", "poet"))
    flags = ("--precision", "fp32", f"--lora=poet={poet}")

    with on(emulator, model, *flags, falls_back=True) as server, client_of(server) as client:
        shutil.copyfile(
            tiny("tied-with-only-a-head") / "model.safetensors", model / "model.safetensors"
        )
        shutil.rmtree(poet)
        emulator.fail(0, 507010)
        assert complete(client, 8).usage.completion_tokens == 8
        for device in ("cpu", "npu:0"):
            wait_until(lambda device=device: status_of(server)["devices"] == [device])
            assert served_tokens(client, "poet", case["prompt"]) == spelt(tiny(), case["answer"])
            emulator.clear()

    assert emulator.compiles() == 1


@pytest.mark.slow
def test_the_fallback_is_restarted_while_the_card_stays_out(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with driven_to_the_cpu(emulator) as (server, client, on_cpu):
        on_cpu.kill()
        wait_until(lambda: status_of(server)["generation"]["restarts"] == 2)

        assert complete(client, 8).usage.completion_tokens == 8
        assert "507010" in status_of(server)["fallback"]
        emulator.clear()
        wait_until(lambda: status_of(server)["devices"] == ["npu:0"])
        wait_until(lambda: len(language_workers(server)) == 1)


@pytest.mark.slow
def test_a_model_cut_across_two_cards_falls_back_while_one_is_critical(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0,1")

    with on(emulator, tiny(), *cut(2, 1), falls_back=True) as server, client_of(server) as client:
        emulator.set_health(1, "Critical")
        language_workers(server)[0].kill()
        wait_until(lambda: status_of(server)["devices"] == ["cpu"])

        assert complete(client, 8).usage.completion_tokens == 8
        emulator.clear()
        wait_until(lambda: status_of(server)["devices"] == ["npu:0", "npu:1"])
