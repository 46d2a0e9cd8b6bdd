"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx.parser

_HEAD = '<ir_version: 8, opset_import: ["" : 13]>'


def save(folder, name, graph):
    path = folder / f"{name}.onnx"
    onnx.save(onnx.parser.parse_model(f"{_HEAD} {name} {graph}"), path)
    return path


def affine(folder, width=4):
    """`x` [N, width] gives `doubled` and `negated`."""
    return save(
        folder,
        "affine",
        f"""(float[N, {width}] x) => (float[N, {width}] doubled, float[N, {width}] negated)
        {{ doubled = Add(x, x)  negated = Neg(x) }}""",
    )


def doubling(folder):
    """`x` [N, W] gives `y`, twice as large."""
    return save(folder, "doubling", "(float[N, W] x) => (float[N, W] y) { y = Add(x, x) }")


def any_width(folder):
    """`x` [N, W] gives `y`: each value over the mean of its row, so padding W would show."""
    return save(
        folder,
        "any_width",
        """(float[N, W] x) => (float[N, W] y)
        { mean = ReduceMean<axes = [1]>(x)  y = Div(x, mean) }""",
    )


def slow(folder, size=700, depth=40):
    """`x` [N, 1] gives `y`, equal to x, after enough arithmetic to keep a request in flight."""
    steps = "".join(f"m{step + 1} = MatMul(m{step}, m0) " for step in range(depth))
    return save(
        folder,
        "slow",
        f"""(float[N, 1] x) => (float[N, 1] y) <int64[2] shape = {{{size}, {size}}}>
        {{ nothing = Sub(x, x)  zero = ReduceMax<keepdims = 0>(nothing)
           m0 = Expand(zero, shape)  {steps}
           still_zero = ReduceMax<keepdims = 0>(m{depth})  y = Add(x, still_zero) }}""",
    )


def slow_by_row(folder, size=300, depth=10):
    """As `slow`, but each row does its own arithmetic, so that requests may share a batch."""
    steps = "".join(f"m{step + 1} = MatMul(m{step}, m0) " for step in range(depth))
    return save(
        folder,
        "slow",
        f"""(float[N, 1] x) => (float[N, 1] y)
        <int64[3] shape = {{1, {size}, {size}}}, int64[1] last = {{2}}>
        {{ nothing = Sub(x, x)  zero = Unsqueeze(nothing, last)  m0 = Expand(zero, shape)  {steps}
           most = ReduceMax<axes = [1, 2]>(m{depth})  still_zero = Squeeze(most, last)
           y = Add(x, still_zero) }}""",
    )


def overflowing(folder):
    """`x` [N, 8] gives `y`. Of its 24 nodes, `square` alone gives values too large for fp16."""
    before = "".join(f"a{n + 1} = Add(a{n}, step) " for n in range(10))
    after = "".join(f"b{n + 1} = Add(b{n}, step) " for n in range(10))
    return save(
        folder,
        "overflowing",
        f"""(float[N, 8] a0) => (float[N, 8] y) <float step = {{0.25}}, float gain = {{300.0}}>
        {{ {before} large = Mul(a10, gain)  [square] huge = Mul(large, large)
           [root] b0 = Sqrt(huge)  {after} y = Div(b10, gain) }}""".replace("a0", "x"),
    )


def cancelling(folder):
    """In fp16 nothing overflows, but `lift` drowns `x`, which `drop` then cannot bring back."""
    return save(
        folder,
        "cancelling",
        """(float[N, 8] x) => (float[N, 8] y) <float much = {30000.0}>
        { a = Tanh(x)  [lift] b = Add(a, much)  [drop] c = Sub(b, much)  y = Neg(c) }""",
    )


def rows(count, width=4, seed=0):
    """Distinct rows that fp16 holds exactly, as it does their doubles."""
    return np.random.default_rng(seed).integers(1, 500, (count, width)).astype(np.float32)
