import numpy as np
import onnx
import pytest
import yaml

from npu_serving.compiler.accuracy import deviation, measure, objection, tolerance_for
from tests.support import onnx_models
from tests.support.commands import error_of, npu_serving, reported
from tests.support.language import tiny
from tests.support.real_models import ocr_model, resnet_model
from tests.support.server import serving


def test_the_figures_are_those_worked_out_by_hand():
    wanted = np.array([[8.0, 7, 6, 5, 4, 3, 0, np.nan]])
    got = np.array([[8.0, 7, 6, 5, 2, 3, np.inf, np.nan]])

    found = deviation("y", [wanted[:, :6]], [got[:, :6]])

    assert (found.absolute, found.relative, found.top_k) == (2, 0.25, 0.8)
    assert found.cosine == pytest.approx(191 / np.sqrt(199 * 187))
    lost = deviation("y", [wanted], [got])
    assert (lost.nan, lost.inf) == (0, 1)
    assert deviation("y", [np.arange(4)], [np.array([0, 1, 2, 9])]).relative == 0.25
    assert deviation("y", [wanted], [got[:, :3]]).mismatch == "is [1, 3], not [1, 8]"


def test_boxes_may_come_in_any_order_and_differ_at_the_threshold_but_not_move():
    boxes = np.random.default_rng(0).uniform(0, 100, (20, 6))

    def judged(got):
        return objection(measure([{"b": boxes}], [{"b": got}], True), tolerance_for("fp16"))

    assert judged(boxes[:0:-1]) is None
    assert judged(boxes + 50) and judged(boxes[:5])


def test_layers_names_the_node_that_overflows_and_fix_cures_it(tmp_path):
    model, cure = onnx_models.overflowing(tmp_path), tmp_path / "cure.yml"

    found = reported("compare", model, "--layers", status=1)
    fixed = reported("compare", model, "--fix", cure)

    assert (found["first_to_diverge"]["node"], len(found["layers"])) == ("square", 24)
    assert found["outputs"][0]["inf"] == 24
    assert fixed["fix"]["after"]["passed"]
    assert yaml.safe_load(cure.read_text())["keep_fp32"] == ["square", "root"]
    assert reported("compare", model, "--config", cure)["passed"]
    assert "--overwrite" in error_of("compare", model, "--fix", cure)


@pytest.mark.slow
def test_fix_goes_back_to_the_node_that_lost_the_digits(tmp_path):
    found = reported("compare", onnx_models.cancelling(tmp_path), "--layers", "--fix", cwd=tmp_path)

    assert found["first_to_diverge"]["node"] == "drop"
    assert found["fix"]["keep_fp32"] == ["lift", "drop"]
    assert (tmp_path / "precision.yml").exists()


@pytest.mark.slow
def test_fix_reaches_a_first_node_whose_error_shows_only_far_on(tmp_path):
    chain = "".join(f"a{n + 1} = Neg(a{n}) " for n in range(60))
    # The lift costs x a few digits, which matter only once the sine magnifies them.
    graph = f"""(float[N, 8] x) => (float[N, 8] y) <float much = {{64.0}}, float gain = {{20.0}}>
        {{ t = Tanh(x)  [lift] b = Add(t, much)  [drop] a0 = Sub(b, much)  {chain}
           wide = Mul(a60, gain)  y = Sin(wide) }}"""
    line = ("compare", onnx_models.save(tmp_path, "drift", graph), "--fix", "--tolerance", "10%")

    assert reported(*line, cwd=tmp_path)["fix"]["keep_fp32"] == ["lift", "drop"]


@pytest.mark.slow
def test_the_page_plots_every_node_and_keeps_names_as_text(tmp_path):
    path = onnx_models.overflowing(tmp_path)
    model = onnx.load(path)
    model.graph.node[11].name = "<script>alert(1)</script>"
    onnx.save(model, path)

    done = npu_serving("compare", path, "--candidate", "fp16", "--html", tmp_path / "page.html")

    page = (tmp_path / "page.html").read_text()
    assert done.returncode == 1 and "first node to diverge is <script>" in done.stdout
    assert page.count("<circle") == 24 and "&lt;script&gt;" in page
    assert "<td>y<td>-<td>-<td>-<td>-<td>0<td>24" in page
    assert "<script" not in page and "://" not in page


@pytest.mark.slow
def test_saved_answers_are_checked_elsewhere_and_the_tolerance_decides(tmp_path, affine_model):
    saved, own = tmp_path / "answers.npz", tmp_path / "inputs.npz"
    np.savez(own, x=np.full((5, 4), 1.0001))
    assert npu_serving("compare", affine_model, "--inputs", own, "--save", saved).returncode == 0
    line = ("compare", affine_model, "--reference", saved, "--candidate", "fp16")

    found = reported(*line)

    assert found["examples"] == 5
    assert found["outputs"][0]["absolute"] == pytest.approx(2e-4, rel=0.01)
    assert not reported(*line, "--tolerance", "0.001%", status=1)["passed"]
    assert "another model" in error_of("compare", tiny("export-optimum"), *line[2:])


@pytest.mark.slow
def test_no_result_is_written_over_an_input_or_another_result(tmp_path):
    model, own = onnx_models.affine(tmp_path), tmp_path / "inputs.npz"
    for words in (
        ["--html", model],
        ["--inputs", own, "--save", own],
        ["--fix", own, "--html", own],
    ):
        assert "named twice" in error_of("compare", model, *words, "--overwrite")


@pytest.mark.slow
@pytest.mark.parametrize(("through", "allowed"), [(1, 0.001), (10, 0.1)])
def test_a_file_is_held_to_the_precision_that_it_casts_to(tmp_path, through, allowed):
    graph = f"(float[N, 4] x) => (float[N, 4] y) {{ a = Cast<to={through}>(x)  y = Cast<to=1>(a) }}"
    model = onnx_models.save(tmp_path, "casts", graph)

    assert reported("compare", model, "--candidate", model)["tolerance"]["relative"] == allowed


@pytest.mark.slow
def test_running_servers_are_sides_over_every_protocol(tmp_path, affine_model, affine_server):
    ours = f"127.0.0.1:{affine_server.port}"
    kserve = f"http://{ours}/v2/models/affine"
    for scheme in ("brpc", "grpc", "http"):
        assert reported(
            "compare", kserve, "--reference", kserve, "--candidate", f"{scheme}://{ours}"
        )
    wrong = onnx_models.save(
        tmp_path,
        "wrong",
        """(float[N, 4] x) => (float[N, 4] doubled, float[N, 4] negated)
        { doubled = Add(x, x)  negated = Abs(x) }""",
    )
    with serving("--model", wrong) as other:
        for side in (f"brpc://127.0.0.1:{other.port}", wrong):
            found = reported(
                "compare", affine_model, "--reference", kserve, "--candidate", side, status=1
            )
            assert [each["passed"] for each in found["outputs"]] == [True, False]
        gone = f"http://127.0.0.1:{other.port}/v2/models/wrong"
    assert "cannot reach" in error_of("compare", affine_model, "--candidate", gone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": np.ones((2, 5))}, "'x' has the shape [2, 5], but the model takes [-1, 4]"),
        ({"z": np.ones((2, 4))}, "lacks the input 'x'; it has ['z']"),
        ({"x": np.array([[{}] * 4])}, "not an .npz of plain arrays"),
        ({"x": np.full((1, 4), "a")}, "but the model takes float32"),
    ],
)
def test_wrong_inputs_get_one_line(tmp_path, affine_model, arrays, words):
    np.savez(tmp_path / "inputs.npz", **arrays)

    assert words in error_of("compare", affine_model, "--inputs", tmp_path / "inputs.npz")


@pytest.mark.slow
def test_other_mistakes_get_one_line(tmp_path, affine_model):
    (tmp_path / "cut.onnx").write_bytes(affine_model.read_bytes()[:40])

    assert "cut off" in error_of("compare", tmp_path / "cut.onnx")
    assert "'fp15' is no file" in error_of("compare", affine_model, "--candidate", "fp15")
    assert "is no node" in error_of("compare", affine_model, "--layers", "--keep_fp32", "absent")


@pytest.mark.slow
def test_a_language_model_is_compared_by_its_logits_and_by_its_nodes():
    [logits] = reported("compare", tiny(), "--precision", "int8")["outputs"]
    found = reported("compare", tiny(), "--layers")

    assert logits["name"] == "logits" and 0.99 < logits["cosine"] < 1
    assert len(found["layers"]) > 100 and found["first_to_diverge"] is None


@pytest.mark.slow
@pytest.mark.parametrize("folder", [resnet_model, lambda: ocr_model("rec")], ids=["resnet", "rec"])
def test_real_models_in_fp16_stay_near_paddle(folder):
    found = reported("compare", folder(), "--layers")

    assert found["reference"].startswith("paddle on cpu")
    assert 0 < found["outputs"][0]["relative"] < 0.1 and len(found["layers"]) > 100
