"""The child of `to_onnx`: converts, loads, compares, and writes a report. It may abort."""

import json
import pickle
import sys
from dataclasses import asdict
from importlib import util
from pathlib import Path
from typing import Any

import onnx

from npu_serving.convert import agreement, converters, detectors
from npu_serving.convert.onnx_nodes import all_nodes, opset_of, rename_tensors
from npu_serving.convert.onnx_session import Run, open_on_cpu
from npu_serving.convert.paddle_install import has_paddle
from npu_serving.convert.paddle_operators import put_back
from npu_serving.convert.paddle_predictor import Predictor, import_paddle
from npu_serving.convert.preparation.facts import CannotRewrite
from npu_serving.convert.proofs.rows import why_not_batch
from npu_serving.convert.to_onnx import JOB_FILE, MODEL_FILE, REPORT_FILE, SCRATCH_FOLDER
from npu_serving.core.device import CPU
from npu_serving.core.errors import ServingError, one_line
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.formats.paddle_model import cut_out, stage

_FIRST_OPSET_TRIED = 13
_CONVERTER_FAILED = 255


class _Unusable(Exception):
    pass


def main(folder: Path) -> None:
    spec, extension = pickle.loads((folder / JOB_FILE).read_bytes())
    try:
        if extension:
            _convert_paddle(spec, extension, folder)
        else:
            _check_onnx(spec, folder)
    except _Unusable as reason:
        _write_report(folder, {"refusal": str(reason)})


def _convert_paddle(spec: ModelSpec, extension: Path, folder: Path) -> None:
    assert spec.signature
    graph, weights = stage(spec.files, folder / SCRATCH_FOLDER)
    cuts = cut_out(spec.files.format, graph)
    model = _export(spec, extension, graph, weights)
    fetched = [name for cut in cuts for name in cut.inputs]
    _name_outputs(model, [*(tensor.name for tensor in spec.signature.outputs), *fetched])
    if cuts:
        try:
            put_back(model, cuts)
        except CannotRewrite as reason:
            raise _Unusable(f"does not convert to ONNX: {reason}") from None
    onnx.save(model, folder / MODEL_FILE)
    facts = _facts(model)
    del model
    converted = _load(folder / MODEL_FILE)
    # Written first, since Paddle may crash on made-up inputs, which is no fault of the conversion.
    _write_report(folder, {**facts, "unchecked": "Paddle crashed on made-up inputs"})
    _write_report(folder, {**facts, "unchecked": _compare_with_paddle(spec, converted)})


def _export(spec: ModelSpec, extension: Path, graph: Path, weights: Path) -> onnx.ModelProto:
    if spec.files.format is Format.PIR:
        import_paddle()  # The PIR converter links to Paddle's library.

    # The extension alone: its Python wrapper would import Paddle, and optional optimisers.
    found = util.spec_from_file_location(converters.EXTENSION, extension)
    assert found
    auto_upgrade = verbose = check = experimental = optimise = True
    try:
        exported = util.module_from_spec(found).export(
            *(str(graph), str(weights) if spec.files.weights else "", _FIRST_OPSET_TRIED),
            *(auto_upgrade, verbose, check, experimental, optimise),
            *({}, "onnxruntime", "", str(graph.parents[1] / "weights.bin"), False),
        )
    except (RuntimeError, ValueError, IndexError) as error:
        raise _Unusable(f"does not convert to ONNX: {one_line(error)}") from None
    if not exported:
        sys.exit(_CONVERTER_FAILED)
    return onnx.load_from_string(exported)


def _name_outputs(model: onnx.ModelProto, wanted: list[str]) -> None:
    """The PIR converter numbers the outputs, whatever the program calls them."""
    present = [output.name for output in model.graph.output]
    if set(wanted) <= set(present):
        return
    if len(wanted) != len(present):
        raise _Unusable(f"converts to ONNX with the outputs {present} in place of {wanted}")
    rename_tensors(model.graph, dict(zip(present, wanted, strict=True)))


def _compare_with_paddle(spec: ModelSpec, converted: Run) -> str | None:
    """None if they agree, or the reason that they could not be compared."""
    assert spec.signature
    if not has_paddle():
        return "Paddle is not installed"
    try:
        original = Predictor(spec, CPU, optimised=False)
        difference = agreement.difference(
            spec.signature, original.run, converted, rows_in_any_order=detectors.is_detector(spec)
        )
    except (ServingError, agreement.NoSample) as error:
        return str(error)
    if difference:
        operators = converters.operators_of(spec)
        raise _Unusable(f"converts to ONNX wrongly: {difference} (its operators: {operators})")
    return None


def _check_onnx(spec: ModelSpec, folder: Path) -> None:
    _load(spec.files.graph)
    model = onnx.load(spec.files.graph, "protobuf", load_external_data=False)
    _write_report(folder, {**_facts(model), "unchecked": None})


def _load(path: Path) -> Run:
    try:
        return open_on_cpu(path)
    except ServingError as error:
        raise _Unusable(error.message) from None


def _facts(model: onnx.ModelProto) -> dict[str, Any]:
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    return {
        "opset": opset_of(model),
        "operators": sorted({node.op_type for node in all_nodes(model.graph)}),
        "proofs": {"rows": (found := why_not_batch(model)) and asdict(found)},
    }


def _write_report(folder: Path, report: dict[str, Any]) -> None:
    (folder / REPORT_FILE).write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
