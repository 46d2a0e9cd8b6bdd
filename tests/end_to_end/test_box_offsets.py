"""A detector's boxes get their `.lod` from its counts, though its graph does not mark them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from npu_serving.core.spec import EngineOptions
from npu_serving.formats import program_desc, read_model
from tests.support import onnx_models, paddle_models
from tests.support.emulator import Emulator
from tests.support.pipelines import ask, parsed, running_script, write_script
from tests.support.server import serving
from tests.support.stock import StockClient

pytestmark = pytest.mark.slow

TOP_TWO = """(float[N, 3, 2, 2] image) => (float[M, 6] found, %s[N] counts)
    <int64[2] table = {-1, 6}, int64[3] inner = {1, 2, 3}, float zero = {0.0}, float two = {2.0}>
    { found = Reshape(image, table)  sums = ReduceSum<keepdims = 0>(image, inner)
      zeros = Mul(sums, zero)  twos = Add(zeros, two)  counts = Cast<to = %d>(twos) }"""
ALL_MARKED = """feed_var { name: "image" feed_type: 1 }
fetch_var { name: "found" is_lod_tensor: true fetch_type: 1 }
fetch_var { name: "counts" is_lod_tensor: true fetch_type: 2 }"""


@pytest.fixture
def unmarked(tmp_path):
    """As PaddleDetection 2.6 exports it. Only its prototxt says that the boxes have offsets."""
    folder = paddle_models.copy_of(paddle_models.detector_model(), tmp_path)
    program = program_desc.messages()["Program"].FromString((folder / "model.pdmodel").read_bytes())
    for variable in program.blocks[0].vars:
        if variable.type.dense.lod_level:
            variable.type.dense.lod_level = 0
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    return folder


def images_with(*counts):
    """A feed whose images have so many boxes each."""
    apart = np.float32([[at, 0, at + 0.5, 1] for at in range(4)])
    scores = np.zeros((len(counts), 2, 4), np.float32)
    for image, count in zip(scores, counts, strict=True):
        image[0, :count] = 0.9 - np.arange(count) / 10
    return {"boxes": np.stack([apart] * len(counts)), "scores": scores}


def on(place, tmp_path):
    """The flags and the command prefix that serve a model there."""
    if place == "card":
        return ["--use_ascend_cl", "--no_fallback"], Emulator(tmp_path / "host", "310P:0").prefix
    return ["--backend", place], ()


@pytest.mark.parametrize("place", ["onnxruntime", "paddle", "card"])
def test_the_offsets_divide_the_boxes_among_each_requests_images(unmarked, tmp_path, place):
    flags, prefix = on(place, tmp_path)
    requests = [(3,), (0,), (2, 0, 1), (0, 0), (0, 4), (1, 0, 0, 2, 3)] * 2

    with serving("--model", unmarked, "--batch_infer_size", 2, *flags, prefix=prefix) as server:
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda c: server.predict(images_with(*c), ["found"]), requests))
        with StockClient("brpc", server.port, unmarked / "serving_server_conf.prototxt") as client:
            stock = client.predict(images_with(2, 0, 1), ["found"], batch=True)

    for counts, reply in zip(requests, replies, strict=True):
        assert list(reply["found.lod"]) == [0, *np.cumsum(counts)], counts
        assert len(reply["found"]) == sum(counts)
    assert stock["found.lod"].tolist() == [0, 2, 2, 3]


def test_an_op_gets_them_even_if_the_config_has_none(unmarked, tmp_path):
    config = unmarked / "serving_server_conf.prototxt"
    config.write_text(config.read_text().replace("true", "false"))
    script = write_script(
        tmp_path,
        f"""
        class Detect(Op):
            def postprocess(self, inputs, fetched, data_id, log_id):
                return {{"offsets": str(fetched["found.lod"].tolist())}}, None, ""

        local = {{"model_config": {str(unmarked)!r}, "fetch_list": ["found"]}}
        serve(Detect("detect", [read]), op={{"detect": {{"local_service_conf": local}}}})
        """,
    )
    feed = {name: values.tolist() for name, values in images_with(0, 3, 1).items()}

    with running_script(script) as server:
        assert parsed(ask(server, feed), "offsets") == [0, 0, 3, 4]


def top_two(tmp_path, count_type="int32"):
    (folder := tmp_path / "top_two").mkdir()
    onnx_models.save(folder, "model", TOP_TWO % (count_type, {"int32": 6, "int64": 7}[count_type]))
    (folder / "serving_server_conf.prototxt").write_text(ALL_MARKED)
    return folder


@pytest.mark.parametrize("place", ["onnxruntime", "card"])
def test_a_detector_needs_no_nms_to_get_them(tmp_path, place):
    flags, prefix = on(place, tmp_path)

    with serving("--model", top_two(tmp_path), *flags, prefix=prefix) as server:
        reply = server.predict({"image": np.ones((3, 3, 2, 2), np.float32)})

    assert list(reply["found.lod"]) == [0, 2, 4, 6] and "counts.lod" not in reply


def test_six_scores_and_a_label_are_not_taken_for_boxes(tmp_path):
    signature = read_model(top_two(tmp_path, "int64"), None, EngineOptions()).signature

    assert not any(each.has_lod for each in signature.outputs)
