import json
import os
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from npu_serving.backends import onnxruntime
from npu_serving.cann.abi import FUNCTIONS
from npu_serving.cann.hccl import SIGNATURES
from npu_serving.core.device import CPU
from npu_serving.tools.selftest.checks import CompiledTestModel
from npu_serving.tools.selftest.models import BUILT_IN
from npu_serving.tools.selftest.trials import cases_of
from tests.support.emulator import Emulator
from tests.support.paths import ROOT

# Notes each call as it leaves for the library, in the process that holds the card.
RECORDER = """
import ctypes, sys

class Noted:
    def __init__(self, name, function):
        vars(self).update(name=name, function=function)
    def __setattr__(self, name, value):
        setattr(self.function, name, value)
    def __call__(self, *arguments):
        with open({calls!r}, "a") as file:
            print(self.name, file=file)
        return self.function(*arguments)

if "npu_serving.tools.selftest.on_card" in sys.orig_argv:
    find = ctypes.CDLL.__getitem__
    ctypes.CDLL.__getitem__ = lambda self, name: Noted(name, find(self, name))
"""


def selftest(emulator, folder, *flags):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    command = "import sys; from npu_serving.cli.main import main; sys.exit(main())"
    return emulator.run(sys.executable, "-c", command, "selftest", *flags, cwd=folder, env=env)


def problems(report):
    return {
        card["device"]: {
            check["name"]: check["problem"] for check in card["checks"] if check["problem"]
        }
        for card in report["cards"]
    }


def by_name(entries):
    return {each["name"]: each for each in entries}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selftest")
    (folder / "sitecustomize.py").write_text(RECORDER.format(calls=str(folder / "calls")))
    emulator = Emulator(folder / "host", "910:4,6", cann="8.5.0")
    return emulator, folder, selftest(emulator, folder, "--cache_dir", folder / "cache")


@pytest.fixture
def report(healthy):
    return json.loads((healthy[1] / "selftest-report.json").read_text())


@pytest.fixture
def cached(healthy):
    return "--cache_dir", healthy[1] / "cache"


@pytest.mark.slow
def test_healthy_cards_pass_and_a_report_is_written(healthy):
    emulator, folder, done = healthy

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Passed on npu:4, npu:6." in done.stdout
    assert emulator.executions(4) > emulator.executions(6) > 0  # One has the experiments too.
    report = json.loads((folder / "selftest-report.json").read_text())
    assert (report["passed"], report["host"]["cann"]) == (True, "8.5.0")
    timed = [check for check in report["cards"][0]["checks"] if check["run_ms"]]
    assert len(timed) >= 4
    assert all(0 < check["error"] < 0.01 for check in timed)


@pytest.mark.slow
def test_it_makes_every_call_in_the_binding(healthy):
    calls = re.findall(r"^(?:acl|Hccl)\w+", (healthy[1] / "calls").read_text(), re.MULTILINE)

    assert set(calls) == {*FUNCTIONS, *SIGNATURES}


@pytest.mark.slow
def test_a_decoder_a_detector_and_an_fp32_product_run_on_each_card(report):
    for card in report["cards"]:
        checks = by_name(card["checks"])
        for name in ("language model", "int8 weights", "detector", "fp32 product"):
            assert checks[name]["error"] < 0.003, name
        assert checks["int8 weights"]["detail"] == "gears"
        assert checks["detector"]["detail"].endswith("with its end on the host")
        assert checks["fp32 product"]["detail"].count("in fp16") == 2  # It is the first 910.


@pytest.mark.slow
def test_two_cards_sum_with_hccl_on_loopback_and_one_is_released(healthy, report):
    emulator, checks = healthy[0], by_name(report["hccl"]["checks"])

    assert report["hccl"]["device"] == "npu:4 and npu:6"
    assert [(c["problem"], c["skipped"]) for c in checks.values()] == [(None, None)] * 2
    assert emulator.all_reduces(4) == emulator.all_reduces(6) > 0
    assert set(emulator.hccl_interfaces()) == {"lo"}


@pytest.mark.slow
def test_the_memory_that_the_workspace_option_saves_is_measured(report):
    detail = by_name(report["cards"][0]["observations"])["working memory"]["detail"]

    plain, ours = map(int, re.search(r"took (\d+) MB, and ours (\d+) MB", detail).groups())
    assert plain - ours == 32


@pytest.mark.slow
def test_each_experiment_gives_a_result_or_the_refusal_of_atc(report):
    seen = by_name(report["cards"][0]["observations"])

    assert len(seen) == 12
    for each in seen.values():
        assert re.match(r"atc gave E|compiled\w*\.om: (takes|a row|with a)", each["detail"]), each
    assert "-1 -1 -1) where the CPU gave [2, 3]" in seen["NMS padding"]["detail"]
    assert re.search(r"gave \[3\] .* the CPU gave \[1\]", seen["Shape's start, end"]["detail"])
    assert "_linux_" in seen["gears with NonZero"]["detail"]
    assert seen["matrix in int8"]["run_ms"] > 0 < seen["matrix in fp16"]["run_ms"]
    assert seen["operator cache warm"]["compile_seconds"] > 0


@pytest.mark.slow
def test_an_experiment_that_fails_on_the_card_is_no_failure(tmp_path, cached):
    emulator = Emulator(tmp_path / "host", cann="8.5.0", atc=False)
    emulator.poison(
        float(np.float32(0.51) - np.float32(50 / 128))
    )  # The first value that it is given.

    done = selftest(emulator, tmp_path, "--json", *cached)

    seen = by_name(json.loads(done.stdout)["cards"][0]["observations"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "507011" in seen["Shape's start, end"]["detail"]
    assert seen["matrix in fp16"]["run_ms"] > 0


@pytest.mark.slow
def test_a_virtual_npu_shows_whether_it_needs_files_of_its_own(tmp_path):
    done = selftest(Emulator(tmp_path / "host", "310Pvir02:0"), tmp_path, "--json")

    seen = by_name(json.loads(done.stdout)["cards"][0]["observations"])
    assert "the CPU's result" in seen["virtual NPU file"]["detail"]
    assert "cannot load" in seen["operator cache cold"]["detail"]
    assert "a plain load took" in seen["working memory"]["detail"]


@pytest.mark.slow
def test_it_says_that_int8_weights_needed_static_files(tmp_path, healthy):
    cache = shutil.copytree(healthy[1] / "cache", tmp_path / "cache")
    for entry in (cache / "decoder").iterdir():
        if "int8" in (entry / "manifest.json").read_text():
            shutil.rmtree(entry)
    emulator = Emulator(tmp_path / "host", cann="8.5.0")
    emulator.atc(reject_gears=True)

    report = json.loads(selftest(emulator, tmp_path, "--json", "--cache_dir", cache).stdout)

    check = by_name(report["cards"][0]["checks"])["int8 weights"]
    assert (report["passed"], check["detail"]) == (True, "a static file for each gear")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cards", "hccl", "reason"),
    [("910:3,4", True, "within 0 to 3 or 4 to 7"), ("910:0,1", False, "has no libhccl.so")],
)
def test_hccl_is_skipped_with_the_reason(tmp_path, cached, cards, hccl, reason):
    emulator = Emulator(tmp_path / "host", cards, cann="8.5.0", hccl=hccl, atc=False)

    done = selftest(emulator, tmp_path, *cached)

    assert done.returncode == 0
    assert re.search(f"skip +HCCL sum .*{reason}", done.stdout)


@pytest.mark.slow
def test_a_sum_that_fails_fails_the_test(tmp_path, cached):
    emulator = Emulator(tmp_path / "host", "910:0,1", cann="8.5.0", atc=False)
    emulator.fail(1, 507010, at="reduce")

    done = selftest(emulator, tmp_path, *cached)

    assert done.returncode == 1
    assert re.search("FAIL +HCCL sum +HcclAllReduce gave 15", done.stdout)
    assert "Failed on npu:0 and npu:1." in done.stdout


def in_hf32(values):
    return (values.view(np.uint32) & np.uint32(0xFFFFF000)).view(np.float32)


@pytest.mark.parametrize(
    ("kind", "rounded"), [("fp32", np.float32), ("HF32", in_hf32), ("fp16", np.float16)]
)
def test_the_fp32_product_tells_three_kinds_of_arithmetic_apart(tmp_path, kind, rounded):
    [model] = [each for each in BUILT_IN if each.name == "fp32 product"]
    spec = model.save(tmp_path, tmp_path)
    cpu = onnxruntime.build(spec, CPU).open(CPU)

    def run(inputs):
        return cpu.run({"x": rounded(inputs["x"]).astype(np.float32)})

    card = SimpleNamespace(run=run, close=cpu.close)
    trial = CompiledTestModel(lambda _: card, cases_of(model, spec), 0, is_held_to_fp32=True)

    check = trial.find_arithmetic(model.name, None, None)

    assert re.findall(r"(\w+) in (\w+)", check.detail) == [("product", kind), ("convolution", kind)]
    assert (check.problem is None) == (kind == "fp32")


@pytest.mark.slow
def test_a_faulty_card_fails_and_the_others_pass(tmp_path, cached):
    emulator = Emulator(tmp_path / "host", "910:0,1,2,3", atc=False, cann="8.5.0")
    emulator.fail(1, 507053)
    emulator.fail(2, 507033, at="open")
    emulator.fail(3, 507053)

    done = selftest(emulator, tmp_path, "--npu_ids", "0-2", "--json", *cached)

    found = problems(json.loads(done.stdout))
    assert done.returncode == 1
    assert list(found) == ["npu:0", "npu:1", "npu:2"]
    assert found["npu:0"] == {}
    assert "the card's memory failed" in found["npu:1"]["batch gears"]
    assert "the card would not start" in found["npu:2"]["open the card"]


@pytest.mark.slow
def test_a_card_that_gives_wrong_answers_fails(tmp_path, cached):
    emulator = Emulator(tmp_path / "host", cann="8.5.0")
    emulator.hold(0)

    done = selftest(emulator, tmp_path, *cached)

    assert done.returncode == 1
    assert "its results differ from the CPU's by 100%" in done.stdout


@pytest.mark.slow
def test_a_card_that_hangs_fails(tmp_path, cached):
    emulator = Emulator(tmp_path / "host", cann="8.5.0")
    emulator.hang(0)

    done = selftest(emulator, tmp_path, "--timeout", "2", *cached)

    assert done.returncode == 1
    assert "the card gave no answer in 2 s" in done.stdout


@pytest.mark.slow
def test_the_report_has_the_log_of_an_atc_that_fails(tmp_path, cached):
    emulator = Emulator(tmp_path / "host", "310P:0")
    emulator.atc(error="EC0010")

    done = selftest(emulator, tmp_path, "--report", "bug.json", *cached)

    report = json.loads((tmp_path / "bug.json").read_text())
    assert done.returncode == 1
    assert "EC0010" in problems(report)["npu:0"]["fixed shape"]
    assert "--soc_version=Ascend310P3" in report["atc_logs"][0]


def test_a_card_that_another_container_holds_is_reported(tmp_path):
    emulator = Emulator(tmp_path / "host")
    emulator.occupy()

    done = selftest(emulator, tmp_path)

    assert done.returncode == 1
    assert "container" in json.loads((tmp_path / "selftest-report.json").read_text())["problem"]
