"""Reads and writes the manifest of the folder of `.om` files that `convert --to om` makes."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.text import read_text
from npu_serving.formats.damage import damaged
from npu_serving.formats.folder import file_named

VERSION = 2
"""Only a folder with a tail for the host is written as 2, so older releases read the others."""
MANIFEST, REFERENCES = "compiled.json", "references.npz"
_KIND = "npu_serving.compiled"
_KEYS = ("chip", "signature", "checksums", "is_detector", "om")


def read_portable(om: Path) -> dict[str, Any] | None:
    """The manifest beside an `.om`, if there is one."""
    if not (path := file_named(om.parent, MANIFEST)):
        return None
    try:
        manifest = json.loads(read_text(path))
        if manifest.get("format") != _KIND:
            return None
        if manifest["version"] not in range(1, VERSION + 1):
            raise bad_setup(f"{path} is of version {manifest['version']}; upgrade npu-serving")
        if absent := [key for key in _KEYS if key not in manifest]:
            raise KeyError(absent[0])
        signature_in(manifest)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, f"it is cut off or was edited ({error})") from None
    return dict(manifest)


def write_portable_manifest(folder: Path, signature: Signature, **facts: Any) -> dict[str, Any]:
    version = VERSION if facts["om"].get("cut") else 1
    manifest = {"format": _KIND, "version": version, **facts, "signature": asdict(signature)}
    text = json.dumps(manifest, indent=1, default=str)
    (folder / MANIFEST).write_text(text)
    return dict(json.loads(text))


def signature_in(manifest: dict[str, Any]) -> Signature:
    sides = (manifest["signature"][side] for side in ("inputs", "outputs"))
    return Signature(*(tuple(map(_tensor, side)) for side in sides))


def _tensor(facts: dict[str, Any]) -> TensorSpec:
    typed = {key: np.dtype(facts[key]) for key in ("dtype", "declared_dtype") if facts[key]}
    sized = {
        key: tuple(facts[key]) for key in ("shape", "declared_shape") if facts[key] is not None
    }
    return TensorSpec(**{**facts, **typed, **sized})
