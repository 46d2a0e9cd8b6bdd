"""Proves that no row of a model's outputs depends on another row of its inputs."""

from onnx import ModelProto
from onnx.inliner import inline_local_functions

from npu_serving.compiler.proofs.shapes import ROWS, SymbolicShapes, input_shapes
from npu_serving.compiler.proofs.tensors import ONE, Size, Sizes
from npu_serving.compiler.proofs.tracing import Flaw, SizePosition, Trace, Tracer, Violation
from npu_serving.core.batching import Objection, Unbatchable

_REASONS = {
    Violation.MIXES: "works across the rows",
    Violation.USES_SIZE: "uses the number of rows",
    Violation.NUMBERS: "numbers the rows, and what follows is not known to keep them apart",
    Violation.SIZED_BY_DATA: "has an output shape or a course that depends on the data",
    Violation.NOT_UNDERSTOOD: "is not known to keep rows apart",
}


def why_not_batch(model: ModelProto) -> Unbatchable | None:
    """None if the rows are proved independent. The weights' values are not needed."""
    if model.functions:
        model = inline_local_functions(model)
    inputs, rows = input_shapes(model), Size(1, (ROWS,))
    for name, shape in inputs.items():
        if not shape or shape[0] != rows:
            return Unbatchable(Objection.UNPROVED, f"input {name!r} has no open batch axis")
    shapes = SymbolicShapes(model, inputs)
    tracer = Tracer[None](shapes, ROWS, {name: Trace([SizePosition(0)]) for name in inputs})
    objections = []
    for name in (output.name for output in model.graph.output):
        trace, tensor = tracer.traces.get(name, Trace()), shapes.tensors.get(name)
        because = _because(trace.flaw) if trace.flaw else None
        fault = trace.flaw.fault if trace.flaw else None
        if _shows_other_first_axis(tensor.shape if tensor else None, rows, fault):
            reason = f"the first axis of output {name!r} is not the batch"
            objections.append(
                Unbatchable(Objection.NO_ROWS, f"{reason}: {because}" if because else reason)
            )
        elif because:
            is_shown = fault in (Violation.MIXES, Violation.USES_SIZE)
            objections.append(
                Unbatchable(Objection.MIXES if is_shown else Objection.UNPROVED, because)
            )
        elif [(each.axis, each.outer) for each in trace.positions] != [(0, ONE)]:
            objections.append(
                Unbatchable(Objection.MIXES, f"output {name!r} has the batch in two axes")
            )
    return min(objections, key=lambda each: list(Objection).index(each.objection), default=None)


def _because(flaw: Flaw) -> str:
    return f"{flaw.step} {_REASONS[flaw.fault]}"


def _shows_other_first_axis(shape: Sizes | None, rows: Size, fault: Violation | None) -> bool:
    if shape is None or shape[:1] == (rows,):
        return False
    is_open = bool(shape) and any(name.startswith("?") for name in shape[0].symbols)
    return not is_open or fault in (None, Violation.SIZED_BY_DATA)
