"""Reads a model that takes tensors, which may have come from Hugging Face with a tokenizer."""

from dataclasses import replace
from pathlib import Path

from npu_serving.core.snapshot import Snapshot
from npu_serving.core.spec import EngineOptions, ModelSpec, TextFiles
from npu_serving.formats import read_model
from npu_serving.formats.folder import file_named
from npu_serving.generation.checkpoint.files import Kind, classify, fetch, home_of, text_files


def read_tensor_model(
    given: Path, name: str | None, options: EngineOptions, tokenizer: str | None = None
) -> ModelSpec:
    fetched = fetch(given)
    kind, path = classify(fetched)
    home = home_of(path)
    words = fetch(tokenizer, with_weights=False) if tokenizer else home
    if kind is Kind.ENCODER or path != given.expanduser().absolute():
        name = name or given.absolute().name
    if kind is Kind.ENCODER:
        from npu_serving.generation.graph.encoder import encoder_graph

        path = encoder_graph(str(name), path, options.cache_dir)
    spec = read_model(path, name, options)
    file = file_named(words, "tokenizer.json") if words.is_dir() else words
    if not (file and file.is_file()):
        return spec
    # A graph with no config of its own goes by the one beside its tokenizer.
    home = home if file_named(home, "config.json") else file.parent
    snapshot = Snapshot({file, *text_files(file.parent), *text_files(home)}, options.cache_dir)
    return replace(spec, tokenizer=words, text_files=TextFiles(home, file, snapshot))
