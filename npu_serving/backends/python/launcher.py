"""Starts the host in a model's own environment, where our package is not installed.

This file is run by path. Arguments: the host's module, and then the host's own.
"""

import __future__

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_loader
from pathlib import Path

_ROOT = Path(__file__).parents[3]


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str):  # type: ignore[no-untyped-def]
        """Annotations are not evaluated, since they are written for a newer Python."""
        source = self.get_data(self.path)
        return compile(source, self.path, "exec", __future__.annotations.compiler_flag)


class _Finder:
    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if not _is_ours(name):
            return None
        path = _ROOT.joinpath(*name.split("."))
        if path.is_dir():  # A package's own code would import the server's dependencies.
            return ModuleSpec(name, None, is_package=True)
        return spec_from_loader(name, _Loader(name, f"{path}.py"))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "npu_serving"


def main(module: str, *arguments: str) -> None:
    sys.meta_path.insert(0, finder := _Finder())
    host = import_module(module)
    # The model sees only its environment, which may have another release of our package.
    sys.meta_path.remove(finder)
    for name in list(filter(_is_ours, sys.modules)):
        del sys.modules[name]
    host.main(*arguments, has_own_numpy=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
