"""A model runs in the server's process only if its graph shows that no input can harm it."""

import numpy as np
import pytest

from npu_serving.compiler.proofs.bounded import bytes_for_a_row
from tests.compiler.random_graphs import KINDS, Grower, run
from tests.support.engines import onnx_model

CONSTANTS = "int64 two = {2}, int64 minus = {-1}, int64 zero = {0}, int64[1] last = {-1}"
LOOP = """<body = b (int64 n, bool go, float[] old) => (bool more, float[] new)
    { more = Identity(go)  new = Neg(old) }>"""


def bound(nodes, inputs="float[N, 4] x, int64[N] k"):
    return bytes_for_a_row(onnx_model(f"g ({inputs}) => (float[] y) <{CONSTANTS}> {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Div(x, x)", 16),
        ("y = Div(k, two)", 8),
        ("r = Relu(x) y = Concat<axis = 1>(r, x)", 16 + 32),
        ("y = Gather(x, k)", 16),
    ],
)
def test_every_tensor_that_a_run_makes_is_counted(nodes, expected):
    assert bound(nodes) == expected


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Div(k, k)",
        "y = Mod(k, minus)",
        "y = Div(k, zero)",
        "t = Transpose(x) y = MatMul(x, t)",
        "u = Unsqueeze(k, last) y = Add(u, k)",
        "y = Reshape(x, k)",
        "y = Expand(x, k)",
        "y = ReduceSum(x, k)",
        "y = Cast<to = 8>(x)",
        "y = own.Unheard(x)",
        f'n = ReduceMax<keepdims = 0>(k) y = Loop(n, "", x) {LOOP}',
    ],
)
def test_what_can_trap_loop_or_grow_has_no_bound(nodes):
    assert bound(nodes) is None


def test_tensors_of_a_fixed_size_have_a_bound_of_their_own():
    assert bound("y = Relu(x)", "float[1000] x") == 0
    assert bound("y = Relu(x)", "float[3000000] x") is None


def test_a_second_open_axis_has_no_bound():
    assert bound("y = Relu(x)", "float[N, L] x") is None


def test_a_random_graph_keeps_to_its_bound_whatever_its_values():
    extremes = np.float32([0, -1, np.nan, np.inf, -np.inf, 3e38, -(2**31), 1e-45])
    proved = 0
    for seed in range(100):
        random = np.random.default_rng(seed)
        trials = [{"x": random.normal(size=(n, 3, 4)).astype(np.float32)} for n in (1, 4)]
        graph = Grower(seed, "float[N, 3, 4] x", trials).grow(1 + seed % 3, KINDS)
        if (row := bytes_for_a_row(graph.model)) is not None:
            proved += 1
            one, many = (
                run(graph.model, {"x": random.choice(extremes, (rows, 3, 4))}) for rows in (1, 50)
            )
            assert one is None or many is None or many.nbytes - one.nbytes <= 49 * row, graph.text
    assert proved > 20
