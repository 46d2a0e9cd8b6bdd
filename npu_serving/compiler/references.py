"""Inputs with a reference's answers, kept in an `.npz` to check another engine or host against."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from npu_serving.compiler.examples import Example, read_arrays
from npu_serving.core.errors import bad_setup
from npu_serving.core.tensors import STRING

VERSION = 1
_VERSION_KEY, _LABEL_KEY = "npu_serving_references", "label"


def write_references(file: BinaryIO, examples: Sequence[Example], label: str) -> None:
    """The keys are `NUMBER/inputs/NAME` and `NUMBER/outputs/NAME`."""
    arrays: dict[str, Any] = {
        f"{number}/{side}/{name}": values.astype(bytes) if values.dtype == STRING else values
        for number, example in enumerate(examples)
        for side, tensors in example._asdict().items()
        for name, values in tensors.items()
    }
    arrays |= {_VERSION_KEY: VERSION, _LABEL_KEY: label}
    np.savez_compressed(file, **arrays)


def read_references(path: Path) -> tuple[list[Example], str]:
    """With the label of the engine that gave them."""
    arrays = read_arrays(path)
    if _VERSION_KEY not in arrays:
        raise bad_setup(f"{path} holds no saved answers; make such a file with compare --save")
    if arrays.pop(_VERSION_KEY) != VERSION:
        raise bad_setup(f"{path} is from a later release; upgrade npu-serving")
    label, found = str(arrays.pop(_LABEL_KEY)), dict[str, dict[str, Any]]()
    for key, values in arrays.items():
        number, side, name = key.split("/", 2)
        tensors = found.setdefault(number, {"inputs": {}, "outputs": {}})[side]
        tensors[name] = values.astype(STRING) if values.dtype.kind == "S" else values
    return [Example(**each) for each in found.values()], label
