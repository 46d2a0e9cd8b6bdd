"""Reads the path that a user gives into a ModelSpec."""

import os
from pathlib import Path

from npu_serving.core.shortages import cannot_read
from npu_serving.core.spec import EngineOptions, Format, ModelFiles, ModelSpec, Signature
from npu_serving.formats import folder, onnx_graph, paddle_weights, portable, prototxt
from npu_serving.formats.boxes import with_box_offsets
from npu_serving.formats.damage import check_is_there
from npu_serving.formats.paddle_model import read_program
from npu_serving.formats.prototxt import overlay


def read_model(path: Path, name: str | None, options: EngineOptions) -> ModelSpec:
    """`path` is a model's folder, or its graph file. Every failure is Cause.BAD_SETUP."""
    # Links stay as they are: a hub's cache links each file to a blob with no suffix.
    path = Path(os.path.normpath(path.expanduser().absolute()))
    marked: set[str] = set()
    try:
        files, signature = _read_files(path)
        if config_path := folder.file_named(files.graph.parent, prototxt.SERVER_CONFIG):
            config = prototxt.read_config(config_path)
            signature = (
                overlay(signature, config, config_path, files.format) if signature else config
            )
            marked = {fetch.public_name for fetch in config.outputs if fetch.has_lod}
    except OSError as error:
        raise cannot_read(error.filename or path, error) from None
    spec = ModelSpec(name or _default_name(path), files, signature, options)
    return with_box_offsets(spec, marked)


def _read_files(path: Path) -> tuple[ModelFiles, Signature | None]:
    form, graph = folder.find_graph(path)
    if form is Format.OM:
        compiled = folder.compiled_in(path) if path.is_dir() else (graph,)
        for file in compiled:
            check_is_there(file)
        manifest = portable.read_portable(graph)
        signature = portable.signature_in(manifest) if manifest else None
        return ModelFiles(form, graph, compiled=compiled), signature
    check_is_there(graph)
    if form is Format.ONNX:
        signature, weights = onnx_graph.read_graph(graph)
    else:
        program = read_program(form, graph)
        signature, weights = program.signature, paddle_weights.find_weights(graph, program)
    return ModelFiles(form, graph, weights, folder.compiled_for(graph)), signature


def _default_name(path: Path) -> str:
    if path.is_dir():
        return path.name
    return path.stem if path.suffix else path.parent.name
