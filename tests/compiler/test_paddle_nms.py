"""Converted, Paddle's two kinds of NMS give Paddle's rows, in Paddle's order."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from npu_serving.compiler.onnx_session import open_on_cpu
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import ServingError
from tests.support.engines import spec_of, use_pir_converter

COMMON = {"score_threshold": 0.3, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}
GREEDY = {**COMMON, "nms_threshold": 0.4, "normalized": True, "nms_eta": 1.0}
MATRIX = {**COMMON, "post_threshold": 0.2, "normalized": True}
MATRIX |= {"use_gaussian": False, "gaussian_sigma": 2.0}
CHANGES = [
    {},
    {"nms_top_k": 7, "background_label": 1},
    {"keep_top_k": 11, "normalized": False},
    {"score_threshold": 0.99, "keep_top_k": 100},
]
OPERATORS = [
    *(("multiclass_nms3", GREEDY | change) for change in CHANGES),
    *(("matrix_nms", MATRIX | change) for change in [*CHANGES, {"use_gaussian": True}]),
]
SAVE_AND_RUN = """
import json, sys, numpy as np, paddle
folder, operators = sys.argv[1], json.loads(sys.argv[2])
paddle.enable_static()
boxes, scores = paddle.static.data("boxes", [-1, 40, 4]), paddle.static.data("scores", [-1, 3, 40])
outputs = []
for kind, attrs in operators:
    if paddle.framework.in_pir_mode():
        order = {
            "multiclass_nms3": "nms_threshold normalized nms_eta background_label",
            "matrix_nms": "post_threshold use_gaussian gaussian_sigma background_label normalized",
        }[kind]
        values = [attrs[name] for name in f"score_threshold nms_top_k keep_top_k {order}".split()]
        rois = [None] * (kind == "multiclass_nms3")
        outputs += getattr(paddle._C_ops, kind)(boxes, scores, *rois, *values)
    else:
        slots = ["Out", "Index", "RoisNum" if kind == "matrix_nms" else "NmsRoisNum"]
        made = [boxes.block.create_var(dtype=each) for each in ("float32", "int32", "int32")]
        inputs = {"BBoxes": boxes, "Scores": scores}
        boxes.block.append_op(type=kind, inputs=inputs, outputs=dict(zip(slots, made)), attrs=attrs)
        outputs += made
outputs.append(scores + paddle.create_parameter([1], "float32"))  # A model must have a weight.
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
paddle.static.save_inference_model(f"{folder}/model/model", [boxes, scores], outputs, executor)
feed = dict(np.load(f"{folder}/feed.npz"))
results = executor.run(feed=feed, fetch_list=outputs, return_numpy=False)
np.savez(f"{folder}/results.npz", *map(np.array, results))
"""


def crowded_boxes():
    """Four pictures. One has a box twice and a box with swapped corners, and one has nothing."""
    random = np.random.default_rng(0)
    corners = random.uniform(0, 30, (4, 40, 2))
    boxes = np.concatenate([corners, corners + random.uniform(5, 25, (4, 40, 2))], axis=-1)
    boxes[0, 1], boxes[0, 2] = boxes[0, 0], boxes[0, 3, [2, 1, 0, 3]]
    scores = random.uniform(size=(4, 3, 40))
    scores[2] = 0
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


def saved_by_paddle(folder, operators, form):
    np.savez(folder / "feed.npz", **crowded_boxes())
    environment = {**os.environ, "FLAGS_enable_pir_api": str(int(form == "pir"))}
    command = [sys.executable, "-c", SAVE_AND_RUN, folder, json.dumps(operators)]
    subprocess.run(command, env=environment, check=True)
    spec = spec_of(folder / "model")
    return spec, list(np.load(folder / "results.npz").values())


@pytest.mark.parametrize("form", ["pdmodel", pytest.param("pir", marks=pytest.mark.slow)])
def test_every_setting_gives_paddles_rows_indices_and_counts_for_several_pictures(tmp_path, form):
    if form == "pir":
        use_pir_converter()
    spec, expected = saved_by_paddle(tmp_path, OPERATORS, form)

    outputs = open_on_cpu(to_onnx(spec).path)(crowded_boxes())

    assert min(map(len, expected[0:9:3])) > 10
    for tensor, values in zip(spec.signature.outputs, expected, strict=True):
        assert (outputs[tensor.name].dtype, outputs[tensor.name].shape) == (
            values.dtype,
            values.shape,
        )
        assert np.allclose(outputs[tensor.name], values, atol=1e-5), tensor.name


def test_a_threshold_that_adapts_is_left_to_paddle(tmp_path):
    spec, _ = saved_by_paddle(tmp_path, [("multiclass_nms3", GREEDY | {"nms_eta": 0.9})], "pdmodel")

    with pytest.raises(ServingError, match="nms_eta"):
        to_onnx(spec)
