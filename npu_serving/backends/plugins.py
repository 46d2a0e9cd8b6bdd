"""Finds third parties' backends: a file in `--backend-directory`, or an installed entry point."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, cast

from npu_serving.backends.interface import Build, Instance
from npu_serving.core.device import Device
from npu_serving.core.plugins import find_plugin, import_plugin
from npu_serving.core.spec import ModelSpec

ENTRY_POINTS = "npu_serving.backends"
BUILT_IN = {"pytorch": "torchscript", "openvino": "openvino"}
"""Our own backends that are loaded as plug-ins are: the name in a config, and the module."""


@dataclass(frozen=True)
class Plugin:
    """Is a third party's backend, which is imported when it first builds a model."""

    name: str
    file: Path | None
    """None for an entry point."""

    def build(self, spec: ModelSpec, device: Device) -> Build:
        made: Build = self._import().build(spec, device)
        opener = partial(_open, self, pickle.dumps(made.open)) if made.isolated else made.open
        # With a reason here, it is never run on the event loop, where it might block.
        return replace(made, open=opener, why_not_batch="its config decides")

    def _import(self) -> Any:
        if self.file:
            return import_plugin(self.file)
        return metadata.entry_points(group=ENTRY_POINTS)[self.name].load()


def find_backend(name: str, directory: Path | None) -> Plugin | None:
    file = find_plugin(directory, name, "backend.py")
    return Plugin(name, file) if file or name in installed() else None


def installed() -> set[str]:
    return metadata.entry_points(group=ENTRY_POINTS).names


def _open(plugin: Plugin, pickled: bytes, device: Device) -> Instance:
    """In a worker, which must import the plug-in before it can name its classes."""
    plugin._import()
    return cast(Callable[[Device], Instance], pickle.loads(pickled))(device)
