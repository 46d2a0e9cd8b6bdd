"""Language models on emulated cards."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import openai
import psutil
import pytest

from tests.support.emulator import Emulator
from tests.support.language import (
    SMOLLM,
    cases_of,
    client_of,
    downloaded,
    served_tokens,
    spelt,
    tiny,
    user,
)
from tests.support.server import failed_start, serving, wait_until

ON_CARDS = ("--use_ascend_cl", "--no_fallback", "--max_context", 300, "--max_streams", 4)
ENDLESS = {"ignore_eos": True}
LOGITS = """
import sys, numpy as np
from npu_serving.generation.checkpoint.files import fetch
from npu_serving.generation.landing import Lander
from npu_serving.generation.options import *
from npu_serving.generation.worker.jobs import Row

model, kind, cache, result = sys.argv[1:]
plan = LanguagePlan("m", fetch(model), LanguageOptions(max_context=300, max_streams=4),
                    EngineOptions(Path(cache)), Placement(use_npu=kind == "npu"))
landing = Lander(plan).land(kind)
decoder, tokens = landing.open(), TOKENS
rows = [Row(0, tokens[:-8], 0, None)]
rows += [Row(0, [tokens[at]], at, None) for at in range(len(tokens) - 8, len(tokens))]
np.save(result, [decoder.start([row]).result()[0] for row in rows])
decoder.close()
print(landing.precision)
"""


def cut(tensor, pipeline):
    return ("--tensor-model-parallel-size", tensor, "--pipeline-model-parallel-size", pipeline)


def on(emulator, model, *flags, cache=None):
    cache = ("--cache_dir", cache or emulator.folder.with_name("cache"))
    return serving("--model", model, *ON_CARDS, *cache, *flags, prefix=emulator.prefix)


def check_answers(server, *names):
    cases = [(name, case) for name in names for case in cases_of(tiny(name))] * 2
    with client_of(server) as client, ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda each: served_tokens(client, each[0], each[1]["prompt"]), cases)
        assert list(got) == [spelt(tiny(), case["answer"]) for _, case in cases]


def complete(client, count, **how):
    return client.completions.create(
        model="llama", prompt="x", max_tokens=count, temperature=0, extra_body=ENDLESS, **how
    )


def test_a_card_answers_as_transformers_does_and_then_needs_no_atc(tmp_path):
    for has_atc in (True, False):
        emulator = Emulator(tmp_path / f"host-{has_atc}", "910B3:3", atc=has_atc)
        with on(emulator, tiny(), "--precision", "fp32", f"--lora=poet={tiny('poet')}") as server:
            assert server.status()["models"][0]["devices"] == ["npu:3"]
            check_answers(server, "llama", "poet")
        assert (emulator.compiles(), emulator.report()) == (has_atc, [])


@pytest.mark.parametrize("has_hccl", [True, False])
def test_four_cards_answer_the_same_and_each_holds_its_share(tmp_path, has_hccl):
    emulator = Emulator(tmp_path / "host", "910B3:0,1,2,3", hccl=has_hccl)
    weights = (tiny("glm4") / "model.safetensors").stat().st_size

    with on(emulator, tiny("glm4"), "--precision", "fp32", *cut(2, 2)) as server:
        cache = 4 * 300 * 2 * 16 * 2 * 4
        assert all(emulator.uploaded_bytes(card) - cache < weights / 2 for card in emulator.cards)
        check_answers(server, "glm4")
        assert ("through the host" in server.log) != has_hccl

    assert all(bool(emulator.all_reduces(card)) == has_hccl for card in emulator.cards)
    assert emulator.report() == []


def test_only_logits_come_back_from_a_decode_step_and_no_cache_goes_up(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with on(emulator, tiny()) as server, client_of(server) as client:
        before = np.array([emulator.downloaded_bytes(), emulator.uploaded_bytes()])
        complete(client, 200)
        down, up = (
            np.array([emulator.downloaded_bytes(), emulator.uploaded_bytes()]) - before
        ) / 200

    hidden, rotation, blocks, mask, last = 2 * 64 * 4, 2 * 16 * 2, 256 * 4, 2 * 257 * 4, 4
    assert (down, up) == (259 * 4, hidden + rotation + blocks + mask + last)
    assert emulator.report() == []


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


def test_a_card_that_hangs_among_four_is_timed_out(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0,1,2,3")

    with (
        on(emulator, tiny(), *cut(2, 2), "--run_timeout", 3) as server,
        client_of(server) as client,
    ):
        emulator.hang(2, times=1)
        with pytest.raises(openai.APIStatusError, match="run_timeout"):
            complete(client, 8)
        wait_until(server.is_ready)

        assert complete(client, 8).usage.completion_tokens == 8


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
    flags = [each for each in ON_CARDS if each != "--no_fallback"]
    flags += ["--model", tiny(), "--cache_dir", emulator.folder.with_name("cache")]
    with (
        serving(*flags, prefix=emulator.prefix, env={"CUDA_VISIBLE_DEVICES": ""}) as server,
        client_of(server) as client,
    ):
        emulator.fail(0, 507010)
        with pytest.raises(openai.APIStatusError, match="507010"):
            complete(client, 8)
        assert complete(client, 8).usage.completion_tokens == 8
        assert status_of(server)["devices"] == ["cpu"] and "507010" in status_of(server)["fallback"]
        [worker] = [each for each in language_workers(server) if is_for_the_cpu(each)]
        yield server, client, worker


def language_workers(server):
    found = []
    for each in server.descendants:
        with suppress(psutil.Error):
            found += [each] * ("generation.worker.main" in " ".join(each.cmdline()))
    return found


def is_for_the_cpu(worker):
    with suppress(psutil.Error):
        return "hugetlb" in worker.environ().get("GLIBC_TUNABLES", "")


def status_of(server):
    return server.status()["models"][0]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_model_returns_to_its_card_while_an_answer_ends_where_it_began(tmp_path, is_killed):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with driven_to_the_cpu(emulator) as (server, client, on_cpu), ThreadPoolExecutor() as pool:
        expected = complete(client, 40).choices[0].text
        on_cpu.suspend()
        begun = pool.submit(complete, client, 40)
        wait_until(lambda: status_of(server)["generation"]["streams"])
        emulator.clear()
        wait_until(lambda: status_of(server)["devices"] == ["npu:0"])

        assert complete(client, 8).usage.completion_tokens == 8 and not begun.done()
        if is_killed:
            on_cpu.kill()
            with pytest.raises(openai.APIStatusError, match="worker on cpu"):
                begun.result()
        else:
            on_cpu.resume()
            assert begun.result().choices[0].text == expected
        wait_until(lambda: not on_cpu.is_running())
        assert complete(client, 8).usage.completion_tokens == 8
        assert status_of(server)["fallback"] is None
        assert status_of(server)["generation"]["restarts"] == 1


def test_the_fallback_is_restarted_while_the_card_stays_out(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with driven_to_the_cpu(emulator) as (server, client, on_cpu):
        on_cpu.kill()
        wait_until(lambda: status_of(server)["generation"]["restarts"] == 2)

        assert complete(client, 8).usage.completion_tokens == 8
        emulator.clear()
        wait_until(lambda: status_of(server)["devices"] == ["npu:0"])
        wait_until(lambda: len(language_workers(server)) == 1)


def test_a_model_that_does_not_fit_says_what_would(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0", memory_mb=100)
    flags = ("--model", tiny(), "--use_ascend_cl", "--max_streams", 1024)

    error = failed_start(*flags, "--no_fallback", prefix=emulator.prefix)

    assert "needs 257 MB on each device" in error
    assert "would fit such devices: 2 x 2, 1 x 4" in error
    with serving(*flags, prefix=emulator.prefix, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        [status] = server.status()["models"]
        assert status["devices"] == ["cpu"] and "257 MB" in status["fallback"]


@pytest.fixture(scope="module")
def smollm_cache(tmp_path_factory):
    downloaded(SMOLLM)
    return tmp_path_factory.mktemp("cache")


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "sizes"), [("0", ()), ("0,1,2,3,4,5", cut(3, 2))])
def test_smollm_chats_on_one_card_and_on_six(tmp_path, smollm_cache, cards, sizes):
    emulator = Emulator(tmp_path / "host", f"310P:{cards}")

    with on(emulator, SMOLLM, *sizes, cache=smollm_cache) as server, client_of(server) as client:
        reply = client.chat.completions.create(
            model=SMOLLM,
            messages=user("What is the capital of France?"),
            temperature=0,
            max_tokens=9,
        )

    assert reply.choices[0].message.content.startswith("The capital of France is Paris.")
    assert all(map(emulator.executions, emulator.cards)) and emulator.report() == []


@pytest.mark.slow
def test_smollms_logits_in_fp16_stay_close_to_fp32(tmp_path, smollm_cache):
    from npu_serving.generation.text.tokenizer import Tokenizer

    text = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\nIt is blue as"
    script = LOGITS.replace("TOKENS", str(Tokenizer(downloaded(SMOLLM)).encode(text)))
    emulator = Emulator(tmp_path / "host", "310P:0")
    for kind, precision in [("npu", "fp16"), ("cpu", "fp32")]:
        done = emulator.python(script, SMOLLM, kind, smollm_cache, tmp_path / f"{kind}.npy")
        assert done.stdout.strip() == precision, done.stderr

    half, full = (np.load(tmp_path / f"{kind}.npy") for kind in ("npu", "cpu"))
    cosines = (half * full).sum(1) / np.linalg.norm(half, axis=1) / np.linalg.norm(full, axis=1)
    print("cosines", cosines)
    assert cosines.min() >= 0.999 and not np.array_equal(half, full)
