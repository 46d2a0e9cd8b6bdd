"""Stock scripts feed images of other sizes than their models declare, as the OCR pipeline does."""

import asyncio
import base64
import re
from functools import cache

import cv2
import numpy as np
import pytest

from npu_serving.core.background import Tasks
from npu_serving.core.tensors import OPEN
from npu_serving.pipeline.executor.image_sizes import ResizedCopies
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.paddle_models import line_model
from tests.support.pipelines import ask, parsed, running_script, write_script
from tests.support.real_models import paddle_reference
from tests.support.server import serving

pytestmark = pytest.mark.slow

SIZES = [(8, 14), (8, 37), (8, 90), (12, 20)]
FINDS_NOTHING = """(float[N, 3, H, W] x) => (float[N, 1, H, W] y) <int64[1] axes = {1}>
    { sums = ReduceSum(x, axes)  y = Sub(sums, sums) }"""
SCRIPT = """
class Recognise(Op):
    def set_dynamic_shape_info(self):
        self.dynamic_shape_info = %r

    def postprocess(self, inputs, fetched, data_id, log_id):
        return {"steps": str(fetched["steps"].tolist())}, None, ""

local = {"model_config": %r, "device_type": 6, "precision": "fp32", "fetch_list": ["steps"]}
op = {"rec": {"local_service_conf": local, "concurrency": 2}}
serve(Recognise("rec", [read]), op=op, dag={"is_thread_op": False})
"""


def lines(height, width):
    return np.random.default_rng(width).uniform(-1, 1, (2, 3, height, width)).astype(np.float32)


@cache
def paddles_answers():
    return paddle_reference(line_model(), [{"x": lines(*size)} for size in SIZES])


def assert_like_paddle(server):
    for size, expected in zip(SIZES, paddles_answers(), strict=True):
        steps = parsed(ask(server, {"x": lines(*size).tolist()}), "steps")
        np.testing.assert_allclose(steps, expected["steps"], atol=2e-3)


def places(server):
    """Each model's devices, and the requests that it has answered."""
    return [(each["devices"], each["requests"]) for each in server.status()["models"]]


def test_the_sizes_that_an_op_announces_are_on_the_card_from_the_start(tmp_path):
    sizes = {"min_input_shape": {"x": [1, 3, 8, 4]}, "max_input_shape": {"x": [9, 3, 8, 99]}}
    script = write_script(tmp_path, SCRIPT % (sizes, str(line_model())))

    with running_script(script, prefix=Emulator(tmp_path / "host", "310P:0").prefix) as server:
        assert_like_paddle(server)

        assert places(server) == [(["npu:0"], 1), (["npu:0"], 3)]
        assert "falls back" not in server.log


def test_other_sizes_get_a_copy_on_the_card_when_they_come(tmp_path):
    script = write_script(tmp_path, SCRIPT % ({}, str(line_model())))
    host = Emulator(tmp_path / "host", "310P:0")

    with running_script(script, "--no_fallback", prefix=host.prefix) as server:
        assert_like_paddle(server)

        assert places(server) == [(["npu:0"], 1), (["npu:0"], 1), (["npu:0"], 2)]
        assert "[-1, 3, 12, 20]" in ask(server, {"x": np.ones((1, 4, 8, 8)).tolist()})["err_msg"]


def test_widths_that_fail_do_not_use_up_a_models_copies():
    tried = []

    class Copies(ResizedCopies):
        async def _load(self, shapes):
            tried.append(width := shapes["x"][3])
            return "open" if width == OPEN else None

    async def send(*widths):
        copies, found = Copies(None, (), None, Tasks()), []
        for width in widths:
            copy = copies._copy_for({"x": (OPEN, 3, 8, width)})
            found.append(copy and await copy.load)
        return found

    assert asyncio.run(send(1, 1, 2, 3, 4, 50, 60)) == [None] * 4 + ["open"] * 3
    assert tried == [1, 2, 3, OPEN]


def test_on_a_310_listed_widths_run_on_the_card_and_others_are_not_padded_to_them(tmp_path):
    script = write_script(tmp_path, SCRIPT % ({}, str(line_model())))
    gears = ["--batch_gears", "2", "--shape_gears", "x:-1,3,8,14", "--shape_gears", "x:-1,3,8,90"]
    host = Emulator(tmp_path / "host", "310:0")

    with running_script(script, *gears, prefix=host.prefix) as server:
        assert_like_paddle(server)

        assert [devices for devices, _ in places(server)] == [["npu:0"]] * 2
        assert re.findall(r"(\S+) fits no gear", server.log) == ["x:2,3,8,37"]


def test_the_ocr_chain_gives_a_recogniser_lines_of_any_width(tmp_path):
    detector = onnx_models.save(tmp_path, "detector", FINDS_NOTHING)
    page = base64.b64encode(cv2.imencode(".png", np.zeros((32, 32, 3), np.uint8))[1]).decode()
    ops = ["--op", "GeneralDetectionOp", "GeneralInferOp"]

    with serving("--model", detector, line_model(), *ops) as server:
        tensor = {"name": "x", "elem_type": 20, "shape": [1], "data": [page]}
        status, reply = server.post_json({"tensor": [tensor]})

    assert status == 200, reply
    assert reply["outputs"][0]["tensor"][0]["shape"] == [1, 320 / 2, 4]
