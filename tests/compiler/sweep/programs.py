"""Saves the expressions of cases.txt as Paddle models. FLAGS_enable_pir_api chooses the form."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np

_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_WIDE = [0, 1e-3, 0.1, 0.5, 0.7, 1, 1.5, 2, 2.5, 3, 4.4, 6, 7, 19, 25, 100, 850]


def cases(form):
    for line in Path(__file__).with_name("cases.txt").read_text().splitlines():
        only, line = re.fullmatch(r"(?:(pdmodel|pir): )?(.*)", line).groups()
        if line and not line.startswith("#") and only in (None, form):
            parts = _CHOICE.split(line)
            choices = [part.split("|") if at % 2 else [part] for at, part in enumerate(parts)]
            yield from map("".join, product(*choices))


def saved(models, form):
    """Saves each folder's expressions in a child. The folder also gets their inputs, feed.npz."""
    job = json.dumps({str(folder): expressions for folder, expressions in models.items()})
    environment = {**os.environ, "FLAGS_enable_pir_api": str(int(form == "pir"))}
    subprocess.run([sys.executable, __file__, job], env=environment, check=True)
    return list(models)


def save(expressions, folder):
    """One model for all the expressions. Returns its inputs, and each output's expression."""
    import paddle

    paddle.enable_static()
    paddle.seed(0)
    main, start = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, start):
        names = Names(paddle)
        scope = {name: getattr(names, name) for name in dir(names)}
        results = [(e, y) for e in expressions for y in paddle.utils.flatten(eval(e, scope))]
        origins, outputs = zip(*results, strict=True)
        # A model must have an input and a weight.
        outputs = [*map(paddle.assign, outputs), names.x(2, 1) + names.w(1)]
        executor = paddle.static.Executor("cpu")
        executor.run(start)
        paddle.static.save_inference_model(f"{folder}/model", names.feeds, outputs, executor)
    return names.values, origins


class Names:
    """What an expression may use. An input's first axis is open."""

    def __init__(self, paddle):
        self.P, self.F, self.V, self.np = paddle, paddle.nn.functional, paddle.vision.ops, np
        self.feeds, self.values, self._random = [], {}, np.random.default_rng(0)

    def given(self, values, shape=None):
        name = f"x{len(self.feeds)}"
        self.feeds.append(self.P.static.data(name, shape or [-1, *values.shape[1:]], values.dtype))
        self.values[name] = values
        return self.same()

    def same(self):
        """The last input again."""
        return self.feeds[-1]

    def x(self, *shape, dtype="float32"):
        return self.given(self._random.normal(0, 2, shape).astype(dtype))

    def sized(self, *shape):
        """Its length, or its height and width, are open too."""
        axes = [-1, shape[1], -1, -1] if len(shape) == 4 else [-1, -1, *shape[2:]]
        return self.given(self._random.normal(0, 2, shape).astype("float32"), axes)

    def wide(self):
        return self.given(np.float32([_WIDE, np.negative(_WIDE)]))

    def positive(self, *shape):
        return self.given(self._random.uniform(0.1, 3, shape).astype("float32"))

    def ints(self, low, high, *shape, dtype="int64"):
        return self.given(self._random.integers(low, high, shape, dtype))

    def big(self, *shape, dtype="int64"):
        """Integers that float32 cannot hold."""
        return self.ints(2**25, 2**40 if dtype == "int64" else 2**27, *shape, dtype=dtype)

    def flags(self, *shape):
        return self.given(self._random.random(shape) < 0.5)

    def regions(self, count):
        """Boxes, of which one is thinner than a pixel and one crosses the edge."""
        corners = self._random.uniform(0, 6, (count, 2))
        boxes = np.hstack([corners, corners + self._random.uniform(2, 6, (count, 2))])
        boxes[:2] = [[3, 3, 3.4, 7], [-2, 5, 9, 30]]
        return self.given(boxes.astype("float32"))

    def w(self, *shape, fill=None):
        drawn = self._random.normal(size=shape) if fill is None else np.full(shape, fill)
        values = self.P.nn.initializer.Assign(drawn.astype("float32"))
        return self.P.create_parameter(shape, "float32", default_initializer=values)

    def op(self, kind, results=None, **settings):
        """An operator of Paddle 1 or 2 that has no function now. Its inputs have capitals."""
        block = self.P.static.default_main_program().current_block()
        inputs = {name: settings.pop(name) for name in list(settings) if name[0].isupper()}
        if "_interp" in kind:
            settings["interp_method"] = kind.partition("_")[0]
        results = results or {"Out": "float32"}
        made = {slot: block.create_var(dtype=dtype) for slot, dtype in results.items()}
        block.append_op(type=kind, inputs=inputs, outputs=made, attrs=settings)
        return list(made.values()) if len(made) > 1 else next(iter(made.values()))

    def nms(self, scores, top_k, size=1):
        """Of four boxes that lie apart. `scores` are [N, 1, 4]."""
        corners = np.arange(16).reshape(4, 4) * size
        boxes = self.w(1, 4, 4, fill=corners) + scores.transpose([0, 2, 1]) * 0
        if self.P.framework.in_pir_mode():
            settings = (0.3, top_k, 100, 0.5, True, 1.0, -1)
            return self.P._C_ops.multiclass_nms3(boxes, scores, None, *settings)[0]
        settings = {"score_threshold": 0.3, "nms_threshold": 0.5, "nms_eta": 1.0}
        settings |= {"nms_top_k": top_k, "keep_top_k": 100, "background_label": -1}
        results = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
        return self.op(
            "multiclass_nms3", results, BBoxes=boxes, Scores=scores, normalized=True, **settings
        )[0]

    def recurrent(self, kind, layers, direction, lengths=False, state=False, **settings):
        layer = getattr(self.P.nn, kind)(4, 3, layers, direction, **settings)
        layer.eval()
        first = None
        if state:
            first = self.x(5, 1, 3).transpose([1, 0, 2])
            first = [first, first * 2] if kind == "LSTM" else first
        counts = self.given(np.int64([5, 2, 1, 0, 3])) if lengths else None
        return layer(self.sized(5, 5, 4), first, counts)


if __name__ == "__main__":
    for folder, expressions in json.loads(sys.argv[1]).items():
        np.savez(Path(folder, "feed.npz"), **save(expressions, folder)[0])
