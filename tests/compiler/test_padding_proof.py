"""An axis is padded only if the graph proves that the added places change nothing."""

import numpy as np
import pytest

from npu_serving.compiler.gears import Gears
from npu_serving.compiler.proofs.padding import prove_padding
from tests.compiler.random_graphs import KINDS, Grower, masking, run
from tests.support.engines import onnx_model

DECLARED = "float[N, L, 4] x, float[N, L] mask"
GEAR = {"x": (2, 8, 4), "mask": (2, 8)}
CONSTANTS = "int64[1] one = {1}, int64[1] two = {2}, int64 last = {-1}, float unit = {1}"


def proof_of(model):
    return prove_padding(model, {"x": (-1, -1, 4), "mask": (-1, -1)}, [GEAR])


def proof(nodes):
    return proof_of(onnx_model(f"g ({DECLARED}) => (float[] y) <{CONSTANTS}> {{ {nodes} }}", 18))


def request(length):
    """The mask has both values, so that it leaves places open in either polarity."""
    x = np.random.default_rng(length).normal(-1, 2, (2, length, 4)).astype(np.float32)
    return {"x": x, "mask": np.float32([np.arange(length) % 2, np.arange(length) < 2])}


def is_harmless(model, padding):
    gears = Gears((GEAR,), ("x", "mask"), padding)
    for inputs in map(request, (3, 4, 7)):
        padded = {name: np.full(GEAR[name], gears.filler(name), np.float32) for name in GEAR}
        for name, values in inputs.items():
            padded[name][:, : values.shape[1]] = values
        if (expected := run(model, inputs)) is None:
            continue
        shapes = {name: values.shape for name, values in inputs.items()}
        got = gears.cropped({"y": run(model, padded)}, shapes, 0)["y"]
        if got.shape != expected.shape or not np.allclose(got, expected, 2e-3, 2e-3, True):
            return False
    return True


def test_a_random_graph_that_is_proved_gives_the_same_answer_when_padded():
    proved, with_ones, refused = 0, 0, 0
    for seed in range(300):
        graph = Grower(seed, DECLARED, [request(3), request(8)])
        graph.grow(1 + seed % 4, [*KINDS, *[masking] * 12])
        if padding := proof_of(graph.model):
            assert is_harmless(graph.model, padding), f"seed {seed}:\n{graph.text}"
            proved, with_ones = proved + 1, with_ones + bool(padding.ones)
        else:
            refused += 1

    assert proved > 80 < refused
    assert with_ones > 5


@pytest.mark.parametrize(("real", "ones"), [("Identity(mask)", ()), ("Sub(unit, mask)", ("mask",))])
def test_a_mask_is_padded_with_the_value_that_hides_a_place(real, ones):
    padding = proof(
        f"""real = {real} m = Unsqueeze(real, two) t = Sigmoid(x) kept = Mul(t, m)
        total = ReduceSum(kept, one) count = ReduceSum(m, one) y = Div(total, count)"""
    )

    assert (padding.ones, padding.crops) == (ones, ())


def test_an_output_with_a_value_for_each_place_is_cropped():
    assert proof("y = Sigmoid(x)").crops == ((("y", 1), ("x", 1)),)


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param("y = ReduceMean(x, one)", id="a mean"),
        pytest.param("y = ReduceMax(x, one)", id="a maximum, which negative values betray"),
        pytest.param("y = Gather<axis = 1>(x, last)", id="the last step"),
        pytest.param("s = Sigmoid(x) y = ReduceSum(s, one)", id="a sum of what is not zero"),
        pytest.param("y = Softmax<axis = 1>(x)", id="attention with no mask"),
        pytest.param("m = ReduceMean(x, one) y = Sign(m) ", id="a label that seldom varies"),
    ],
)
def test_padding_that_could_change_an_answer_is_not_proved(nodes):
    assert proof(nodes) is None
