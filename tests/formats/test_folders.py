import shutil

import numpy as np
import onnx
import pytest

from npu_serving.core.errors import Cause
from npu_serving.core.spec import Format
from npu_serving.core.tensors import OPEN
from npu_serving.formats import program_desc
from tests.support import paddle_models as models
from tests.support.engines import onnx_model, refusal, save_onnx, spec_of
from tests.support.real_models import lac_model

CONFIG = "serving_server_conf.prototxt"
NEGATE = "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"


def complaint(path):
    return refusal(Cause.BAD_SETUP, spec_of, path)


def linear(form, tmp_path):
    return models.copy_of(models.linear_model(form), tmp_path)


def save_with_external_data(folder):
    model = onnx_model("g (float[N, 2] x, float[2] w) => (float[N, 2] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 3]), "w"))
    path = folder / "net.onnx"
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("form", models.LINEAR_FORMS)
def test_every_form_gives_the_signature_of_its_graph(tmp_path, form, has_config):
    folder = linear(form, tmp_path)
    if not has_config:
        (folder / CONFIG).unlink()

    spec = spec_of(folder)

    [x], [price] = spec.signature.inputs, spec.signature.outputs
    assert (x.public_name, x.dtype, x.shape) == ("x", np.float32, (OPEN, 13))
    assert (price.alias, price.shape) == ("price" if has_config else "", (OPEN, 1))
    assert spec.name == f"linear_{form}"
    assert len(spec.files.weights) == (2 if form == "separate" else 1)


@pytest.mark.parametrize("form", models.LINEAR_FORMS)
def test_file_names_match_in_any_letter_case(tmp_path, form):
    folder = linear(form, tmp_path)
    for path in list(folder.iterdir()):
        path.rename(folder / path.name.upper())

    assert spec_of(folder).signature == spec_of(models.linear_model(form)).signature


def test_stray_files_are_passed_over(tmp_path):
    folder = linear("pir", tmp_path)
    for name in ("._model.pdmodel", "config.json", "model.pdiparams.info", "infer_cfg.yml"):
        (folder / name).write_text("{}")

    assert spec_of(folder).files.graph.name == "model.json"


@pytest.mark.slow
def test_offsets_are_read_from_the_real_tagger_without_its_config(tmp_path):
    folder = models.copy_of(lac_model(), tmp_path)
    (folder / CONFIG).unlink()

    signature = spec_of(folder).signature

    assert [tensor.has_lod for tensor in (*signature.inputs, *signature.outputs)] == [True, True]


def test_a_bare_onnx_is_named_by_its_stem_and_its_weights_are_no_inputs(tmp_path):
    spec = spec_of(save_with_external_data(tmp_path))

    assert (spec.name, spec.files.format) == ("net", Format.ONNX)
    assert [(x.name, x.shape) for x in spec.signature.inputs] == [("x", (OPEN, 2))]
    assert spec.files.weights == (tmp_path / "net.data",)


def test_a_bare_om_has_no_signature_but_that_of_a_config(tmp_path):
    (tmp_path / "net.om").write_bytes(b"IMOD")
    assert spec_of(tmp_path / "net.om").signature is None

    shutil.copy(models.linear_model() / CONFIG, tmp_path)
    assert spec_of(tmp_path).signature.outputs[0].alias == "price"


def test_models_that_share_a_folder_each_get_their_own_om_files(tmp_path):
    for name in ("det", "det_small"):
        save_onnx(tmp_path / f"{name}.onnx", NEGATE)
    for name in ("det.om", "det_bs8.om", "det_small.om"):
        (tmp_path / name).write_bytes(b"IMOD")

    compiled = spec_of(tmp_path / "det.onnx").files.compiled

    assert [path.name for path in compiled] == ["det.om", "det_bs8.om"]
    assert "several models (det.onnx, det_small.onnx)" in complaint(tmp_path)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("notes.txt", "it needs __model__"),
        ("serving_client_conf.prototxt", "a client's folder"),
        ("best.pdparams", "paddle.jit.save"),
        ("encrypt_model", "encrypted"),
        ("inner/__model__", "did you mean"),
        ("model.pdmodel", "git lfs pull"),
    ],
)
def test_a_folder_with_no_model_is_told_what_to_do(tmp_path, name, advice):
    (tmp_path / "inner").mkdir()
    (tmp_path / name).write_text("version https://git-lfs")

    assert advice in complaint(tmp_path)


def test_a_missing_folder_and_a_dangling_link_are_named(tmp_path):
    (tmp_path / "__model__").symlink_to("gone")

    assert "absent does not exist" in complaint(tmp_path / "absent")
    assert f"cannot read {tmp_path / '__model__'}" in complaint(tmp_path)


@pytest.mark.parametrize(
    ("form", "name", "wanted"),
    [("separate", "w", "lacks w,"), ("pdmodel", "model.pdiparams", "lacks a .pdiparams")],
)
def test_missing_weights_are_named(tmp_path, form, name, wanted):
    (linear(form, tmp_path) / name).unlink()

    assert wanted in complaint(tmp_path / f"linear_{form}")


def test_the_weights_of_another_model_are_refused(tmp_path):
    folder = linear("pdmodel", tmp_path)
    shutil.copy(models.lookup_model() / "model.pdiparams", folder)

    assert "holds 1 tensors where the program has 2" in complaint(folder)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("separate", "w"),
        ("combined", "__params__"),
        ("pir", "model.json"),
        ("onnx", "net.onnx"),
        ("onnx", "net.data"),
    ],
)
def test_a_file_cut_off_anywhere_is_named(tmp_path, form, name):
    folder = save_with_external_data(tmp_path).parent if form == "onnx" else linear(form, tmp_path)
    whole = (folder / name).read_bytes().rstrip(b"\n")

    for length in range(len(whole)):
        (folder / name).write_bytes(whole[:length])
        assert f"{name} is damaged" in complaint(folder)


def test_a_cut_off_program_is_named(tmp_path):
    program = linear("combined", tmp_path) / "__model__"
    whole = program.read_bytes()

    # After the graph come version numbers, which nothing needs.
    [graph] = program_desc.messages()["Program"].FromString(whole).blocks
    for length in range(0, graph.ByteSize(), 7):
        program.write_bytes(whole[:length])
        assert "__model__ is damaged" in complaint(program.parent)
