import json
import os
import shutil
import struct
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from npu_serving.cli.main import main
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.formats import om_file
from npu_serving.formats.onnx_outline import read_outline
from npu_serving.formats.portable import write_portable_manifest
from npu_serving.tools.inspect.description import TensorDescription
from npu_serving.tools.inspect.report import folded
from tests.support import onnx_models, paddle_models, real_models
from tests.support.language import SMOLLM, downloaded, tiny
from tests.support.paths import CACHE
from tests.support.triton import Client, Repository

XENOVA, MINILM = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90000000\n"
STORAGES = ("inline", "constant", "external")


@pytest.fixture
def inspect(capsys):
    def run(model, *flags, status=0):
        assert main(["inspect", str(model), "--cache_dir", str(CACHE / "served"), *flags]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def facts(inspect):
    return lambda model, *flags, status=0: json.loads(
        inspect(model, "--json", *flags, status=status).out
    )


@pytest.fixture
def refusal(inspect):
    def run(model, *flags):
        printed = inspect(model, *flags, status=1)
        assert not printed.out
        [line] = printed.err.splitlines()
        return line

    return run


def dense(folder, storage, width=64):
    weight = numpy_helper.from_array(np.eye(width, dtype=np.float32), "w")
    model = onnx.load(
        onnx_models.save(
            folder,
            storage,
            f"(float[rows, {width}] x) => (float[rows, {width}] y) {{ y = MatMul(x, w) }}",
        )
    )
    if storage == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    else:
        model.graph.initializer.append(weight)
    path = folder / f"{storage}.onnx"
    onnx.save(model, path, save_as_external_data=storage == "external", location="weights.bin")
    return path


def at_opset(folder, opset, body):
    path = onnx_models.save(folder, "model", f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}")
    model = onnx.load(path)
    model.opset_import[0].version = opset
    for domain in {node.domain for node in model.graph.node} - {""}:
        model.opset_import.add(domain=domain, version=1)
    onnx.save(model, path)
    return path


def axes_of(tensors):
    return {tensor["name"]: tensor["axes"] for tensor in tensors}


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


@pytest.mark.slow
def test_resnet_50_has_its_53_convolutions_and_100_mb(facts):
    model = facts(real_models.resnet_model())

    assert model["operators"]["conv2d"] == 53
    assert 100e6 < model["weights"]["bytes"] < 105e6
    assert axes_of(model["inputs"]) == {"image": ["batch", 3, 224, 224]}
    assert model["batching"]["is_safe"]


@pytest.mark.slow
def test_bert_batches_and_its_inputs_go_by_their_aliases(facts):
    model = facts(real_models.bert_model())

    assert {"input_ids", "input_mask"} <= set(axes_of(model["inputs"]))
    assert model["batching"]["is_safe"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "height"), [("det", "?"), ("rec", 48), ("cls", "?")])
def test_the_ocr_models_show_their_open_axes(facts, kind, height):
    assert axes_of(facts(real_models.ocr_model(kind))["inputs"]) == {"x": ["batch", 3, height, "?"]}


@pytest.mark.slow
def test_a_third_partys_export_is_told_as_onnx_itself_reads_it(facts):
    whole = onnx.load(downloaded(XENOVA) / "onnx/model.onnx")
    tensors = [*whole.graph.initializer]
    tensors += [node.attribute[0].t for node in whole.graph.node if node.op_type == "Constant"]

    model = facts(XENOVA)

    assert model["opsets"] == {"ai.onnx": 11}
    assert model["inputs"][0]["axes"] == ["batch_size", "sequence_length"]
    assert sum(model["operators"].values()) == len(whole.graph.node)
    assert model["weights"]["bytes"] == sum(numpy_helper.to_array(t).nbytes for t in tensors)


@pytest.mark.slow
def test_a_decoder_is_found_by_its_hub_name(facts):
    downloaded(SMOLLM)
    model = facts(SMOLLM)

    assert model["format"] == "safetensors decoder"
    assert model["weights"]["parameters"] == 134_515_008
    assert model["operators"]["Softmax"] == 30
    assert SMOLLM in model["config"]


@pytest.mark.slow
def test_an_encoder_has_the_tensors_of_the_graph_that_would_serve_it(facts):
    model = facts(downloaded(MINILM))

    assert axes_of(model["outputs"]) == {"last_hidden_state": ["rows", "tokens", 384]}


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "glm4", "chatglm"])
def test_other_families_and_sharded_weights_are_described(facts, family):
    assert facts(tiny(family))["details"]["architecture"].startswith(family)


@pytest.mark.parametrize("form", paddle_models.LINEAR_FORMS)
def test_every_form_of_paddle_model_is_described(facts, form):
    model = facts(paddle_models.linear_model(form))

    assert ("PIR" in model["format"], "separate" in model["format"]) == (
        form == "pir",
        form == "separate",
    )
    assert axes_of(model["inputs"]) == {"x": ["batch", 13]}


@pytest.mark.parametrize("storage", STORAGES)
def test_weights_are_counted_but_not_read_wherever_they_lie(facts, tmp_path, storage):
    path = dense(tmp_path, storage, width=1024)

    tracemalloc.start()
    read_outline(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 100_000
    assert facts(path)["weights"]["bytes_by_type"] == {"float32": 4 << 20}


def test_a_kv_cache_folds_into_one_line_each_way(inspect):
    lines = inspect(tiny("export-optimum")).out.splitlines()

    [past] = [line for line in lines if "past_key_values" in line]
    [present] = [line for line in lines if "present" in line]
    assert "past_key_values.{0..3}.{key,value}" in past
    assert present.endswith("8 tensors")


def test_tensors_of_different_sizes_are_not_folded():
    levels = [
        TensorDescription(f"level{n}", "float32", ("batch", 8 << n), f"level{n}") for n in range(5)
    ]

    assert folded(levels) == [(level, 1) for level in levels]


@pytest.mark.parametrize(
    ("model", "reason"),
    [(paddle_models.lod_model, "LoD"), (paddle_models.boxes_model, "depends on the data")],
)
def test_a_model_that_must_not_batch_says_why_and_its_config_does_not(facts, model, reason):
    described = facts(model())

    assert described["batching"]["is_safe"] is False
    assert reason in described["batching"]["reason"]
    assert "max_batch_size: 0" in described["config"]


@pytest.mark.slow
def test_starter_configs_load_and_leave_batching_to_the_probe(inspect, tmp_path):
    files = tmp_path / "files"
    files.mkdir()
    mixing = at_opset(files, 13, "y = Softmax<axis = 0>(x)")
    scalars = onnx_models.save(
        files, "scalars", "(float[N] x, float k) => (float[N] y) { y = Mul(x, k) }"
    )
    rows = onnx_models.save(files, "rows", "(float[N] x) => (float[N] y) { y = Neg(x) }")
    models = {
        "ocr": real_models.ocr_model("cls"),
        "pir": paddle_models.linear_model("pir"),
        "lod": paddle_models.lod_model(),
        "xenova": downloaded(XENOVA),
        "minilm": downloaded(MINILM),
        "llama": tiny(),
        "export": tiny("export-optimum") / "model.onnx",
        "external": dense(files, "external"),
        "mixing": mixing,
        "scalars": scalars,
        "rows": rows,
    }
    repository = Repository(tmp_path)
    for name, path in models.items():
        folder = path if path.is_dir() else path.parent
        repository.copy(name, folder, inspect(path, "--config").out)

    with repository.serving("--cache_dir", CACHE / "served") as server:
        client = Client(server, "http")
        assert {name: client.state(name) for name in models} == {name: ["READY"] for name in models}
        x = np.ones((3, 64), np.float32)
        np.testing.assert_array_equal(client.run("external", {"x": x})["y"], x)
        assert "dynamic_batching" in client.config("ocr")
        assert "dynamic_batching" not in client.config("mixing")


def test_a_git_lfs_pointer_is_named(refusal, tmp_path):
    dense(tmp_path, "external")
    checkpoint = shutil.copytree(tiny(), tmp_path / "llama")
    paddle = paddle_models.copy_of(paddle_models.linear_model(), tmp_path)
    pointers = [tmp_path / "weights.bin", tmp_path / "a.onnx", checkpoint / "model.safetensors"]
    for path in (*pointers, *paddle.glob("*.pdiparams")):
        path.write_text(LFS_POINTER)

    for model in (tmp_path / "external.onnx", tmp_path / "a.onnx", checkpoint, paddle):
        assert "is a Git LFS pointer" in refusal(model)


def test_missing_external_data_is_named(refusal, tmp_path):
    path = dense(tmp_path, "external")
    (tmp_path / "weights.bin").unlink()

    assert "lacks weights.bin" in refusal(path)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_cut_off_onnx_model_is_named(refusal, tmp_path, storage):
    path = dense(tmp_path, storage)
    cut(tmp_path / "weights.bin" if storage == "external" else path)

    assert "cut off" in refusal(path)


@pytest.mark.parametrize("name", [b"MatMul", b"weights.bin"])
def test_a_garbled_name_is_damage(refusal, tmp_path, name):
    path = dense(tmp_path, "external")
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))

    assert "is not UTF-8" in refusal(path)


def test_a_cut_off_checkpoint_is_named(refusal, tmp_path):
    checkpoint = shutil.copytree(tiny(), tmp_path / "llama")
    cut(checkpoint / "model.safetensors")

    assert "model.safetensors is damaged: it is cut off" in refusal(checkpoint)


def test_a_config_that_disagrees_with_its_weights_is_named(refusal, tmp_path):
    path = shutil.copytree(tiny(), tmp_path / "llama") / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "intermediate_size": 7}))

    assert "the model's config makes it" in refusal(path.parent)


def test_an_om_tells_its_chip_and_tensors_unless_it_is_cut_off(facts, refusal, tmp_path):
    tensor = {"element": 2, "shape": {"sizes": [-1, 4]}}
    ops = [
        {"name": "x", "kind": "Data", "outputs": [tensor]},
        {"name": "ascend_mbatch_shape_data", "kind": "Data", "outputs": [tensor]},
        {"name": "end", "kind": "NetOutput", "sources": ["relu:0"], "inputs": [tensor]},
    ]
    model = om_file._messages()["Model"](graphs=[{"ops": ops}])
    model.attributes["soc_version"].text = b"Ascend310P3"
    graph = model.SerializeToString()
    body = struct.pack("<7Q", 2, 0, 0, len(graph), 1, len(graph), 500) + graph + bytes(500)
    header = struct.pack("<4sI176xQ64x", b"IMOD", 256, len(body))
    path = tmp_path / "model.om"
    path.write_bytes(header + body)

    described = facts(path, "--capability", "ascend", "--soc_version", "Ascend910B3", status=1)

    assert axes_of(described["inputs"]) == {"x": ["?", 4]}
    assert described["weights"]["bytes"] == 500
    assert "for Ascend310P3, not" in described["capability"]["obstacles"][0]["reason"]
    cut(path)
    assert "cut off" in refusal(path)


def test_a_compiled_folder_is_described_by_its_manifest(facts, tmp_path):
    (tmp_path / "0.om").write_bytes(b"IMOD" + bytes(300))
    ends = (TensorSpec("x", np.dtype(np.float32), (-1, 4)),)
    rest = {"checksums": {}, "is_detector": False, "om": {}}
    write_portable_manifest(tmp_path, Signature(ends, ends), chip="Ascend310P3", **rest)

    model = facts(tmp_path)

    assert (model["details"]["chip"], axes_of(model["inputs"])) == ("Ascend310P3", {"x": ["?", 4]})


@pytest.mark.slow
@pytest.mark.parametrize(("target", "version"), [("ascend", "August 2026"), ("tensorrt", "10.1")])
def test_real_models_pass_the_table_which_states_its_source(facts, target, version):
    for model in (downloaded(XENOVA), downloaded(SMOLLM), real_models.ocr_model("cls")):
        verdict = facts(model, "--capability", target)["capability"]
        assert verdict["compiles"]
        assert version in verdict["source"]


@pytest.mark.parametrize(
    ("target", "opset", "body", "operator", "remedy"),
    [
        ("ascend", 17, "y = DFT(x)", "DFT", "compute the spectrum before the model"),
        ("ascend", 13, "y = com.microsoft.FastGelu(x)", "com.microsoft::FastGelu", "optimiser"),
        ("tensorrt", 13, "y = Unique(x)", "Unique", "end the model before it"),
    ],
)
def test_the_table_names_the_nodes_and_what_to_do(
    inspect, tmp_path, target, opset, body, operator, remedy
):
    printed = inspect(at_opset(tmp_path, opset, body), "--capability", target, status=1).out

    assert f"{operator} will not compile" in printed
    assert "nodes: the one that gives y" in printed
    assert remedy in printed.partition("to do:")[2]


def test_nodes_inside_a_branch_are_judged_too(facts, tmp_path):
    body = """c = Constant<value = bool {1}>()
        y = If(c) <then_branch = a () => (float[N, 4] u) { u = Unique(x) },
                   else_branch = b () => (float[N, 4] v) { v = Neg(x) }>"""

    verdict = facts(at_opset(tmp_path, 13, body), "--capability", "tensorrt", status=1)[
        "capability"
    ]

    assert [each["nodes"] for each in verdict["obstacles"]] == [["the one that gives u"]]


def test_what_the_server_rewrites_or_leaves_to_the_host_is_shown_and_is_no_obstacle(
    facts, tmp_path
):
    body = "g = Gelu(x)  y = com.microsoft.FastGelu(g)"

    verdict = facts(at_opset(tmp_path, 21, body), "--capability", "ascend")["capability"]

    assert verdict["compiles"]
    assert (verdict["split"]["tensors"], verdict["split"]["host_nodes"]) == ({"g": "float32"}, 1)
    assert "its com.microsoft::FastGelu node" in verdict["notes"][0]
    assert "rewrites nodes of Gelu" in verdict["notes"][1]


def test_a_paddle_operator_with_no_onnx_form_is_named(facts):
    model = facts(paddle_models.unconvertible_model(), "--capability", "ascend", status=1)

    assert [each["operator"] for each in model["capability"]["obstacles"]] == ["lgamma"]


def test_a_tensorrt_that_cannot_start_leaves_it_to_the_table(facts, tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    verdict = facts(onnx_models.affine(tmp_path), "--capability", "tensorrt")["capability"]

    assert "table" in verdict["source"]
    assert "libnvinfer.so.10 is missing" in verdict["notes"][-1]


def test_the_parsers_errors_are_traced_to_their_nodes(facts, tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("""
from unittest.mock import MagicMock
__version__ = "10.9"
Logger, Builder, OnnxParser, NetworkDefinitionCreationFlag = (MagicMock() for _ in range(4))
parser = OnnxParser()
parser.parse_from_file.return_value, parser.num_errors = False, 1
parser.get_error().node.return_value, parser.get_error().desc.return_value = 1, "no such layer"
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    verdict = facts(onnx_models.affine(tmp_path), "--capability", "tensorrt", status=1)[
        "capability"
    ]

    assert [(o["operator"], o["reason"]) for o in verdict["obstacles"]] == [
        ("Neg", "no such layer")
    ]
    assert "never been tried" in verdict["notes"][-1]
