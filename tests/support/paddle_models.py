"""Small real Paddle models, saved by Paddle itself in a child process and kept in the cache.

Each function returns a folder that tests must not change; `copy_of` gives one that they may.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock

from tests.support.paths import CACHE

LINEAR_FORMS = ("separate", "combined", "plain_names", "pdmodel", "pir")
WEIGHTS = np.arange(1, 14, dtype=np.float32).reshape(13, 1) / 10
BIAS = np.float32(0.5)
FEED_TYPES = {
    "int64": 0,
    "float32": 1,
    "int32": 2,
    "float64": 3,
    "int16": 4,
    "float16": 5,
    "uint8": 7,
    "int8": 8,
    "bool": 9,
}
_TYPE_NUMBERS = {**FEED_TYPES, "complex64": 10}
_PIR_FLAG = "FLAGS_enable_pir_api"


def linear_model(form="pdmodel"):
    """float32 `x` [N, 13] gives `price` [N, 1], equal to `linear_answer(x)`."""
    return _built(f"linear_{form}")


def linear_answer(x):
    return np.asarray(x, np.float32) @ WEIGHTS + BIAS


def doubling_model():
    """No parameters and no prototxt: float32 `x` [N, 1] gives one output, 2x."""
    return _built("doubling")


def many_types_model():
    """For each of FEED_TYPES, `in_<type>` [N, 2] gives `out_<type>`, with its columns swapped."""
    return _built("many_types")


def boxes_model():
    """float32 `scores` [N, 5] gives float32 `boxes` [M, 2], equal to `boxes_answer(scores)`."""
    return _built("boxes")


def boxes_answer(scores):
    """One row, (column, score), for each score above 0.5."""
    scores = np.asarray(scores, np.float32)
    rows, columns = np.nonzero(scores > 0.5)
    return np.stack([columns, scores[rows, columns]], axis=1).astype(np.float32)


def lod_model():
    """float32 `words` [tokens, 1] with LoD gives `doubled`, with LoD, and `sums` [sequences, 1]."""
    return _built("lod")


def lookup_model():
    """int64 `ids` [N, 1] gives `vectors` [N, 1, 1], 10 x id. An id past 3 fails in the engine."""
    return _built("lookup")


def unconvertible_model(form="pdmodel"):
    """float32 `x` [N, 3] gives `y`, log(gamma(x)), for which the converter has no operator."""
    return _built("unconvertible_pir" if form == "pir" else "unconvertible")


def upsampling_model():
    """PIR, with no prototxt: `x` [N, 1, H, W] through a leaky ReLU (0.25), doubled in size."""
    return _built("upsampling")


def detector_model():
    """`boxes` [N, 4, 4] and `scores` [N, 2, 4] through multiclass_nms3, as Paddle 2 saved it.

    It gives `found` [M, 6], with LoD, and `counts` [N].
    """
    return _built("detector")


def line_model():
    """A text recogniser that declares `x` [N, 3, 12, 20], and gives `steps` [N, W / 2, 4].

    Paddle runs it at a height of 8 too, and at any width. Padding would change every result.
    """
    return _built("line")


def complex_model():
    """complex64 `z` [N, 2] gives float32 `size`, its absolute value."""
    return _built("complex")


def widened_model(saved_by="3.2"):
    """PIR: `x` [N, 2, 4, 4] through each operator whose attributes Paddle 3.3 saves as doubles.

    The copy that 3.3 saved is `_save(folder, _widened, config=False)`, run in Paddle 3.3.1.
    """
    if saved_by == "3.3":
        return Path(__file__).with_name("saved_by_paddle_3_3")
    return _built("widened")


def copy_of(folder, parent):
    return Path(shutil.copytree(folder, parent / folder.name))


def _built(name):
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    root = CACHE / f"paddle-models-{version}"
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "paddle-models.lock"):
        if not root.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                made = Path(scratch, "models")
                for pir in "01":
                    subprocess.run(
                        [sys.executable, "-m", "tests.support.paddle_models", made],
                        env={**os.environ, _PIR_FLAG: pir},
                        cwd=CACHE.parent,
                        check=True,
                    )
                made.rename(root)
    return root / name


# What follows runs in the child.


def _save(folder, make, config=True):
    """`make` returns the feeds, and the fetches by alias."""
    from paddle import static

    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        feeds, fetches = make()
        executor = static.Executor("cpu")
        executor.run(startup)
        static.save_inference_model(
            str(folder / "model"), feeds, list(fetches.values()), executor, program=main
        )
    if config:
        entries = [_entry("feed", var.name, var.name, var) for var in feeds]
        entries += [_entry("fetch", _name(var), alias, var) for alias, var in fetches.items()]
        (folder / "serving_server_conf.prototxt").write_text("".join(entries))
    return main


def _name(var):
    return "stale_name" if os.environ[_PIR_FLAG] == "1" else var.name


def _entry(role, name, alias, var):
    lod = alias in ("words", "doubled", "found")
    shape = [-1] if lod else [size for size in var.shape if size > 0]
    return (
        f'{role}_var {{\n  name: "{name}"\n  alias_name: "{alias}"\n'
        f"  is_lod_tensor: {str(lod).lower()}\n  {role}_type: {_TYPE_NUMBERS[_type_name(var)]}\n"
        + "".join(f"  shape: {size}\n" for size in shape)
        + "}\n"
    )


def _type_name(var):
    from paddle.base.data_feeder import convert_dtype

    return convert_dtype(var.dtype)


def _parameter(name, value):
    import paddle

    initializer = paddle.nn.initializer.Assign(np.asarray(value, np.float32))
    attr = paddle.ParamAttr(name=name, initializer=initializer)
    return paddle.static.create_parameter(list(np.shape(value)), "float32", attr=attr)


def _append(kind, x, attrs, outputs=("Out",)):
    """An operator that Paddle 3 runs, but whose Python function is gone or refuses `x`."""
    block = x.block
    made = {
        slot: block.create_var(name=f"{kind}_{x.name}.{slot}", dtype=x.dtype) for slot in outputs
    }
    block.append_op(type=kind, inputs={"X": x}, outputs=made, attrs=attrs)
    return made["Out"]


def _linear():
    import paddle

    x = paddle.static.data("x", [-1, 13], "float32")
    weights, bias = _parameter("w", WEIGHTS), _parameter("b", [BIAS])
    return [x], {"price": paddle.nn.functional.linear(x, weights, bias)}


def _doubling():
    import paddle

    x = paddle.static.data("x", [-1, 1], "float32")
    return [x], {"y": x * 2}


def _many_types():
    import paddle

    feeds = [paddle.static.data(f"in_{name}", [-1, 2], name) for name in FEED_TYPES]
    fetches = {}
    for name, feed in zip(FEED_TYPES, feeds, strict=True):
        wide = _cast(feed, "int64" if name == "int64" else "float64")
        fetches[f"out_{name}"] = _cast(paddle.concat([wide[:, 1:], wide[:, :1]], axis=1), name)
    return feeds, fetches


def _cast(x, name):
    from paddle.base.framework import convert_np_dtype_to_dtype_

    attrs = {"in_dtype": x.dtype, "out_dtype": convert_np_dtype_to_dtype_(name)}
    return x if _type_name(x) == name else _append("cast", x, attrs)


def _boxes():
    import paddle

    scores = paddle.static.data("scores", [-1, 5], "float32")
    found = paddle.nonzero(scores > 0.5)
    columns = paddle.cast(found, "float32")[:, 1:]
    values = paddle.gather_nd(scores, found).unsqueeze(1)
    return [scores], {"boxes": paddle.concat([columns, values], axis=1)}


def _lod():
    import paddle

    words = paddle.static.data("words", [-1, 1], "float32", lod_level=1)
    sums = _append("sequence_pool", words, {"pooltype": "SUM"}, ("Out", "MaxIndex"))
    return [words], {"doubled": words * 2, "sums": sums}


def _lookup():
    import paddle

    ids = paddle.static.data("ids", [-1, 1], "int64")
    table = _parameter("table", [[0], [10], [20], [30]])
    return [ids], {"vectors": paddle.nn.functional.embedding(ids, table)}


def _unconvertible():
    import paddle

    x = paddle.static.data("x", [-1, 3], "float32")
    return [x], {"y": paddle.lgamma(x)}


def _upsampling():
    import paddle
    from paddle.nn import functional

    x = paddle.static.data("x", [-1, 1, -1, -1], "float32")
    same = functional.conv2d(x, _parameter("kernel", [[[[1]]]]))
    return [x], {"y": functional.interpolate(functional.leaky_relu(same, 0.25), scale_factor=2)}


def _detector():
    import paddle

    boxes = paddle.static.data("boxes", [-1, 4, 4], "float32")
    scores = paddle.static.data("scores", [-1, 2, 4], "float32")
    types = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    made = {slot: boxes.block.create_var(name=slot, dtype=kind) for slot, kind in types.items()}
    attrs = {"background_label": -1, "score_threshold": 0.5, "nms_threshold": 0.3}
    attrs |= {"nms_top_k": 10, "keep_top_k": 10, "nms_eta": 1.0, "normalized": True}
    inputs = {"BBoxes": boxes, "Scores": scores}
    boxes.block.append_op(type="multiclass_nms3", inputs=inputs, outputs=made, attrs=attrs)
    made["Out"].desc.set_lod_level(1)
    return [boxes, scores], {"found": made["Out"], "counts": made["NmsRoisNum"]}


def _line():
    import paddle
    from paddle.nn import functional

    x = paddle.static.data("x", [-1, 3, 12, 20], "float32")
    kernel = _parameter("kernel", np.random.default_rng(0).normal(0, 0.5, (4, 3, 4, 3)))
    rows = functional.conv2d(x, kernel, stride=(4, 1), padding=(0, 1))
    # As in PP-OCRv4, the window is higher than what is left of a lower image.
    row = functional.avg_pool2d(rows, (3, 2)).squeeze(2)
    centred = row - row.mean(axis=2, keepdim=True)
    return [x], {"steps": functional.softmax(centred.transpose([0, 2, 1]))}


def _complex():
    import paddle

    z = paddle.static.data("z", [-1, 2], "complex64")
    return [z], {"size": paddle.abs(z)}


def _widened():
    import paddle
    from paddle.nn import functional

    x = paddle.static.data("x", [-1, 2, 4, 4], "float32")
    scale, shift = _parameter("scale", [1, 2]), _parameter("shift", [0, 1])
    y = functional.group_norm(x, 2, epsilon=0.5, weight=scale, bias=shift)
    y = functional.pad(functional.leaky_relu(y, 0.25), [1, 1, 1, 1], value=0.75)
    y = functional.interpolate(functional.softplus(y), scale_factor=2)
    return [x], {"y": functional.interpolate(y, scale_factor=2, mode="bilinear")}


def _save_legacy_linear(root):
    from paddle import static

    program = _save(root / "linear_pdmodel", _linear)
    names = {"combined": ("__model__", "__params__"), "plain_names": ("model", "params")}
    for form, (graph, weights) in {**names, "separate": ("__model__", "unused")}.items():
        folder = Path(shutil.copytree(root / "linear_pdmodel", root / f"linear_{form}"))
        (folder / "model.pdmodel").rename(folder / graph)
        (folder / "model.pdiparams").rename(folder / weights)
    (folder / "unused").unlink()
    static.save_vars(static.Executor("cpu"), str(folder), program, program.all_parameters())


def _save_all(root):
    import paddle

    paddle.enable_static()
    if os.environ[_PIR_FLAG] == "1":
        _save(root / "linear_pir", _linear)
        _save(root / "upsampling", _upsampling, config=False)
        _save(root / "unconvertible_pir", _unconvertible)
        _save(root / "widened", _widened, config=False)
        return
    _save_legacy_linear(root)
    _save(root / "doubling", _doubling, config=False)
    for make in (_many_types, _boxes, _lod, _lookup, _unconvertible, _detector, _complex, _line):
        _save(root / make.__name__.lstrip("_"), make)


if __name__ == "__main__":
    _save_all(Path(sys.argv[1]))
