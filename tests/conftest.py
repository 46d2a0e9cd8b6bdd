import logging
import os

import pytest

from npu_serving.backends.onnxruntime import gpu
from npu_serving.core.errors import ServingError
from npu_serving.devices.cuda import choose_gpus
from tests.support import onnx_models
from tests.support.server import serving

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle maths threads spin, in each process that a test starts, on cores that others need.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE", KMP_BLOCKTIME="0")

# Claims on cards are host-wide, so these take turns in one process, beside all the others.
_CLAIM_CARDS = (
    "tests/backends/ascend/",
    "tests/backends/paddle/test_npu_plugin.py",
    "tests/cli/",
    "tests/compat/",
    "tests/deploy/test_prometheus.py",
    "tests/devices/",
    "tests/end_to_end/test_card",
    "tests/end_to_end/test_guard.py",
    "tests/end_to_end/test_real_models.py",
    "tests/examples/test_pipelines.py",
    "tests/faults/",
    "tests/generation/test_card",
    "tests/generation/test_recovery.py",
    "tests/generation/test_tensor_parallel.py",
    "tests/packaging/test_deployment.py",
    "tests/pipeline/test_insight.py",
    "tests/test_public_surface.py",
    "tests/tools/test_compare_cards.py",
    "tests/tools/test_convert_cards.py",
    "tests/tools/test_inspect_cards.py",
    "tests/triton/test_cards.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        module = item.nodeid.partition("::")[0]
        group = "cards" if module.startswith(_CLAIM_CARDS) else module
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def untouched_log():
    """A command that a test runs in its own process sets our logger up for good."""
    yield
    logger = logging.getLogger("npu_serving")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(scope="session")
def affine_model(tmp_path_factory):
    return onnx_models.affine(tmp_path_factory.mktemp("affine"))


@pytest.fixture(scope="session")
def affine_server(affine_model):
    """Shared by many tests, so each of them also shows that the earlier ones left it well."""
    with serving("--model", affine_model, "--max_inflated_size", 1 << 20) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def real_gpu():
    try:
        [device] = choose_gpus(())
        gpu.check_installation()
    except ServingError as error:
        pytest.skip(f"no GPU to run on: {error}")
    return device
