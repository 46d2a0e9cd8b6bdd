"""Proves that no row of a model's outputs depends on another row of its inputs."""

from onnx import ModelProto
from onnx.inliner import inline_local_functions

from npu_serving.compiler.proofs.shapes import ROWS, SymbolicShapes, input_shapes
from npu_serving.compiler.proofs.tensors import ONE, Size, Sizes
from npu_serving.compiler.proofs.tracing import SizePosition, Trace, Tracer, Violation
from npu_serving.core.batching import Objection, Unbatchable

_ROWS = Size(1, (ROWS,))


def why_not_batch(model: ModelProto) -> Unbatchable | None:
    """None if the rows are proved independent. The weights' values are not needed."""
    if model.functions:
        model = inline_local_functions(model)
    inputs = input_shapes(model)
    for name, shape in inputs.items():
        if not shape or shape[0] != _ROWS:
            return Unbatchable(Objection.UNPROVED, f"input {name!r} has no open batch axis")
    shapes = SymbolicShapes(model, inputs)
    tracer = Tracer[None](shapes, ROWS, {name: Trace([SizePosition(0)]) for name in inputs})
    objections = []
    for name in (output.name for output in model.graph.output):
        trace, tensor = tracer.traces.get(name, Trace()), shapes.tensors.get(name)
        if found := _objection(name, trace, tensor.shape if tensor else None):
            objections.append(found)
    return min(objections, key=lambda each: list(Objection).index(each.objection), default=None)


def _objection(name: str, trace: Trace[None], shape: Sizes | None) -> Unbatchable | None:
    fault = trace.flaw.fault if trace.flaw else None
    because = f"{trace.flaw.step} {trace.flaw.fault.value}" if trace.flaw else None
    if _shows_other_first_axis(shape, fault):
        reason = f"the first axis of output {name!r} is not the batch"
        return Unbatchable(Objection.NO_ROWS, f"{reason}: {because}" if because else reason)
    if because:
        is_shown = fault in (Violation.MIXES, Violation.USES_SIZE)
        return Unbatchable(Objection.MIXES if is_shown else Objection.UNPROVED, because)
    if [(each.axis, each.outer) for each in trace.positions] != [(0, ONE)]:
        return Unbatchable(Objection.MIXES, f"output {name!r} has the batch in two axes")
    return None


def _shows_other_first_axis(shape: Sizes | None, fault: Violation | None) -> bool:
    if shape is None or shape[:1] == (_ROWS,):
        return False
    is_open = bool(shape) and any(name.startswith("?") for name in shape[0].symbols)
    return not is_open or fault in (None, Violation.SIZED_BY_DATA)
