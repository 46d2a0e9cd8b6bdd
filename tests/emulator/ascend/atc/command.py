"""atc as a command: its output, its litter and its exit status."""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .. import host, om
from .errors import AtcError
from .flags import FLAGS, parse_flags
from .python import find_python_library

_FAILED = 255


def main(arguments):
    version, *words = arguments
    machine = host.enter("atc")
    print("ATC start working now, please wait for a moment.", flush=True)
    if {"--help", "-h"} & set(words):
        print("usage: atc <args>", *(f"  --{flag}" for flag in sorted(FLAGS)), sep="\n")
        return 0
    machine.append("compiles", json.dumps(words))
    try:
        _compile(parse_flags(words), version, machine.atc_faults())
    except AtcError as error:
        print("...\nATC run failed, Please check the detail log, Try 'atc --help' for more.")
        print(error.printed())
        return _FAILED
    print("...\nATC run success, welcome to the next use.\n")
    return 0


def _compile(flags, version, faults):
    if code := faults.get("error"):
        is_python = code in ("EC0010", "E40002")
        text = "Failed to import Python module [No module named 'decorator']." if is_python else ""
        raise AtcError(code, text or "Inner Error!")
    if not os.environ.get("ASCEND_OPP_PATH"):
        raise AtcError("E19999", "Inner Error! ASCEND_OPP_PATH is not set; source set_env.sh.")
    find_python_library()
    with suppress(OSError):
        Path("kernel_meta").mkdir(exist_ok=True)
        Path("fusion_result.json").write_text("null\n")
    time.sleep(faults.get("delay") or 0)
    from .compiler import compile_model  # ONNX is slow to import, and bad flags need none of it.

    description, graph = compile_model(flags, faults)
    path = _output_path(flags["output"], has_host_code=description["has_open_outputs"])
    try:
        om.write(path, {**description, "cann": version}, graph)
    except OSError as error:
        raise AtcError(
            "E19001", f"Failed to open file[{path}]. Reason: {error.strerror}."
        ) from None


def _output_path(stem, has_host_code):
    path = Path(f"{stem}.om").absolute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    # As in the real one, the suffix goes before the first ".om", even in a folder's name.
    suffix = f"_linux_{os.uname().machine}" if has_host_code else ""
    return Path(re.sub(r"(?=\.om)", suffix, str(path), count=1))
