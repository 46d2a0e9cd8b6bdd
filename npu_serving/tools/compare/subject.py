"""From what the command names to a model to compare."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from npu_serving.core.spec import EngineOptions, ModelSpec
from npu_serving.formats import prototxt, read_model
from npu_serving.formats.folder import file_named, graphs_in
from npu_serving.generation.checkpoint.files import Kind, classify, fetch
from npu_serving.generation.opening import read_tensor_model
from npu_serving.tools.compare.comparison import known_by_tensors
from npu_serving.tools.compare.servers import KServe


def is_decoder(model: str) -> bool:
    return "://" not in model and classify(fetch(model))[0] is Kind.DECODER


def read_subject(model: str, options: EngineOptions, stack: ExitStack) -> ModelSpec:
    if "://" in model:
        return known_by_tensors(model, KServe(model).signature, options)
    path = Path(model)
    config = path.is_dir() and file_named(path, prototxt.CLIENT_CONFIG)
    if config and not graphs_in(path):
        return known_by_tensors(path.name, prototxt.read_config(config), options)
    if is_decoder(model):
        from npu_serving.tools.convert.decoder import export_decoder

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npu_serving-")))
        return read_model(export_decoder(fetch(model), folder, "fp32"), path.name, options)
    return read_tensor_model(path, None, options)
