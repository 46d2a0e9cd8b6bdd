"""Matches the ports of compiled files to the model's own tensors. It touches no card."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npu_serving.backends.ascend.layout import OmLayout, Port
from npu_serving.compiler.gears import common_shape
from npu_serving.compiler.om_manifest import CompiledModel
from npu_serving.core.errors import ServingError, unsupported
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, Shape, Shapes

_RENAMED_OUTPUT = re.compile(r".*?:\d+:(.+)", re.DOTALL)


def match_names(
    layout: OmLayout, signature: Signature, compiled: CompiledModel
) -> tuple[list[str], list[str]]:
    """The graph's name for each input of one file, and for each output."""
    feeds = [spec.name for spec in signature.inputs]
    inputs = [compiled.inputs.get(port.name, port.name) for port in layout.inputs]
    if not set(inputs) <= set(feeds):
        inputs = _by_position([name if name in feeds else None for name in inputs], feeds, "input")
    fetches = [spec.name for spec in signature.outputs]
    known = compiled.outputs or fetches
    tails = [_tail(port.name, known) for port in layout.outputs]
    if set(fetches) <= set(tails):
        outputs = [tail or port.name for tail, port in zip(tails, layout.outputs, strict=True)]
    else:
        outputs = _by_position(tails, known, "output")
    if not set(fetches) <= set(outputs):
        outputs = _by_position([n if n in fetches else None for n in outputs], fetches, "output")
    return inputs, outputs


def _tail(port_name: str, names: Sequence[str]) -> str | None:
    """`atc` renames an output to `node:index:name`, and the name may have colons of its own."""
    fitting = (name for name in names if port_name == name or port_name.endswith(f":{name}"))
    return max(fitting, key=len, default=None)


def _by_position(found: Sequence[str | None], names: Sequence[str], side: str) -> list[str]:
    """Ports with no name of ours take the names that are left, in order."""
    left = [name for name in names if name not in found]
    if len(found) != len(names) or len(left) != found.count(None):
        raise unsupported(f"its {len(found)} {side}s do not match the model's: {', '.join(names)}")
    return [name or left.pop(0) for name in found]


def own_signature(layout: OmLayout) -> Signature:
    """For a bare `.om`. The shapes are left to `signature_on_card`, which sees every file."""
    tails = [(m[1] if (m := _RENAMED_OUTPUT.fullmatch(p.name)) else p.name) for p in layout.outputs]
    names = tails if len(set(tails)) == len(tails) else [port.name for port in layout.outputs]
    return Signature(
        tuple(TensorSpec(port.name, port.dtype, None) for port in layout.inputs),
        tuple(TensorSpec(n, p.dtype, None) for n, p in zip(names, layout.outputs, strict=True)),
    )


def signature_on_card(signature: Signature, ports: dict[str, list[Port]]) -> Signature:
    """The model's own, but for inputs that AIPP has changed or whose shape was unknown."""
    inputs = (_on_card(s, ports[s.name]) if s.name in ports else s for s in signature.inputs)
    return replace(signature, inputs=tuple(inputs))


def with_output_shapes(signature: Signature, seen: Sequence[Shapes]) -> Signature:
    """For a bare `.om`: an output's axis is open if it differs between gears or files."""
    outputs = []
    for spec in signature.outputs:
        shapes = [each[spec.name] for each in seen]
        is_known = len(set(map(len, shapes))) == 1 and (OPEN,) not in shapes
        outputs.append(replace(spec, shape=common_shape(shapes) if is_known else None))
    return replace(signature, outputs=tuple(outputs))


def _on_card(spec: TensorSpec, ports: list[Port]) -> TensorSpec:
    if len({len(port.shape) for port in ports}) > 1:
        raise _differs(spec, ports[-1])
    shape = common_shape(port.shape for port in ports)
    if spec.shape is None:
        return replace(spec, shape=shape)
    is_image = len(shape) == len(spec.shape) == 4
    if is_image and ports[0].dtype == np.uint8 and spec.dtype.kind == "f":
        shape = (spec.shape[0], *shape[1:])
        return TensorSpec(spec.name, ports[0].dtype, shape, alias=spec.alias)
    for port in ports:
        if not _compatible(spec.shape, port.shape):
            raise _differs(spec, port)
    return spec


def _compatible(first: Shape, second: Shape) -> bool:
    sizes = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or OPEN in (a, b) for a, b in sizes)


def _differs(spec: TensorSpec, port: Port) -> ServingError:
    return unsupported(
        f"its input {port.name!r} is {list(port.shape)}, and the model's is "
        f"{list(spec.shape or ())}; compile it again from this model"
    )
