"""TorchScript, OpenVINO, third parties' backends, and repository agents."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest

from tests.support.triton import Client, Repository, refused, row, tensor, x_to_y

MAKE_MODELS = """
import sys, warnings
import torch
from npu_serving.backends.openvino import import_openvino

warnings.simplefilter("ignore")

class Arithmetic(torch.nn.Module):
    def forward(self, a, b):
        return a - b, a * b

torch.jit.script(Arithmetic()).save(sys.argv[1])
openvino = import_openvino()
openvino.save_model(openvino.Core().read_model(sys.argv[2]), sys.argv[3], compress_to_fp16=False)
assert not any("telemetry" in name for name in sys.modules if name.startswith("openvino"))
"""
BACKEND = """
from functools import partial
import numpy as np
from npu_serving.backends import Build, Cause, ServingError, Signature, TensorSpec

def build(spec, device):
    if device.kind != "cpu":
        raise ServingError(Cause.UNSUPPORTED, "it adds on the CPU alone")
    amount = float((spec.files.graph / "amount.txt").read_text()) * float(spec.parameters["times"])
    return Build(open=partial(Adder, amount), isolated=%s)

class Adder:
    signature = Signature(*[(TensorSpec(name, np.dtype("float32"), (-1, 4)),) for name in "xy"])

    def __init__(self, amount, device):
        self.amount = amount

    def run(self, inputs):
        return {"y": inputs["x"] + self.amount}

    def close(self):
        pass
"""
AGENT = """
def act(action, folder, parameters):
    with open(parameters["notes"], "a") as notes:
        print(action, file=notes)
    if action == "load":
        return folder.with_name(parameters["instead"])
"""


def agent(name, **parameters):
    pairs = "".join(f'parameters {{ key: "{k}" value: "{v}" }} ' for k, v in parameters.items())
    return f'model_repository_agents {{ agents {{ name: "{name}" {pairs} }} }}'


def add_plugins(models, folder):
    (folder / "backends" / "adder").mkdir(parents=True)
    (folder / "backends" / "adder" / "backend.py").write_text(BACKEND % True)
    (record := folder / "site" / "packaged-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: packaged\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[npu_serving.backends]\npackaged = packaged_adder\n")
    (folder / "site" / "packaged_adder.py").write_text(BACKEND % False)
    times = 'parameters { key: "times" value { string_value: "10" } }'
    for name, config in (
        ("adder", times + " instance_group { kind: KIND_GPU }"),
        ("packaged", x_to_y()),
    ):
        (models.add(name, f'backend: "{name}"\n{config}') / "amount.txt").write_text("3")
    shared = models.python(
        "scripted", "def execute(self, rs): return [reply(y=-get(r)) for r in rs]", ""
    )
    (folder / "backends" / "negator").mkdir()
    shared.rename(folder / "backends" / "negator" / "model.py")
    models.add("scripted", f'backend: "negator"\n{x_to_y()}')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(folder := tmp_path_factory.mktemp("backends"))
    ends = [("input", "B__1"), ("input", "A__0"), ("output", "PRODUCT__1"), ("output", "LESS__0")]
    by_index = 'platform: "pytorch_libtorch" max_batch_size: 4\n' + "".join(
        tensor(*each) for each in ends
    )
    script = models.add("by_index", by_index) / "model.pt"
    source = models.scale("intel", 6)
    (maker := folder / "make.py").write_text(MAKE_MODELS)
    subprocess.run([sys.executable, maker, script, source, source.with_suffix(".xml")], check=True)
    source.unlink()
    by_name = (
        by_index.replace("B__1", "b")
        .replace("A__0", "a")
        .replace("PRODUCT__1", "first")
        .replace("LESS__0", "second")
    )
    models.copy("by_name", script.parent, by_name)
    add_plugins(models, folder)
    flags = ("--backend-directory", folder / "backends", "--backend-config=packaged,times=100")
    with models.serving(
        *flags, env={"PYTHONPATH": str(folder / "site"), "CUDA_VISIBLE_DEVICES": ""}
    ) as server:
        yield server
    assert "Traceback" not in server.log


def test_torchscript_binds_by_index_or_by_argument_name_and_order(client):
    by_index = client.run("by_index", {"A__0": row(5), "B__1": row(2)})
    by_name = client.run("by_name", {"a": row(5), "b": row(2)})

    assert {name: each[0, 0] for name, each in by_index.items()} == {"LESS__0": 3, "PRODUCT__1": 10}
    assert {name: each[0, 0] for name, each in by_name.items()} == {"first": 3, "second": 10}


def test_openvino_needs_no_config(client):
    assert client.config("intel")["backend"] == "openvino"
    assert np.array_equal(client.run("intel", {"x": row(1, rows=3)})["y"], row(6, rows=3))


@pytest.mark.parametrize(("model", "answer"), [("adder", 31), ("packaged", 301), ("scripted", -1)])
def test_a_third_partys_backend_loads_from_a_folder_or_an_entry_point(client, model, answer):
    assert np.array_equal(client.run(model, {"x": row(1)})["y"], row(answer))


def test_a_group_that_gets_no_gpu_falls_back_loudly(server):
    [adder] = [each for each in server.status()["models"] if each["name"] == "adder"]

    assert (adder["devices"], "GPU" in adder["fallback"]) == (["cpu"], True)
    assert "model 'adder' falls back" in server.log


@pytest.mark.parametrize("kind", ["MD5", "SHA256"])
def test_the_checksum_agent_refuses_a_changed_file(repository, kind):
    digest = hashlib.new(kind, repository.scale("m").read_bytes()).hexdigest()
    repository.add("m", agent("checksum", **{f"{kind}:1/model.onnx": digest.upper()}))
    with repository.serving("--model-control-mode=explicit", "--load-model=m") as server:
        client = Client(server, "http")
        repository.scale("m", 3)

        with refused(400, f"Mismatched {kind} hash for file 1/model.onnx"):
            client.load_model("m")
        assert client.run("m", {"x": row(1)})["y"][0, 0] == 2


def test_an_agent_may_put_another_folder_in_place_and_hears_how_it_ends(repository, tmp_path):
    (tmp_path / "swap").mkdir()
    (tmp_path / "swap" / "agent.py").write_text(AGENT)
    repository.scale("real", 9)
    repository.add("m", agent("swap", notes=tmp_path / "notes", instead="real"))
    with repository.serving(
        "--model-control-mode=explicit", "--repoagent-directory", tmp_path
    ) as server:
        client = Client(server, "http")
        client.load_model("m")
        assert client.run("m", {"x": row(1)})["y"][0, 0] == 9
        client.unload_model("m")
        (repository.root / "real" / "1" / "model.onnx").unlink()
        with refused(400):
            client.load_model("m")

    actions = ["load", "load_complete", "unload", "unload_complete", "load", "load_fail"]
    assert (tmp_path / "notes").read_text().split() == actions
