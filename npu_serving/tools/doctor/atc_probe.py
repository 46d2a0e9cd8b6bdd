"""Reports on the python3 that atc uses, which runs it. That may be 3.7, and lack our package.

Its arguments are the modules to try.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import sys
from pathlib import Path


def _fault(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    # The files in this folder must not shadow another package's modules.
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent]
    has_compiler = importlib.util.find_spec("tbe") is not None
    report = {
        "python": list(sys.version_info[:2]),
        "missing": [module for module in sys.argv[1:] if _fault(module)],
        "numpy": getattr(sys.modules.get("numpy"), "__version__", ""),
        "has_compiler": has_compiler,
        "compiler_fault": _fault("tbe") if has_compiler else None,
    }
    print(f"\nreport: {json.dumps(report)}")
