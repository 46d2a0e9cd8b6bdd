"""Loads Python files that an operator has put in a folder of plug-ins."""

import importlib.util
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from npu_serving.core.errors import bad_setup, one_line

_PLAIN_NAME = re.compile(r"\w[\w.-]*")


def find_plugin(directory: Path | None, name: str, file: str, alone: bool = True) -> Path | None:
    """`NAME/file`, or else, if it may stand `alone`, `NAME.py`."""
    if directory is None or not _PLAIN_NAME.fullmatch(name):
        return None
    choices = (directory.absolute() / name / file, directory.absolute() / f"{name}.py")
    return next((path for path in choices[: 1 + alone] if path.is_file()), None)


@cache
def import_plugin(path: Path) -> ModuleType:
    """It is imported as a package, so `from . import x` finds the files beside it."""
    name = "npu_serving_plugin_" + re.sub(r"\W", "_", f"{path.parent.name}_{path.stem}")
    spec = importlib.util.spec_from_file_location(
        name, path, submodule_search_locations=[str(path.parent)]
    )
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise bad_setup(
            f"{path} does not import: {type(error).__name__}: {one_line(error)}"
        ) from None
    return module
