"""Seeded random ONNX graphs. Each node acts on a random axis, be it the batch or any other."""

import random
from itertools import count

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tests.support.engines import onnx_model

END = 2**62


def run(model, inputs):
    """None if ONNX Runtime refuses the model or the inputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return session.run(["y"], inputs)[0]
    except Exception:  # Its errors have no common base.
        return None


class Grower:
    """Adds one random step after another, and keeps those that run on all of `trials`."""

    def __init__(self, seed, declared, trials, start="t0 = Identity(x)"):
        self._random, self._numbers = random.Random(seed), count(1)
        self._declared, self._trials = declared, trials
        self._weights = np.random.default_rng(seed)
        self._constants, self._nodes = [], [start]
        self._tensors = ["t0"]
        self.shapes = self._shapes_of(self._nodes, "t0")
        """Of the last tensor, in each trial."""

    @property
    def text(self):
        return "\n".join(self._nodes)

    @property
    def model(self):
        return self._model(self._nodes, self._tensors[-1])

    def grow(self, steps, kinds):
        for _ in range(8 * steps):
            if len(self._tensors) > steps:
                break
            name = f"t{next(self._numbers)}"
            call = self._random.choice(kinds)(self, self._tensors[-1])
            nodes = [*self._nodes, call.replace("$", f"{name}_").replace("@", name)]
            if shapes := self._shapes_of(nodes, name):
                self._nodes, self.shapes = nodes, shapes
                self._tensors.append(name)
        return self

    def _shapes_of(self, nodes, last):
        model = self._model(nodes, last)
        results = [run(model, inputs) for inputs in self._trials]
        are_usable = all(
            each is not None and each.ndim and 0 < each.size < 9000 for each in results
        )
        return [each.shape for each in results] if are_usable else None

    def _model(self, nodes, last):
        body = " ".join(nodes)
        model = onnx_model(
            f"g ({self._declared}) => (float y) {{ {body} y = Identity({last}) }}", 18
        )
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, None))
        model.graph.initializer.extend(each for each in self._constants if each.name in body)
        return model

    @property
    def rank(self):
        return len(self.shapes[0])

    def pick(self, *choices):
        return self._random.choice(choices)

    def axis(self):
        return self._random.randrange(-self.rank, self.rank)

    def order(self):
        return self._random.sample(range(self.rank), self.rank)

    def earlier(self):
        return self._random.choice(self._tensors)

    def constant(self, values, dtype="int64"):
        name = f"c{len(self._constants)}c"
        self._constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def weights(self, *shape):
        return self.constant(self._weights.normal(size=shape), "float32")


def unary(g, t):
    return f"@ = {g.pick('Tanh', 'Neg', 'Sigmoid', 'Abs', 'Relu', 'Sin')}({t})"


def binary(g, t):
    return f"@ = {g.pick('Add', 'Sub', 'Mul', 'Max')}({t}, {g.earlier()})"


def bias(g, t):
    return f"@ = {g.pick('Add', 'Mul')}({t}, {g.weights(*g.pick((), g.shapes[0][-1:]))})"


def reduction(g, t):
    kind = g.pick("Sum", "Mean", "Max", "Min", "L2")
    return f"@ = Reduce{kind}<keepdims = {g.pick(0, 1, 1)}>({t}, {g.constant([g.axis()])})"


def centring(g, t):
    axes = g.pick(f", {g.constant([g.axis()])}", f", {g.constant([g.axis()])}", "")
    return f"$m = Reduce{g.pick('Mean', 'Max')}({t}{axes}) @ = Sub({t}, $m)"


def clipping_seldom(g, t):
    """Made-up inputs seldom reach the limit, at which all values are scaled together."""
    axes = g.pick(f", {g.constant([g.axis()])}", "")
    return f"$m = ReduceMax({t}{axes}) $l = Max($m, {g.constant(40, 'f')}) @ = Div({t}, $l)"


def along_an_axis(g, t):
    return f"@ = {g.pick('Softmax', 'LogSoftmax', 'LpNormalization')}<axis = {g.axis()}>({t})"


def running_sum(g, t):
    return f"@ = CumSum<reverse = {g.pick(0, 1)}>({t}, {g.constant(g.axis())})"


def layer_norm(g, t):
    axis = g.axis()
    return f"@ = LayerNormalization<axis = {axis}>({t}, {g.weights(*g.shapes[0][axis:])})"


def best(g, t):
    return g.pick(
        f"$i = ArgMax<axis = {g.axis()}>({t}) @ = Cast<to = 1>($i)",
        f"@, $i = TopK<axis = {g.axis()}>({t}, {g.constant([1])})",
        f"$i = ArgMax<axis = {(a := g.axis())}>({t}) @ = GatherElements<axis = {a}>({t}, $i)",
    )


def transposition(g, t):
    return f"@ = Transpose<perm = {g.order()}>({t})"


def there_and_back(g, t):
    order = g.order()
    back = [order.index(axis) for axis in range(g.rank)]
    inner = g.pick(along_an_axis, running_sum, unary)(g, "$t").replace("@", "$u")
    return f"$t = Transpose<perm = {order}>({t}) {inner} @ = Transpose<perm = {back}>($u)"


def reshaping(g, t):
    last = g.shapes[0][-1]
    shape = g.pick([0, -1], [-1, last], [last, -1], [0, 2, -1], [-1, 2], [2, -1, 2], [0, 0, 1, -1])
    return g.pick(
        f"@ = Reshape({t}, {g.constant(shape)})",
        f"@ = Flatten<axis = {g.axis()}>({t})",
        f"$s = Shape({g.earlier()}) @ = Reshape({t}, $s)",
    )


def reshaping_and_back(g, t):
    shape = g.constant(g.pick([-1, 2], [2, -1], [-1, g.shapes[0][-1]], [0, -1], [-1, 3], [4, -1]))
    inner = f"{g.pick('Softmax', 'LpNormalization')}<axis = {g.pick(0, 1, 1)}>"
    return f"$r = Reshape({t}, {shape}) $u = {inner}($r) $s = Shape({t}) @ = Reshape($u, $s)"


def new_axis(g, t):
    return f"@ = {g.pick('Unsqueeze', 'Squeeze')}({t}, {g.constant([g.axis()])})"


def slicing(g, t):
    start, end, step = g.pick((0, END, 1), (0, 1, 1), (-1, END, 1), (-1, -END, -1), (0, END, 2))
    parts = ", ".join(g.constant([each]) for each in (start, end, g.axis(), step))
    return f"@ = Slice({t}, {parts})"


def gathering(g, t):
    return f"@ = Gather<axis = {g.axis()}>({t}, {g.constant(g.pick(0, -1, [0], [0, 0]))})"


def shifting(g, t):
    axis = g.constant([g.axis()])
    cut = f"{g.constant([0])}, {g.constant([-1])}, {axis}"
    return f'$p = Pad({t}, {g.constant([1, 0])}, "", {axis}) @ = Slice($p, {cut})'


def repeating(g, t):
    repeats = [g.pick(1, 1, 2) for _ in range(g.rank)]
    return g.pick(
        f"@ = Tile({t}, {g.constant(repeats)})",
        f"@ = Concat<axis = {g.axis()}>({t}, {g.earlier()})",
        f"$s = Shape({g.earlier()}) @ = Expand({t}, $s)",
        f"$a, @ = Split<axis = {g.axis()}, num_outputs = 2>({t})",
    )


def product(g, t):
    swapped = [*range(g.rank - 2), *range(g.rank)[:-3:-1]]
    equation = g.pick("...i,...i->...", "ai,bi->ai", "abc,adc->abd")
    return g.pick(
        f"@ = MatMul({t}, {g.weights(g.shapes[0][-1], 4)})",
        f"$t = Transpose<perm = {swapped}>({t}) $s = MatMul({t}, $t) @ = MatMul($s, {t})",
        f'@ = Einsum<equation = "{equation}">({t}, {t})',
        f"@ = Gemm<transA = {g.pick(0, 1)}, transB = {g.pick(0, 1)}>({t}, {g.earlier()})",
    )


def convolution(g, t):
    return g.pick(
        f"@ = Conv<pads = [1, 1]>({t}, {g.weights(2, g.shapes[0][g.rank > 1], 3)})",
        f"@ = MaxPool<kernel_shape = [2], pads = [0, 1]>({t})",
        f"@ = GlobalAveragePool({t})",
        f"@ = Trilu<upper = {g.pick(0, 1)}>({t})",
    )


def using_a_size(g, t):
    size = f"$s = Shape({t}) $n = Gather($s, {g.constant(g.axis())})"
    places = f"$r = Range({g.constant(0)}, $n, {g.constant(1)}) $f = Cast<to = 1>($r)"
    return g.pick(
        f"{size} $f = Cast<to = 1>($n) @ = Div({t}, $f)",
        f"{size} {places} @ = Add({t}, $f)",
        f"{size} {places} $u = Unsqueeze($f, {g.constant([1])}) @ = Add({t}, $u)",
        f"$s = Shape({t}) $z = ConstantOfShape($s) @ = Add({t}, $z)",
    )


def choosing(g, t):
    return f"$c = Greater({g.earlier()}, {g.weights()}) @ = Where($c, {t}, {g.earlier()})"


def masking(g, t):
    """With the input `mask`, taken to mark either the real places or the padded ones."""
    axes = g.constant(g.pick([2], [2], [1]))
    mask = f"$m = Unsqueeze(mask, {axes})" if g.rank == 3 else "$m = Identity(mask)"
    other = f"$o = Sub({g.constant(1, 'f')}, $m)"
    used, low = g.pick("$m", "$o"), g.constant(g.pick(-1e4, -1e9, -3.0), "f")
    scored = g.pick(
        f"$l = Mul({used}, {low}) $s = Add({t}, $l)",
        f"$b = Cast<to = 9>({used}) $s = Where($b, {low}, {t})",
    )
    axis = g.pick(1, 1, g.axis())
    total = f"Reduce{g.pick('Sum', 'Sum', 'Mean', 'Max')}($p, {g.constant([axis])})"
    return g.pick(
        f"{mask} {other} @ = Mul({t}, {used})",
        f"{mask} {other} $p = Mul({t}, {used}) @ = {total}",
        f"{mask} {other} {scored} @ = Softmax<axis = {axis}>($s)",
        f"{mask} {other} {scored} $w = Softmax<axis = {axis}>($s) $p = Mul($w, {t}) @ = {total}",
    )


KINDS = [
    *(along_an_axis, best, bias, binary, centring, choosing, clipping_seldom, convolution),
    *(gathering, layer_norm, new_axis, product, reduction, repeating, reshaping),
    *(reshaping_and_back, running_sum, shifting, slicing, there_and_back, transposition, unary),
    using_a_size,
]
