"""Finds the files of the model that the user named, as the server finds them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from npu_serving.core.spec import EngineOptions, ModelSpec
from npu_serving.formats import read_model
from npu_serving.formats.damage import damaged
from npu_serving.formats.om_file import read_om
from npu_serving.formats.onnx_outline import read_outline
from npu_serving.formats.portable import read_portable
from npu_serving.generation.checkpoint.files import Kind, classify, fetch
from npu_serving.tools.inspect.onnx_facts import is_garbled

_GARBLED = "a name in it is not UTF-8"


@dataclass(frozen=True)
class InspectedModel:
    """Names the model to inspect, and reads its parts when they are first needed."""

    name: str
    kind: Kind
    path: Path
    options: EngineOptions
    hub_name: str | None
    file_name: str | None
    """If the user picked one file out of a folder."""

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in (Kind.DECODER, Kind.ENCODER)

    @cached_property
    def spec(self) -> ModelSpec:
        """Not of a checkpoint, which has no graph file."""
        with _garbled_names_refused(self.path):
            return read_model(self.path, self.name, self.options)

    @cached_property
    def chips(self) -> set[str]:
        """Those that its `.om` files are for; "" stands for a file that does not say."""
        files = self.spec.files
        if manifest := read_portable(files.graph):
            return {str(manifest["chip"])}
        return {read_om(path).chip for path in files.compiled}

    @cached_property
    def outline(self) -> ModelProto:
        """Of an ONNX file, or of the graph that the server would build from a checkpoint."""
        if not self.is_checkpoint:
            if is_garbled(model := read_outline(self.spec.files.graph)):
                raise damaged(self.spec.files.graph, _GARBLED)
            return model
        from npu_serving.tools.inspect import weightless

        build = weightless.decoder if self.kind is Kind.DECODER else weightless.encoder
        return build(self.path)


def find_model(given: str, options: EngineOptions) -> InspectedModel:
    local, place = Path(given).expanduser().absolute(), fetch(given)
    hub_name = None if place == local else given
    if place.suffix.lower() == ".safetensors" and place.is_file():
        local = place = place.parent
    with _garbled_names_refused(place):
        kind, path = classify(place)
    if place.is_file():
        return InspectedModel(place.stem, kind, path, options, hub_name, place.name)
    return InspectedModel(local.name, kind, path, options, hub_name, None)


@contextmanager
def _garbled_names_refused(path: Path) -> Iterator[None]:
    """The server's readers get such a name as bytes, and raise TypeError."""
    try:
        yield
    except TypeError as error:
        if "bytes" not in str(error):
            raise
        raise damaged(path, _GARBLED) from None
