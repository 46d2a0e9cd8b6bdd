"""Caches what comparing a conversion with Paddle has shown.

A new conversion has its verdict in its own entry. A later comparison adds an entry of its own.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from npu_serving.compiler import cache
from npu_serving.compiler.converters import tool_versions
from npu_serving.compiler.examples import own_inputs
from npu_serving.compiler.paddle_install import has_paddle
from npu_serving.core.spec import ModelSpec

_KIND = "comparisons"
_FILE = "verdict-1.json"
"""Raise its number when a conversion that passed must be compared again."""


@dataclass(frozen=True)
class Verdict:
    outcome: str
    """passed, wrong or unchecked."""
    reason: str | None = None
    inputs: str | None = None
    """A checksum of the user's own inputs."""
    tools: dict[str, str] | None = None
    """Their versions. None if the comparison did not reach its end."""

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))


def read_verdict(folder: Path) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads((folder / _FILE).read_bytes()))
    return None


def checksum_of_inputs(spec: ModelSpec) -> str | None:
    arrays = [values for inputs in own_inputs(spec) for values in inputs.values()]
    return cache.digest_of_arrays(arrays) if arrays else None


def keep(spec: ModelSpec, conversion: cache.Key, verdict: Verdict) -> None:
    if verdict.tools is not None:
        key = {**conversion, "file": _FILE, "inputs": verdict.inputs, "tools": verdict.tools}
        cache.note(spec.options.cache_dir, _KIND, key, _FILE, asdict(verdict))


def recall(spec: ModelSpec, conversion: cache.Key) -> Verdict | None:
    """None if it must be compared now. This reads no ONNX file, which a card has no use for."""
    folders = [
        folder
        for kind in (_KIND, "onnx")
        for key, folder in cache.entries(spec.options.cache_dir, kind)
        if conversion.items() <= key.items()
    ]
    for folder in folders:
        cache.keep(folder)
    known = list(filter(None, map(read_verdict, folders)))
    if wrong := next((each for each in known if each.outcome == "wrong"), None):
        return wrong
    inputs, passed = checksum_of_inputs(spec), [each for each in known if each.outcome == "passed"]
    if any(inputs in (None, each.inputs) or not has_paddle() for each in passed):
        return passed[0]
    tried = [each for each in known if each.inputs == inputs and each.tools == tool_versions()]
    return [*passed, *tried][0] if tried else None
