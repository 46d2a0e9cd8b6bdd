"""Making an ONNX file fit for `atc`, and trying shapes on it.

This loads the whole model twice over, so it runs in a child that takes the memory away with it.
"""

import os
import pickle
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npu_serving.convert.gears import Padding
from npu_serving.convert.gears_padding import Run, prove_padding, takes
from npu_serving.convert.gears_wanted import Wanted
from npu_serving.convert.half_range import shrink_masks, shrink_variances
from npu_serving.convert.halving import check_nodes, name_nodes
from npu_serving.core.children import python_module, run_child
from npu_serving.core.errors import Cause, ServingError, bad_setup, one_line
from npu_serving.core.shortages import check_room
from npu_serving.core.tensors import OPEN, Shapes, Tensors

MODEL_FILE = "model.onnx"
_OLDEST_OPSET, _NEWEST_OPSET = 11, 18
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]{0,100}")
_EXCHANGE = "source.pickle"
_USERS_MISTAKE = 3


@dataclass(frozen=True)
class Source:
    inputs: dict[str, str]
    """For each input that the graph reads, the name that `atc` knows it by."""
    outputs: tuple[str, ...]
    wanted: Wanted
    """In `atc`'s names, and without the guesses that the model refuses."""
    padding: Padding | None


def prepare_source(
    onnx_path: Path, wanted: Wanted, scratch: Path, kept: Sequence[str] = ()
) -> Source:
    """Leaves MODEL_FILE in `scratch`, a private folder."""
    exchange = scratch / _EXCHANGE
    exchange.write_bytes(pickle.dumps((onnx_path.absolute(), wanted, kept)))
    finished = run_child(
        python_module("npu_serving.convert.om_source", str(scratch)),
        env={"ORT_DISABLE_TELEMETRY": "1"},
    )
    if finished.status:
        check_room(scratch, finished.stderr)
        reason = one_line((finished.stderr.strip().splitlines() or [finished.ending])[-1])
        if finished.status == _USERS_MISTAKE:
            raise bad_setup(reason)
        raise ServingError(Cause.UNSUPPORTED, f"cannot prepare {onnx_path} for atc: {reason}")
    return Source(*pickle.loads(exchange.read_bytes()))


def _main(scratch: Path) -> None:
    import onnx

    path, wanted, kept = pickle.loads((scratch / _EXCHANGE).read_bytes())
    model = onnx.load(path, load_external_data=False)
    name_nodes(model.graph)
    try:
        check_nodes(model.graph, kept)
    except ServingError as error:
        print(error, file=sys.stderr)
        sys.exit(_USERS_MISTAKE)
    feeds = [feed for feed in model.graph.input if feed.name in wanted.graph]
    to_dtype = onnx.helper.tensor_dtype_to_np_dtype
    types = {feed.name: to_dtype(feed.type.tensor_type.elem_type) for feed in feeds}
    outputs = tuple(output.name for output in model.graph.output)
    wanted = _renamed(wanted, {name: name for name in types})
    names = _stage(model, feeds, path, scratch)
    del model, feeds
    padding = None
    if any(OPEN in shape[1:] for shape in wanted.graph.values()) and (run := _on_cpu(path)):
        guessed = tuple(shapes for shapes in wanted.guessed if takes(run, types, shapes))
        wanted = replace(wanted, guessed=guessed)
        if not wanted.open_images:
            padding = prove_padding(run, types, wanted.graph, [*wanted.named, *guessed])
    result = (names, outputs, _renamed(wanted, names), padding)
    (scratch / _EXCHANGE).write_bytes(pickle.dumps(result))


def _stage(model: Any, feeds: list[Any], path: Path, scratch: Path) -> dict[str, str]:
    import onnx

    names = {}
    for index, feed in enumerate(feeds):
        name = names[feed.name] = feed.name
        if not _PLAIN_NAME.fullmatch(name):  # `--input_shape` has no way to escape a character.
            feed.name = names[name] = f"npu_serving_input_{index}"
            model.graph.node.insert(0, onnx.helper.make_node("Identity", [feed.name], [name]))
    for location in _external_files(model):
        (scratch / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path.parent / location, scratch / location)
    shrink_variances(model.graph)
    shrink_masks(model.graph)
    onnx.save(_with_usable_opset(model), scratch / MODEL_FILE)
    return names


def _external_files(model: Any) -> set[str]:
    tensors = [
        *(tensor for graph in _graphs(model.graph) for tensor in graph.initializer),
        *(a.t for graph in _graphs(model.graph) for node in graph.node for a in node.attribute),
    ]
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    locations = {os.path.normpath(entry.value) for entry in entries if entry.key == "location"}
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            sys.exit(f"its weights file {location!r} is outside the model's folder")
    return locations


def _graphs(graph: Any) -> list[Any]:
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    return [graph, *(inner for a in attributes if a.HasField("g") for inner in _graphs(a.g))]


def _with_usable_opset(model: Any) -> Any:
    """`atc` takes one operator domain, and exporters declare others that they do not use."""
    from onnx import version_converter

    used = {"", "ai.onnx", *(node.domain for graph in _graphs(model.graph) for node in graph.node)}
    for opset in [opset for opset in model.opset_import if opset.domain not in used]:
        model.opset_import.remove(opset)
    for opset in model.opset_import:
        nearest = min(max(opset.version, _OLDEST_OPSET), _NEWEST_OPSET)
        if opset.domain in ("", "ai.onnx") and nearest != opset.version:
            with suppress(Exception):  # If it cannot be converted, `atc` has the last word.
                return version_converter.convert_version(model, nearest)
    return model


def _on_cpu(path: Path) -> Run | None:
    """None for a model with operators that only `atc` knows."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors have no narrower base.
        return None
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Tensors) -> Tensors | None:
        with suppress(Exception):
            return dict(zip(names, session.run(names, dict(inputs)), strict=True))
        return None

    return run


def _renamed(wanted: Wanted, names: dict[str, str]) -> Wanted:
    """Only the inputs in `names`, and in their order, which `--dynamic_dims` goes by."""

    def rename(shapes: Shapes) -> Shapes:
        return {new: shapes[old] for old, new in names.items()}

    named, guessed = tuple(map(rename, wanted.named)), tuple(map(rename, wanted.guessed))
    return replace(wanted, graph=rename(wanted.graph), named=named, guessed=guessed)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
