import json
import shutil
import sys

import onnx
import pytest

from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.language import tiny
from tests.support.triton import Client, Repository

pytestmark = pytest.mark.slow


@pytest.fixture
def inspect(tmp_path):
    def run(emulator, model, *flags):
        command = [sys.executable, "-m", "npu_serving", "inspect", model]
        done = emulator.run(*command, "--cache_dir", tmp_path / "cache", *flags)
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def verdict(inspect):
    def run(emulator, model, *flags, status=0):
        done = inspect(emulator, model, "--json", "--capability", "ascend", *flags)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)["capability"]

    return run


def test_atc_compiles_for_the_cards_chip_and_its_om_serves_by_the_starter_config(
    inspect, verdict, tmp_path
):
    emulator = Emulator(tmp_path / "host", "310P:0")

    assert (
        "atc of CANN 8.1.RC1 for Ascend310P"
        in verdict(emulator, onnx_models.affine(tmp_path))["source"]
    )

    [compiled] = (tmp_path / "cache").rglob("*.om")
    repository = Repository(tmp_path)
    shutil.copy(compiled, repository.add("affine", inspect(emulator, compiled, "--config").stdout))
    with repository.serving(prefix=emulator.prefix) as server:
        assert Client(server, "http").state("affine") == ["READY"]


def test_atcs_refusal_comes_with_its_code_node_and_log(verdict, tmp_path):
    emulator = Emulator(tmp_path / "host", "910:")
    emulator.atc(reject="Neg")
    path = onnx_models.save(
        tmp_path,
        "model",
        """(float[N, 4] x) => (float[N, 4] y, uint8[N, 4] q)
        { y = Neg(x)  q, scale, zero = DynamicQuantizeLinear(y) }""",
    )
    model = onnx.load(path)
    model.graph.node[0].name = "flip"
    onnx.save(model, path)

    (first,) = verdict(emulator, path, "--soc_version", "Ascend910B3", status=1)["obstacles"]

    assert (first["operator"], first["nodes"]) == ("Neg", ["flip"])
    assert "EZ3003" in first["reason"]
    assert str(next((tmp_path / "cache/logs").iterdir())) in first["reason"]


def test_a_decoder_is_compiled_from_its_safetensors(verdict, tmp_path):
    emulator = Emulator(tmp_path / "host", "910:")

    assert verdict(emulator, tiny(), "--soc_version", "Ascend910B3")["compiles"]
    assert emulator.compiles() == 1


def test_with_no_chip_to_compile_for_the_table_answers_and_says_so(verdict, tmp_path):
    emulator = Emulator(tmp_path / "host", "910:")

    assert "--soc_version" in verdict(emulator, onnx_models.affine(tmp_path))["notes"][-1]
    assert emulator.compiles() == 0


def test_an_unknown_chip_is_an_error_and_no_verdict_on_the_model(inspect, tmp_path):
    flags = ("--capability", "ascend", "--soc_version", "Ascend999")

    done = inspect(Emulator(tmp_path / "host", "910:"), onnx_models.affine(tmp_path), *flags)

    assert (done.returncode, done.stdout) == (1, "")
    assert "soc_version" in done.stderr.splitlines()[-1]
