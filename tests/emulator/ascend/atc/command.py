"""atc as a command: its output, its litter and its exit status."""

import json
import os
import re
import time
import zlib
from contextlib import suppress
from pathlib import Path

from .. import host, om
from ..install import ARCH_VARIABLE
from .errors import AtcError, bad_value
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
    from .compiler import compile_model  # ONNX is slow to import, and bad flags need none of it.

    description, graph, kernels = compile_model(flags, version, faults)
    _build_kernels(kernels, flags, faults.get("delay") or 0)
    # Host code ties a file to one processor (ge, atc_tools/CLI_options/--host_env_cpu.md).
    host_cpu = flags.get("host_env_cpu") or os.environ[ARCH_VARIABLE]
    host_cpu = host_cpu if description["has_open_outputs"] else None
    path = _output_path(flags["output"], host_cpu)
    try:
        if flags.get("external_weight", "0") != "0":
            description["weight_file"] = _write_weights(path, graph)
        om.write(path, {**description, "cann": version, "host_cpu": host_cpu}, graph)
    except OSError as error:
        raise AtcError(
            "E19001", f"Failed to open file[{path}]. Reason: {error.strerror}."
        ) from None


def _build_kernels(names, flags, delay):
    """The operator cache keeps them (ge, atc_tools/CLI_options/--op_compiler_cache_dir.md)."""
    if flags.get("op_compiler_cache_mode", "disable") == "disable":
        time.sleep(delay)
        return
    root = flags.get("op_compiler_cache_dir") or Path.home() / "atc_data"
    folder = Path(root, "kernel_cache", flags["soc_version"])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            time.sleep(delay / len(names))
            if not (folder / f"{name}.o").exists():
                (folder / f"{name}.o").touch()
    except OSError as error:
        raise bad_value("op_compiler_cache_dir", root, f"{error.strerror}.") from None


def _write_weights(path, graph):
    """They go in a folder that must stay beside the file (CLI_options/--external_weight.md)."""
    name = f"weight/weight_{zlib.crc32(graph):08x}"
    (path.parent / "weight").mkdir(exist_ok=True)
    (path.parent / name).write_bytes(graph)
    return name


def _output_path(stem, host_cpu):
    path = Path(f"{stem}.om").absolute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    # As in the real one, the suffix goes before the first ".om", even in a folder's name.
    suffix = f"_linux_{host_cpu}" if host_cpu else ""
    return Path(re.sub(r"(?=\.om)", suffix, str(path), count=1))
