import numpy as np
import onnx
import onnxruntime

from npu_serving.compiler.fp16 import shrink_masks, shrink_variances
from tests.support import onnx_models

NORM = """(float[N, 2] x) => (float[N, 2] y)
    <float[2] scale = {3, 2}, float[2] bias = {1, 1}, float[2] mean = {50, 0},
     float[2] var = {1e8, 4}>
    { y = BatchNormalization(x, scale, bias, mean, var) }"""


def test_a_variance_past_float16_is_brought_within_it_and_the_results_stay(tmp_path):
    model = onnx.load(onnx_models.save(tmp_path, "norm", NORM))

    shrink_variances(model.graph)

    values = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    assert all(np.abs(values[name]).max() < 65504 for name in model.graph.node[0].input[1:])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    [y] = session.run(None, {"x": np.array([[10050, 4]], np.float32)})
    np.testing.assert_allclose(y, [[4, 5]], rtol=1e-5)


def test_a_mask_of_float32s_lowest_value_is_brought_within_float16_and_the_results_stay(tmp_path):
    graph = """(float[N, 3] x, float[N, 3] hidden) => (float[N, 3] y) <float low = {-3.4e38}>
        { bias = Mul(hidden, low)  scores = Add(x, bias)  y = Softmax(scores) }"""
    model = onnx.load(onnx_models.save(tmp_path, "masked", graph))

    shrink_masks(model.graph)

    values = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    assert abs(values[model.graph.node[0].input[1]]) < 65504
    feed = {"x": np.array([[1, 1, 500]], "f"), "hidden": np.array([[0, 0, 1]], "f")}
    [y] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert y.tolist() == [[0.5, 0.5, 0]]
