"""Each of the soak's checks can fail."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.soak import gauges
from tests.soak.load import FOR_TENSORS, Load
from tests.soak.models import MODELS
from tests.soak.report import tables
from tests.soak.request_types import NoReply, Prompt, Refusal, TensorRequest, Verdict, verdict_on
from tests.soak.rules import ALLOWED_GROWTH, Exchange, Fault, Record, violations
from tests.support.triton import Repository

RANDOM = np.random.default_rng(0)
LEVEL = dict.fromkeys(ALLOWED_GROWTH, 100)
SOUND = Record(
    planned=["brpc", "python", "mid reply", "kill"],
    exchanges=[Exchange("brpc", "python", 0, 1, Verdict.RIGHT)],
    disconnects={"mid reply": 1},
    faults=[Fault("kill", 10, 20, ["python"])],
    samples=[LEVEL] * 30,
    log="INFO ready\nWARNING npu:1 is out of service\n",
    exit_statuses=[0, 0],
)


def with_exchange(verdict, model="python", sent=12, ended=13):
    return replace(
        SOUND, exchanges=[*SOUND.exchanges, Exchange("brpc", model, sent, ended, verdict)]
    )


def test_a_sound_record_has_no_violation_and_its_figures_are_printed():
    assert violations(SOUND) == []
    assert "| brpc | 1 | 0 |" in tables(SOUND)


@pytest.mark.parametrize(
    ("change", "violation"),
    [
        ({"log": "x\nTraceback (most recent call last):\n"}, "the log has: Traceback"),
        ({"log": "ERROR a request hit a bug in the server"}, "hit a bug"),
        ({"exit_statuses": [0, 70]}, "exit status was 70"),
        ({"emulator_report": ["leak: a stream"]}, "leak: a stream"),
        ({"survivors": [123]}, "outlived the server: 123"),
        ({"errors": ["it never recovered"]}, "never recovered"),
        ({"samples": [LEVEL] * 3}, "too short"),
        ({"disconnects": {"mid reply": 0}}, "never exercised: mid reply"),
        ({"faults": []}, "never exercised: kill"),
        ({"exchanges": [Exchange("brpc", "cpu", 0, 1, Verdict.RIGHT)]}, "never exercised: python"),
    ],
)
def test_each_problem_of_the_run_is_a_violation(change, violation):
    [found] = violations(replace(SOUND, **change))

    assert violation in found


@pytest.mark.parametrize("verdict", [Verdict.WRONG, Verdict.BAD_ANSWERED, Verdict.UNANSWERED])
def test_no_fault_excuses_a_wrong_answer_or_none(verdict):
    [found] = violations(with_exchange(verdict))

    assert found.startswith(verdict.value) and "during kill" in found


def test_a_refusal_is_excused_only_during_a_fault_that_may_fail_its_model():
    assert not violations(with_exchange(Verdict.REFUSED, sent=9, ended=11))
    assert violations(with_exchange(Verdict.REFUSED, sent=21, ended=22))
    assert violations(with_exchange(Verdict.REFUSED, model="cpu"))


def test_no_fault_excuses_the_refusal_of_a_prompt_that_had_no_token():
    prompt, at_once, later = Prompt(RANDOM), Refusal(500, "lost"), Refusal("an event", "lost")
    prompt.count, prompt.is_streamed = 3, True
    refused = Exchange("brpc", "python", 12, 13, Verdict.REFUSED, is_owed_a_retry=True)

    assert prompt.is_owed_a_retry(at_once) and not prompt.is_owed_a_retry(later)
    assert violations(replace(SOUND, exchanges=[*SOUND.exchanges, refused]))


@pytest.mark.parametrize("gauge", ALLOWED_GROWTH)
def test_steady_growth_is_a_violation_and_a_spike_is_not(gauge):
    step = (ALLOWED_GROWTH[gauge] + 1) / 20
    leaking = [LEVEL | {gauge: 100 + step * count} for count in range(30)]
    spiking = [*SOUND.samples, LEVEL | {gauge: 1000}]

    [found] = violations(replace(SOUND, samples=leaking))
    assert found.startswith(f"{gauge} grew")
    assert not violations(replace(SOUND, samples=spiking))


def test_the_gauges_see_what_a_descendant_takes():
    hog = "import os; input(); x = b'1' * 50_000_000; [os.pipe() for _ in range(5)]; input('!')"
    command = ["sh", "-c", 'echo; "$@"; true', "sh", sys.executable, "-c", f"print(flush=1); {hog}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(2) == b"\n\n"
        before = gauges.read(parent.pid)
        os.write(parent.stdin.fileno(), b"\n")
        assert parent.stdout.read(1) == b"!"
        after = gauges.read(parent.pid)
        parent.communicate(b"\n")

    assert after["all memory, MB"] - before["all memory, MB"] > 45
    assert after["descriptors"] - before["descriptors"] == 10
    assert after["server's memory, MB"] < 5


def test_a_sample_outwaits_a_process_that_soon_ends():
    no_cards = SimpleNamespace(memory_used=lambda: 0)
    with subprocess.Popen(["sh", "-c", "sleep 3; read line"], stdin=subprocess.PIPE) as parent:
        assert gauges.sample([parent.pid], no_cards, usual_processes=1)["processes"] == 1


def test_only_its_own_answer_is_right():
    mine, other = (TensorRequest(MODELS["cpu"], RANDOM, rows=2) for _ in range(2))
    prompt = Prompt(RANDOM)
    prompt.words, prompt.count = ["w9", "w126"], 3

    assert verdict_on(mine, 5 * mine.x) is Verdict.RIGHT
    for answer in (5 * other.x, 5 * mine.x[:1], 5 * mine.x + 1):
        assert verdict_on(mine, answer) is Verdict.WRONG
    assert verdict_on(prompt, " w127 w0 w1") is Verdict.RIGHT
    assert verdict_on(prompt, " w127 w0") is Verdict.WRONG


def test_a_refusal_must_say_why_and_a_bad_request_must_get_one():
    bad = TensorRequest(MODELS["cpu"], RANDOM, "wrong name")

    assert verdict_on(bad, Refusal(400, "no such input")) is Verdict.BAD_REFUSED
    assert verdict_on(bad, 5 * bad.x) is Verdict.BAD_ANSWERED
    assert verdict_on(bad, Refusal(400, "")) is Verdict.UNANSWERED
    assert verdict_on(bad, NoReply("reset")) is Verdict.UNANSWERED


def test_every_client_tells_right_from_wrong_and_a_dead_server_from_a_refusal(tmp_path):
    repository = Repository(tmp_path)
    for name, body in [("cpu", "Mul(cpu_in, k)"), ("python", "Mul(python_in, k)")]:
        ends = f"(float[N, 8] {name}_in) => (float[N, 8] y) <float k = {{5.0}}>"
        repository.onnx(name, f"{ends} {{ y = {body} }}")

    def verdicts(protocol, connection):
        load = Load(None, None, 0)
        asked = [("cpu", None), ("python", None), ("cpu", "wrong shape")]
        load.ask(
            protocol,
            connection,
            [TensorRequest(MODELS[m], RANDOM, flaw) for m, flaw in asked],
            True,
        )
        return [each.verdict for each in load.exchanges]

    with repository.serving() as server:
        connections = {name: connect(server) for name, connect in FOR_TENSORS.items()}
        for name, connection in connections.items():
            assert verdicts(name, connection) == [
                Verdict.RIGHT,
                Verdict.WRONG,
                Verdict.BAD_REFUSED,
            ], name
        server.close()
    for name, connection in connections.items():
        with closing(connection):
            assert verdicts(name, connection) == [Verdict.UNANSWERED] * 3, name
