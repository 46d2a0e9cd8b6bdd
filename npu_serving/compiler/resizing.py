"""Makes a copy of a Paddle program that declares another image size.

Paddle ignores the size that a model declares, and stock scripts rely on that. A converter does
not: it builds each variable's declared shape into its graph. So Paddle works them all out anew.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from npu_serving.compiler import cache
from npu_serving.compiler.converters import CHILD_ENVIRONMENT, error_line
from npu_serving.compiler.gears import format_shapes
from npu_serving.compiler.paddle_install import require_paddle
from npu_serving.compiler.paddle_predictor import import_paddle
from npu_serving.core.children import python_module, run_child
from npu_serving.core.errors import one_line, unsupported
from npu_serving.core.spec import Format, ModelSpec, Signature, TensorSpec
from npu_serving.core.tensors import Shapes
from npu_serving.formats.paddle_model import read_program

_GRAPH_FILE = "model.pdmodel"
_TIMEOUT_SECONDS = 600


def takes_images(spec: TensorSpec) -> bool:
    """Whether the input is a batch of images, channels first."""
    return spec.shape is not None and len(spec.shape) == 4 and spec.shape[1] in (1, 3)


def resized(spec: ModelSpec, shapes: Shapes) -> ModelSpec:
    """The model with these shapes for some of its inputs. Raises Cause.UNSUPPORTED if it cannot."""
    if spec.files.format is not Format.PADDLE or spec.signature is None:
        raise unsupported(f"model {spec.name!r} is no .pdmodel, so its input sizes cannot change")
    key = {"model": cache.digest(spec.files), "shapes": format_shapes(shapes)}
    folder = cache.cached(spec.options.cache_dir, "resized", key, partial(_make, spec, shapes))
    new = read_program(Format.PADDLE, folder / _GRAPH_FILE).signature
    by_name = {each.name: each for each in (*new.inputs, *new.outputs)}
    inputs, outputs = (
        tuple(_with_shape_in(by_name, each) for each in tensors)
        for tensors in (spec.signature.inputs, spec.signature.outputs)
    )
    return replace(
        spec,
        files=replace(spec.files, graph=folder / _GRAPH_FILE, compiled=()),
        signature=Signature(inputs, outputs),
    )


def _with_shape_in(graph: Mapping[str, TensorSpec], tensor: TensorSpec) -> TensorSpec:
    shape = graph[tensor.name].shape
    return tensor if shape == tensor.shape else replace(tensor, shape=shape, declared_shape=())


def _make(spec: ModelSpec, shapes: Shapes, folder: Path) -> None:
    require_paddle(f"another image size for model {spec.name!r} needs Paddle")
    arguments = (str(spec.files.graph), json.dumps(shapes), str(folder / _GRAPH_FILE))
    child = run_child(
        python_module(__name__, *arguments),
        timeout=_TIMEOUT_SECONDS,
        env=CHILD_ENVIRONMENT | {"FLAGS_enable_pir_api": "0"},
    )
    if child.status:
        raise unsupported(
            f"model {spec.name!r} cannot be given the shapes {format_shapes(shapes)}: "
            f"Paddle {child.ending}: {one_line(error_line(child.stderr), 300)}"
        )


def _infer_shapes(source: str, shapes: str, target: str) -> None:
    base = import_paddle().base
    program = base.core.ProgramDesc(Path(source).read_bytes())
    for name, shape in json.loads(shapes).items():
        program.block(0).find_var(name.encode()).set_shape(shape)

    def infer(block: Any) -> None:
        for op in map(block.op, range(block.op_size())):
            if op.has_attr("sub_block"):
                infer(program.block(op._block_attr_id("sub_block")))
            elif op.type() not in base.framework.Operator.OP_WITHOUT_KERNEL_SET:
                op.check_attrs()  # This adds the attributes that are newer than the model.
                op.infer_shape(block)

    infer(program.block(0))
    Path(target).write_bytes(program.serialize_to_string())


if __name__ == "__main__":
    _infer_shapes(*sys.argv[1:])
