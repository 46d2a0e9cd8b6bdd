import numpy as np
import pytest

from npu_serving.backends import paddle
from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import Cause
from tests.support import paddle_models as models
from tests.support.engines import refusal, run_isolated, spec_of
from tests.support.npu_plugin import plugin_environment

pytestmark = pytest.mark.slow

CARD = Device("npu", id=5, runtime_id=1, chip="Ascend910B3")
X = np.arange(26, dtype=np.float32).reshape(2, 13)


@pytest.fixture
def install_plugin(monkeypatch):
    def install(**settings):
        for name, value in plugin_environment(**settings).items():
            monkeypatch.setenv(name, value)

    return install


def why_not(device):
    return refusal(Cause.UNSUPPORTED, paddle.build, spec_of(models.linear_model()), device)


def check_answer_on(device, form="pdmodel"):
    build = paddle.build(spec_of(models.linear_model(form)), device)
    [outputs] = run_isolated(build, device, {"x": X})
    np.testing.assert_allclose(*outputs.values(), models.linear_answer(X), rtol=1e-6)


def test_tensors_go_to_the_chosen_card_alone_with_no_compiling(install_plugin, tmp_path):
    install_plugin(cards=3, log=tmp_path / "log")

    check_answer_on(CARD, "pir")

    events = set((tmp_path / "log").read_text().splitlines())
    assert events - {"copy within 1"} == {"start jit=0", "copy to 1", "copy from 1"}


@pytest.mark.parametrize("chip", ["Ascend310", "Ascend310P3"])
def test_only_a_910_is_tried(chip):
    assert f"only on an Ascend 910, and npu:0 is {chip}" in why_not(Device("npu", chip=chip))


def test_a_missing_plugin_is_named(monkeypatch):
    monkeypatch.setenv("CUSTOM_DEVICE_ROOT", "")

    assert "paddle-custom-npu" in why_not(CARD)


def test_a_plugin_that_aborts_is_a_reason_and_not_a_crash(install_plugin):
    install_plugin(cards=2, fault="abort")

    message = why_not(CARD)

    assert "SIGABRT" in message
    assert "the driver does not match" in message


def test_a_card_that_the_plugin_does_not_see_is_refused(install_plugin):
    install_plugin(cards=1)

    assert "npu:5 is not among them" in why_not(CARD)


def test_a_static_tls_fault_is_cured_by_preloading_openmp(install_plugin):
    install_plugin(cards=2, fault="tls")

    check_answer_on(CARD)


def test_a_broken_plugin_does_not_stop_the_fallback_to_the_cpu(install_plugin):
    install_plugin(fault="abort")

    check_answer_on(CPU)
