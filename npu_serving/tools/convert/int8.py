"""Quantises an ONNX graph to int8, as QuantizeLinear and DequantizeLinear pairs, on samples.

The form is the one that TensorRT insists on and the CPU takes too: signed, symmetric, a scale for
each channel of a weight, and biases left as floats.

To rank the nodes by sensitivity, one graph has a switch on every tensor that would be rounded, so
a trial costs a run and no load.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from npu_serving.compiler import onnx_nodes
from npu_serving.compiler.onnx_nodes import set_nodes
from npu_serving.core.errors import bad_setup, one_line
from npu_serving.core.onnxruntime_import import import_onnxruntime
from npu_serving.core.tensors import Array, Tensors
from npu_serving.tools.convert import onnx_files

_OPERATORS = ("Conv", "Gemm", "MatMul")
_OPSET_OF_CHANNEL_SCALES = 13
_SAMPLES_FOR_RANKING = 4
_OPTIONS = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "MatMulConstBOnly": True,
    # The CPU has kernels that give these as floats, which keeps an encoder's outliers.
    "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
}


_STEPS = 127


class Quantiser:
    def __init__(self, model: onnx.ModelProto, samples: Sequence[Tensors], scratch: Path) -> None:
        names = [value.name for value in model.graph.input]
        self._samples = [{name: sample[name] for name in names} for sample in samples]
        self._scratch, self._folded = scratch, scratch / "folded.onnx"
        self._is_large = onnx_files.is_large(model)
        with _as_our_error():
            self._fold(model)

    def candidates(self, kept: Collection[str]) -> list[str]:
        """The nodes that can be int8."""
        graph = onnx_files.load_graph(self._folded).graph
        weights = {each.name for each in graph.initializer if each.data_type == each.FLOAT}
        names = [
            node.name
            for node in graph.node
            if node.op_type in _OPERATORS and node.name not in kept and node.input[1] in weights
        ]
        if not names:
            raise bad_setup("int8 has nothing to act on: no Conv, Gemm or MatMul has fp32 weights")
        return names

    def ranked(self, names: Sequence[str]) -> list[str]:
        """The nodes that are most sensitive to int8 come first."""
        model = onnx_files.load_graph(self._folded)
        rounded = {
            node.name: [node.input[0], *node.output[: node.op_type == "Conv"]]
            for node in model.graph.node
            if node.name in names
        }
        samples = self._samples[:: -(-len(self._samples) // _SAMPLES_FOR_RANKING)]
        with _as_our_error():
            sensitivity = _sensitivity(model, rounded, samples, self._scratch / "switched.onnx")
        return sorted(names, key=lambda name: -sensitivity[name])

    def write(self, names: Sequence[str], path: Path) -> None:
        draft = self._scratch / "int8.onnx"
        draft.with_name("int8.onnx.data").unlink(missing_ok=True)
        with _as_our_error():
            import_onnxruntime().set_default_logger_severity(4)
            from onnxruntime.quantization import quantize_static

            quantize_static(
                self._folded,
                draft,
                _CalibrationReader(self._samples),
                op_types_to_quantize=list(_OPERATORS),
                nodes_to_quantize=list(names),
                per_channel=True,
                use_external_data_format=self._is_large,
                extra_options=dict(_OPTIONS),
            )
        model = onnx_files.load_graph(draft)
        onnx_files.load_weights(model, self._scratch)
        used = {"", *(node.domain for node in onnx_nodes.all_nodes(model.graph))}
        for unused in [each for each in model.opset_import if each.domain not in used]:
            model.opset_import.remove(unused)
        onnx_files.save(model, path)

    def _fold(self, model: onnx.ModelProto) -> None:
        """Batch normalisations join their convolutions first, or each would break the int8 run."""
        source = self._scratch / "source.onnx"
        onnx_files.save(model, source)
        if onnx_nodes.opset_of(model) < _OPSET_OF_CHANNEL_SCALES:
            newer = onnx.version_converter.convert_version(model, _OPSET_OF_CHANNEL_SCALES)
            onnx.save(newer, source)
        options = _session_options()
        options.optimized_model_filepath = str(self._folded)
        if self._is_large:
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, "folded.data")
        _session(source, options)


class _CalibrationReader:
    def __init__(self, samples: Sequence[Tensors]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)


def _session_options() -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return options


def _session(path: Path, options: Any) -> Any:
    # That fusion renames nodes, and keep_fp32 goes by their names.
    return import_onnxruntime().InferenceSession(
        str(path), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


@contextmanager
def _as_our_error() -> Iterator[None]:
    """The tools also log advice that does not apply, such as to do what `_fold` has done."""
    logging.disable(logging.WARNING)
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise bad_setup(f"ONNX Runtime cannot quantise the model: {one_line(error, 250)}") from None
    finally:
        logging.disable(logging.NOTSET)


def _sensitivity(
    model: ModelProto, rounded: Mapping[str, Sequence[str]], samples: Sequence[Tensors], path: Path
) -> dict[str, float]:
    """`rounded` has each node's tensors. `model` is changed, and saved at `path`."""
    tensors = {name for names in rounded.values() for name in names}
    outputs = [value.name for value in model.graph.output]
    _add_switches(model, tensors)
    onnx.save(model, path)
    session = _session(path, _session_options())

    def answers(names: Sequence[str]) -> list[Array]:
        switches = {f"{name}/switch": np.array(name in names) for name in tensors}
        return [each for sample in samples for each in session.run(outputs, {**sample, **switches})]

    exact = answers(())
    return {node: sum(map(_distance, exact, answers(names))) for node, names in rounded.items()}


def _add_switches(model: ModelProto, tensors: set[str]) -> None:
    graph, nodes, waiting = model.graph, [], set(tensors)
    for node in graph.node:
        for slot, name in enumerate(node.input):
            if name in waiting:
                waiting.remove(name)
                nodes.append(_switch(name))
            if name in tensors:
                node.input[slot] = f"{name}/switched"
        nodes.append(node)
    set_nodes(graph, nodes)
    graph.input.extend(
        helper.make_tensor_value_info(f"{name}/switch", TensorProto.BOOL, []) for name in tensors
    )


def _switch(name: str) -> NodeProto:
    def node(kind: str, result: str, *inputs: str, **attributes: Any) -> NodeProto:
        read = [f"{name}/{each}" if each else name for each in inputs]
        return helper.make_node(kind, read, [f"{name}/{result}"], **attributes)

    def branch(*nodes: NodeProto) -> Any:
        return helper.make_graph(nodes, "branch", [], [ValueInfoProto(name=nodes[-1].output[0])])

    rounding = branch(
        node("Abs", "sizes", ""),
        node("ReduceMax", "peak", "sizes", keepdims=0),
        node("Constant", "count", value_float=float(_STEPS)),
        node("Div", "step", "peak", "count"),
        node("Div", "steps", "", "step"),
        node("Round", "whole", "steps"),
        node("Mul", "rounded", "whole", "step"),
    )
    plain = branch(node("Identity", "same", ""))
    return node("If", "switched", "switch", then_branch=rounding, else_branch=plain)


def _distance(exact: Array, got: Array) -> float:
    if exact.shape != got.shape:
        return 1.0
    wanted = exact.astype(np.float64)
    error = np.nansum((got - wanted) ** 2)
    return float(error / (np.nansum(wanted**2) or 1))
