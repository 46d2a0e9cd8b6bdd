"""Language models on emulated cards."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.generation.cards import complete, cut, on
from tests.support.emulator import Emulator
from tests.support.language import (
    SMOLLM,
    cases_of,
    client_of,
    downloaded,
    edit,
    edit_weights,
    served_tokens,
    spelt,
    tiny,
    user,
)
from tests.support.server import failed_start, serving

STORED = Path(__file__).with_name("stored-decoders.tar.xz")
LOGITS = """
import sys, numpy as np
from npu_serving.generation.checkpoint.files import fetch
from npu_serving.generation.loader import DecoderLoader
from npu_serving.generation.options import *
from npu_serving.generation.worker.jobs import StepRow

model, kind, cache, result, precision = [*sys.argv[1:], None][:5]
plan = LanguagePlan("m", fetch(model), LanguageOptions(max_context=300, max_streams=4),
                    EngineOptions(Path(cache), precision=precision),
                    Placement(use_npu=kind == "npu"))
load_plan = DecoderLoader(plan).prepare(kind)
decoder, tokens = load_plan.open(), TOKENS
rows = [StepRow(0, tokens[:-8], 0, None)]
rows += [StepRow(0, [tokens[at]], at, None) for at in range(len(tokens) - 8, len(tokens))]
np.save(result, [decoder.start([row]).result()[0] for row in rows])
decoder.close()
print(load_plan.precision)
"""


def logits_of(emulator, model, kind, cache, *precision):
    """After a short prompt, and after each of the next eight tokens."""
    script, result = LOGITS.replace("TOKENS", "list(range(3, 16))"), emulator.folder / "logits.npy"
    done = emulator.python(script, model, kind, cache, result, *precision)
    assert done.returncode == 0, done.stderr
    return np.load(result)


def check_answers(server, *names):
    cases = [(name, case) for name in names for case in cases_of(tiny(name))] * 2
    with client_of(server) as client, ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda each: served_tokens(client, each[0], each[1]["prompt"]), cases)
        assert list(got) == [spelt(tiny(), case["answer"]) for _, case in cases]


@pytest.mark.slow
def test_a_card_answers_as_transformers_does_and_then_needs_no_atc(tmp_path):
    for has_atc in (True, False):
        emulator = Emulator(tmp_path / f"host-{has_atc}", "910B3:3", atc=has_atc)
        with on(emulator, tiny(), "--precision", "fp32", f"--lora=poet={tiny('poet')}") as server:
            assert server.status()["models"][0]["devices"] == ["npu:3"]
            check_answers(server, "llama", "poet")
        assert (emulator.compiles(), emulator.report()) == (has_atc, [])


@pytest.mark.slow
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


@pytest.mark.slow
def test_only_logits_come_back_from_a_decode_step_and_no_cache_goes_up(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0")

    with on(emulator, tiny()) as server, client_of(server) as client:
        before = np.array([emulator.downloaded_bytes(), emulator.uploaded_bytes()])
        complete(client, 200)
        down, up = (
            np.array([emulator.downloaded_bytes(), emulator.uploaded_bytes()]) - before
        ) / 200

    hidden, rotation, blocks, mask, last = 2 * 64 * 4, 2 * 16 * 4, 256 * 4, 2 * 257 * 4, 4
    assert (down, up) == (259 * 4, hidden + rotation + blocks + mask + last)
    assert emulator.report() == []


@pytest.mark.slow
def test_a_model_that_does_not_fit_says_what_would(tmp_path):
    emulator = Emulator(tmp_path / "host", "310P:0", memory_mb=100)
    flags = ("--model", tiny(), "--use_ascend_cl", "--max_streams", 1024)

    error = failed_start(*flags, "--no_fallback", prefix=emulator.prefix)

    assert "needs 257 MB on each device" in error
    assert "would fit such devices: 2 x 2, 1 x 4" in error
    with serving(*flags, prefix=emulator.prefix, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        [status] = server.status()["models"]
        assert status["devices"] == ["cpu"] and "257 MB" in status["fallback"]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "cards"), [("int8", 1), ("fp16", 1), ("fp16", 2)])
def test_static_files_stand_in_for_gears_that_atc_refuses(tmp_path, precision, cards):
    emulator = Emulator(tmp_path / "host", "310P-duo:0,1")
    flags = ("--precision", precision, *cut(cards, 1), "--max_context", 200, "--max_streams", 2)
    prompts = [case["prompt"] for case in cases_of(tiny())] * 2
    answers = []
    for is_refused in (False, True):
        emulator.atc(reject_gears=is_refused)
        with (
            on(emulator, tiny(), *flags, cache=tmp_path / f"cache-{is_refused}") as server,
            client_of(server) as client,
            ThreadPoolExecutor(2) as pool,
        ):
            answers.append(
                list(pool.map(partial(served_tokens, client, "llama", count=4), prompts))
            )
            assert ("a static file for each" in server.log) == is_refused

    assert answers[0] == answers[1] and emulator.report() == []
    # The weights are stored once, beside the files, and not in each of them.
    [entry] = (tmp_path / "cache-True" / "decoder").iterdir()
    assert len(list(entry.glob("*/*.om"))) == 3 * 4 and list(entry.glob("*.data"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "precision", "remedy"),
    [
        ({"drop_gears": True}, "fp16", "a static file for each gear"),
        ({"reject_mode": "must_keep_origin_dtype"}, "fp32", "fp16 matrix products"),
    ],
)
def test_a_decoder_stays_on_the_card_when_the_first_compile_fails(
    tmp_path, fault, precision, remedy
):
    emulator = Emulator(tmp_path / "host", "910B3:0")
    emulator.atc(**fault)
    flags = ("--precision", precision, "--max_context", 200)

    with on(emulator, tiny(), *flags) as server, client_of(server) as client:
        assert complete(client, 4).usage.completion_tokens == 4
        assert f"so trying {remedy}" in server.log


@pytest.mark.slow
def test_a_residual_beyond_fp16s_range_reaches_the_head_whole(tmp_path):
    model = shutil.copytree(tiny("llama3"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for name, values in weights.items():
        if name.endswith(("embed_tokens.weight", "down_proj.bias")):
            values *= 30_000
            values[..., 0] = 40_000  # Each fits fp16, and their sum does not.
    save_file(weights, model / "model.safetensors")
    emulator = Emulator(tmp_path / "host", "910B3:0")

    half, full = (logits_of(emulator, model, kind, tmp_path / "cache") for kind in ("npu", "cpu"))

    np.testing.assert_allclose(half, full, atol=0.01 * np.abs(full).max())


@pytest.fixture(scope="module")
def large_scores(tmp_path_factory):
    """Biases as Qwen2 has them, which give scores of about -100,000 in the first layer."""
    model = shutil.copytree(tiny("llama3"), tmp_path_factory.mktemp("large") / "model")
    edit(model, rope_parameters={"rope_theta": 1e8})
    slow = np.tile([0, 0, 0, 0, 0, 1, 1, 1], 8)  # These values hardly rotate.
    name = "model.layers.0.self_attn.{}_proj.bias"
    edit_weights(model, {name.format("q"): -30.3 * slow, name.format("k"): 2200.7 * slow[:32]})
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "precision"), [("310", "fp16"), ("310P", "fp32"), ("910B3", "fp16")]
)
def test_large_attention_scores_keep_their_differences(tmp_path, large_scores, chip, precision):
    emulator, cache = Emulator(tmp_path / "host", f"{chip}:0"), tmp_path / "cache"

    on_card = logits_of(emulator, large_scores, "npu", cache, precision)
    exact = logits_of(emulator, large_scores, "cpu", cache)

    np.testing.assert_allclose(on_card, exact, atol=0.01 * np.abs(exact).max())


@pytest.mark.slow
@pytest.mark.parametrize("has_atc", [False, True])
def test_decoders_that_the_first_release_stored_still_open(tmp_path, has_atc):
    """The archive has a checkpoint, and its cache for the CPU and for a 910B3 in two precisions."""
    subprocess.run(["tar", "-xf", STORED, "-C", tmp_path], check=True)
    model, cache = tmp_path / "model", tmp_path / "cache"
    stored = set((cache / "decoder").iterdir())
    emulator = Emulator(tmp_path / "host", "910B3:0", atc=has_atc)
    expected = logits_of(emulator, model, "cpu", tmp_path / "new cache")

    for kind, precision in [("cpu", "fp32"), ("npu", "fp32"), ("npu", "fp16")]:
        logits = logits_of(emulator, model, kind, cache, precision)
        np.testing.assert_allclose(logits, expected, atol=0.01 * np.abs(expected).max())

    # The stored .om files round attention scores, so only a host that cannot compile uses them.
    made = set((cache / "decoder").iterdir()) - stored
    assert (len(made), emulator.compiles()) == ((2, 2) if has_atc else (0, 0))


@pytest.fixture(scope="module")
def smollm_cache(tmp_path_factory):
    downloaded(SMOLLM)
    return tmp_path_factory.mktemp("cache")


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "sizes"), [("0", ()), ("0,1,2,3,4,5", cut(3, 2))])
def test_smollm_chats_on_one_card_and_on_six(tmp_path, smollm_cache, cards, sizes):
    emulator = Emulator(tmp_path / "host", f"310P-duo:{cards}")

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
