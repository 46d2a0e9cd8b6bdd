import subprocess
import sys

import pytest

from tests.support.emulator import Emulator

DEMO = [sys.executable, "-m", "npu_serving", "demo"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_SERVING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_with_no_card_the_demo_answers_and_says_why_it_fell_back():
    printed = subprocess.check_output(DEMO, text=True)

    assert "HTTP:  37 Celsius is  98.6 Fahrenheit" in printed
    assert "They ran on cpu (onnxruntime, fp32). It fell back. NPU: " in printed


@pytest.mark.slow
def test_with_a_card_the_demo_runs_on_it(tmp_path):
    ran = Emulator(tmp_path / "host", "310P:3").run(*DEMO)

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "They ran on npu:3 (ascend, fp16).\n" in ran.stdout
