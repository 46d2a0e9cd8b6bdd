"""Rows are batched only if the graph proves that they cannot affect each other."""

import numpy as np
import pytest

from npu_serving.compiler.proofs.rows import why_not_batch
from npu_serving.core.batching import Objection
from tests.compiler.random_graphs import KINDS, Grower, run
from tests.support.engines import onnx_model

BRANCHES = "<then_branch = a () => (float[] p) { p = %s }, else_branch = b () => (float[] q) { q = Abs(x) }>"  # noqa: E501
LOOP = """<body = b (int64 n, bool go, int64[1] old) => (bool more, int64[1] new)
    { more = Identity(go)  new = ReduceMax(k) }>"""
OWN_ROW = """s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) row = Unsqueeze(r, last)
    column = %s at = Concat<axis = 1>(row, column) y = GatherND(x, at)"""
CONSTANTS = (
    "bool flag = {1}, int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {-1}"
)


def objection(nodes):
    graph = f"g (float[N, 4] x, int64[N] k) => (float[] y) <{CONSTANTS}> {{ {nodes} }}"
    return why_not_batch(onnx_model(graph))


def rows_of(shape, count):
    """Each row has a scale of its own, so that one row's extremes show in another's answer."""
    random = np.random.default_rng(count)
    rows = [random.normal(size=(1, *shape)) * (3, 100, 0.5)[n % 3] for n in range(count)]
    return np.concatenate(rows).astype(np.float32)


def keeps_rows_apart(model, shape):
    for count in (2, 3, 4, 6):
        x = rows_of(shape, count)
        together = run(model, {"x": x})
        alone = [run(model, {"x": x[n : n + 1]}) for n in range(count)]
        if together is None or any(each is None or len(each) != 1 for each in alone):
            return False
        for row, expected in zip(together, alone, strict=False):
            margin = 1e-3 * (1 + np.abs(np.nan_to_num(expected)).max())
            is_same = row.shape == expected.shape[1:] and len(together) == count
            if not (is_same and np.allclose(row, expected[0], 0, margin, equal_nan=True)):
                return False
    return True


def test_a_random_graph_that_is_proved_gives_each_row_what_it_gives_alone():
    proved, missed, mixing = 0, 0, 0
    for seed in range(300):
        shape = [(4,), (3, 4), (2, 2, 3)][seed % 3]
        declared = f"float[N, {', '.join(map(str, shape))}] x"
        trials = [{"x": rows_of(shape, count)} for count in (1, 4)]
        graph = Grower(seed, declared, trials).grow(1 + seed % 4, KINDS)
        is_right = keeps_rows_apart(graph.model, shape)
        if why_not_batch(graph.model) is None:
            assert is_right, f"seed {seed}:\n{graph.text}"
            proved += 1
        else:
            missed, mixing = missed + is_right, mixing + (not is_right)

    assert proved > 90 < mixing
    assert missed < proved / 4


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(x) y = Reshape(x, s)",
        OWN_ROW % "ArgMax<axis = 1>(x)",
        "t = Transpose(x) u = Gather(t, first) i = Unsqueeze(first, first) v = Neg(u) "
        "w = ScatterND(t, i, v) y = Transpose(w)",
        "c = NonZero(flag) y = Relu(x)",
        "t = Transpose(x) u = Softmax<axis = 0>(t) y = Transpose(u)",
    ],
)
def test_the_batch_is_followed_through_shapes_and_other_axes(nodes):
    assert objection(nodes) is None


@pytest.mark.parametrize(
    ("nodes", "expected", "words"),
    [
        ("[all] m = ReduceMax(x) y = Div(x, m)", Objection.MIXES, "ReduceMax node 'all' works"),
        ("y = Softmax<axis = 0>(x)", Objection.MIXES, "Softmax node that gives 'y'"),
        ("y = CumSum(x, zero)", Objection.MIXES, "CumSum"),
        ("s = Size(x) n = Cast<to = 1>(s) y = Div(x, n)", Objection.MIXES, "number of rows"),
        (f"m = Softmax<axis = 0>(x) {OWN_ROW % 'ArgMax<axis = 1>(m)'}", Objection.MIXES, "Softmax"),
        ("u = Unsqueeze(k, last) y = ScatterND(x, u, x)", Objection.MIXES, "ScatterND"),
        (
            "c = Constant<value = float[1, 1] {2}>() y = Concat<axis = 1>(x, c)",
            Objection.NO_ROWS,
            "Concat",
        ),
        ("y = Gather(x, k)", Objection.MIXES, "Gather"),
        ("y = Transpose(x)", Objection.NO_ROWS, "first axis of output 'y'"),
        ("y = ReduceSum(x, first)", Objection.NO_ROWS, "ReduceSum"),
        ("y = Concat<axis = 0>(x, x)", Objection.NO_ROWS, "Concat"),
        ("r = Relu(x) y = NonZero(r)", Objection.NO_ROWS, "NonZero"),
        ("y = NonMaxSuppression(x, x)", Objection.NO_ROWS, "NonMaxSuppression"),
        ("y = RandomNormalLike(x)", Objection.UNPROVED, "RandomNormalLike"),
        ("y, s, z = DynamicQuantizeLinear(x)", Objection.MIXES, "DynamicQuantizeLinear"),
        ("y = own.Unheard(x)", Objection.UNPROVED, "Unheard"),
        ("y = If(flag) " + BRANCHES % "Softmax<axis = 0>(x)", Objection.MIXES, "Softmax"),
        (f's = Loop(one, "", first) {LOOP} y = Add(k, s)', Objection.UNPROVED, "Loop"),
        ("c = IsNaN(x) y = If(c) " + BRANCHES % "Neg(x)", Objection.UNPROVED, "If"),
    ],
)
def test_the_node_that_forbids_batching_is_named(nodes, expected, words):
    found = objection(nodes)

    assert found.objection is expected
    assert words in found.reason
