"""Runs one comparison: reads the model, opens its two sides, and measures their difference."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from onnx import GraphProto, TensorProto

from npu_serving.compiler import accuracy, detectors, onnx_nodes
from npu_serving.compiler.accuracy import Deviation, Tolerance
from npu_serving.compiler.examples import (
    Example,
    candidates,
    first_taken,
    fitted,
    largest_shapes_first,
    read_examples,
)
from npu_serving.compiler.gear_plans import is_quantised, wanted_shapes, with_rows
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.core.progress import working
from npu_serving.core.spec import EngineOptions, Format, ModelFiles, ModelSpec, Signature
from npu_serving.core.tensors import Shapes, Tensors
from npu_serving.formats import prototxt, read_model
from npu_serving.formats.folder import file_named, graphs_in
from npu_serving.formats.onnx_outline import read_outline
from npu_serving.generation.checkpoint.files import Kind, classify, fetch
from npu_serving.generation.tensor_models import read_tensor_model
from npu_serving.tools.compare.layers import Fp32NodeSearch, Layer, layers_of, live_floats
from npu_serving.tools.compare.servers import KServeSide, open_server
from npu_serving.tools.compare.sides import (
    OtherModelSide,
    SavedSide,
    Side,
    SideChoice,
    SimulatedSide,
)
from npu_serving.tools.local_model import LocalModel
from npu_serving.tools.simulating import SimulatedGraph

_LOOSEST_FIRST = ("int8", "bf16", "fp16", "fp32")


@dataclass
class ComparisonResult:
    """Holds what comparing the candidate with the reference found."""

    model: str
    reference: str
    candidate: str
    tolerance: Tolerance
    examples: list[Example]
    deviations: list[Deviation]
    layers: list[Layer] = field(default_factory=list)
    fix: "Fix | None" = None

    @property
    def objection(self) -> str | None:
        return accuracy.objection(self.deviations, self.tolerance)


@dataclass(frozen=True)
class Fix:
    nodes: list[str] | None
    """None if keeping a few nodes in fp32 does not fix the error."""
    after: ComparisonResult | None


class Comparison:
    """Opens the sides of one model, runs them on the same examples, and judges the result."""

    def __init__(self, spec: ModelSpec, stack: ExitStack) -> None:
        self.spec, self._stack = spec, stack
        self._answers: list[Tensors] = []

    @property
    def signature(self) -> Signature:
        if self.spec.signature is None:
            raise bad_setup(
                f"{self.spec.files.graph} is a bare .om; name its source, and it as --candidate"
            )
        return self.spec.signature

    def open(self, choice: SideChoice) -> Side:
        spec = replace(self.spec, options=choice.options(self.spec.options))
        if choice.url:
            return open_server(choice.url, self.signature, self._stack)
        if choice.path and choice.is_saved:
            return SavedSide(choice.path)
        if choice.is_simulated:
            return SimulatedSide(self._graph, spec.options.keep_fp32)
        if choice.path:
            other = read_tensor_model(choice.path, None, spec.options)
            local = self._stack.enter_context(LocalModel(other, choice.placement))
            precision = choice.precision or _precision_of(other, local)
            return OtherModelSide(local, self.signature, choice.path, precision)
        if spec.files.format is Format.OTHER:
            raise bad_setup(
                "the model is known only by its tensors, so give two addresses or files"
            )
        return self._stack.enter_context(LocalModel(spec, choice.placement))

    def examples(self, reference: Side, candidate: Side | None) -> list[Example]:
        saved = next((each for each in (reference, candidate) if isinstance(each, SavedSide)), None)
        if saved:
            self._check_names(saved)
            return first_taken([[each.inputs for each in saved.examples]], reference.run)
        if path := self.spec.options.accuracy_inputs:
            return first_taken([read_examples(path, self.signature)], reference.run)
        return first_taken(self._made_up(candidate or reference), reference.run)

    def judge(self, reference: Side, candidate: Side, examples: list[Example]) -> ComparisonResult:
        self._answers = [candidate.run(each.inputs) for each in examples]
        known = {reference.precision or "fp32", candidate.precision or "fp16"}
        loosest = next(each for each in _LOOSEST_FIRST if each in known)
        tolerance = accuracy.tolerance_for(loosest, self.spec.options.accuracy_tolerance)
        deviations = self._measure(examples, self._answers)
        return ComparisonResult(
            self.spec.name, reference.label, candidate.label, tolerance, examples, deviations
        )

    def can_show_layers(self, choice: SideChoice) -> bool:
        has_graph = self.spec.files.format not in (Format.OM, Format.OTHER)
        if not has_graph or choice.url or choice.is_saved or choice.placement.backend == "paddle":
            return False
        try:
            return bool(self._graph) and (not choice.path or choice.path.suffix != ".om")
        except ServingError:
            return False

    def layers(self, findings: ComparisonResult, choice: SideChoice) -> list[Layer]:
        """On the first example that fails, against the ONNX graph in fp32 on the CPU."""
        pairs = zip(findings.examples, self._answers, strict=True)
        failing = (each for each, got in pairs if not self._passes(findings.tolerance, each, got))
        inputs, graph = next(failing, findings.examples[0]).inputs, self._graph
        exact = live_floats(graph, inputs)
        options = choice.options(self.spec.options)
        if choice.is_simulated:
            actual = graph.in_fp16(inputs, options.keep_fp32, shows_all=True)(inputs)
        elif choice.path:
            other = read_tensor_model(choice.path, None, options)
            actual = SimulatedGraph(other, _scratch(self._stack)).exact(inputs)
        else:
            options = replace(
                options, batch_gears=(), shape_gears=(), cache_dir=_scratch(self._stack)
            )
            path = graph.save_showing(exact, inputs)
            shown = read_model(path, f"{self.spec.name}'s layers", options)
            with LocalModel(shown, choice.placement) as local:
                actual = local.run(inputs)
        return layers_of(graph.nodes, exact, actual, findings.tolerance)

    def fix(self, findings: ComparisonResult, reference: Side, choice: SideChoice) -> Fix:
        """Found in simulation, and then tried on the candidate itself."""
        options, tolerance = self.spec.options, findings.tolerance
        passes = partial(self._passes, tolerance)
        search = Fp32NodeSearch(self._graph, findings.examples, tolerance, passes)
        with working("searching for nodes to keep in fp32"):
            nodes = search.nodes_to_keep(options.keep_fp32)
        if not nodes:
            return Fix(None, None)
        self.spec = replace(self.spec, options=replace(options, keep_fp32=tuple(nodes)))
        after = self.judge(reference, self.open(choice), findings.examples)
        return Fix(None if after.objection else nodes, after)

    @cached_property
    def _graph(self) -> SimulatedGraph:
        if self.spec.files.format in (Format.OM, Format.OTHER):
            raise bad_setup("to look inside a model, name its source: a Paddle model or ONNX")
        return SimulatedGraph(self.spec, _scratch(self._stack))

    def _made_up(self, side: Side) -> Iterator[list[Tensors]]:
        shapes: list[Shapes] = largest_shapes_first(self.signature)
        if self.spec.options.shape_gears:
            named = wanted_shapes(self.signature, self.spec.options).named
            shapes = [{**shapes[0], **with_rows(each, 1)} for each in named]
        elif isinstance(side, LocalModel):
            shapes = side.shapes
        return candidates(self.signature, shapes)

    def _measure(self, examples: list[Example], answers: list[Tensors]) -> list[Deviation]:
        called = {spec.name: spec.public_name for spec in self.signature.outputs}
        found = accuracy.measure([each.outputs for each in examples], answers, self._gives_boxes)
        return [replace(each, name=called.get(each.name, each.name)) for each in found]

    @cached_property
    def _gives_boxes(self) -> bool:
        return detectors.gives_boxes(self.spec)

    def _passes(self, tolerance: Tolerance, example: Example, answer: Tensors) -> bool:
        return not accuracy.objection(self._measure([example], [answer]), tolerance)

    def _check_names(self, saved: SavedSide) -> None:
        for spec in self.signature.inputs:
            if spec.name not in saved.examples[0].inputs:
                raise bad_setup(
                    f"{saved.label} is of another model: it lacks the input {spec.name!r}"
                )
            fitted(spec, saved.examples[0].inputs[spec.name], saved.label)


def known_by_tensors(name: str, signature: Signature, options: EngineOptions) -> ModelSpec:
    """A model that only servers run."""
    return ModelSpec(name, ModelFiles(Format.OTHER, Path(name)), signature, options)


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npu_serving-")))


def _precision_of(spec: ModelSpec, local: LocalModel) -> str:
    """A converted file does not record its precision, so infer it from the operators."""
    if spec.files.format is not Format.ONNX:
        return local.precision
    operators = to_onnx(spec).operators
    if is_quantised(operators) or any("Integer" in each or "QLinear" in each for each in operators):
        return "int8"
    return "fp16" if _has_fp16(read_outline(spec.files.graph).graph) else local.precision


def _has_fp16(graph: GraphProto) -> bool:
    """Most fp32 encoders have casts too, so only the type that is cast to tells."""
    casts = (node for node in onnx_nodes.all_nodes(graph) if node.op_type == "Cast")
    types = [each.i for node in casts for each in node.attribute if each.name == "to"]
    return TensorProto.FLOAT16 in (*types, *(each.data_type for each in graph.initializer))


def is_decoder(model: str) -> bool:
    return "://" not in model and classify(fetch(model))[0] is Kind.DECODER


def read_compared_model(model: str, options: EngineOptions, stack: ExitStack) -> ModelSpec:
    if "://" in model:
        return known_by_tensors(model, KServeSide(model).signature, options)
    path = Path(model)
    config = path.is_dir() and file_named(path, prototxt.CLIENT_CONFIG)
    if config and not graphs_in(path):
        return known_by_tensors(path.name, prototxt.read_config(config), options)
    if is_decoder(model):
        from npu_serving.tools.convert.decoder import export_decoder

        return read_model(export_decoder(fetch(model), _scratch(stack), "fp32"), path.name, options)
    return read_tensor_model(path, None, options)
