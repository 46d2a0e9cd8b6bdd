"""Reads the four sources that know of cards. Each gives its own view, or raises ServingError."""

import os
import re
import shutil
from pathlib import Path

from npu_serving.cann import dcmi
from npu_serving.cann.toolkit import Toolkit
from npu_serving.core.children import run_child
from npu_serving.devices.card import Card
from npu_serving.devices.claims import exclusive_claim
from npu_serving.devices.npu_smi import parse_npu_smi
from npu_serving.devices.numbering import RUNTIME_FILTER, Runtime
from npu_serving.devices.probe import ask, failure, folders, no_answer

DEV = Path("/dev")
MONITOR_SECONDS = 10.0
RUNTIME_SECONDS = 30.0

_DRIVER = Path("/usr/local/Ascend/driver/lib64")
_DRIVER_FOLDERS = (_DRIVER / "driver", _DRIVER / "common", _DRIVER, Path("/usr/local/dcmi"))
_SYSTEM_FOLDERS = (Path("/usr/local/lib"), Path("/usr/lib64"))


def device_nodes(dev: Path | None = None) -> list[int]:
    names = (re.fullmatch(r"davinci([0-9]+)", node.name) for node in (dev or DEV).glob("davinci*"))
    return sorted(int(name[1]) for name in names if name)


def find_dcmi() -> str | None:
    paths = (str(folder / dcmi.LIBRARY) for folder in (*_library_folders(), *_SYSTEM_FOLDERS))
    return next((path for path in paths if os.access(path, os.F_OK)), None)


def find_npu_smi() -> str | None:
    return shutil.which("npu-smi") or shutil.which("npu-smi", path="/usr/local/sbin:/usr/local/bin")


def read_dcmi(library: str) -> list[Card]:
    module = "npu_serving.devices.dcmi_probe"
    found = ask("DCMI", module, library, timeout=MONITOR_SECONDS, env=_driver_environment())
    return [Card(**fields) for fields in found]


def read_npu_smi(program: str) -> list[Card]:
    return parse_npu_smi(run_npu_smi(program))


def run_npu_smi(program: str) -> str:
    command = ["/usr/bin/env", "-u", RUNTIME_FILTER, program, "info"]
    # Two at once disturb each other. The wait covers several servers that start together.
    timeout = 3 * MONITOR_SECONDS
    try:
        with exclusive_claim("npu-smi", timeout):
            finished = run_child(command, timeout=MONITOR_SECONDS, env=_driver_environment())
    except TimeoutError:
        raise no_answer("npu-smi", timeout) from None
    # With one card at fault, it may print the others and still fail.
    if finished.timed_out or (finished.status and "|" not in finished.stdout):
        raise failure("npu-smi", finished, MONITOR_SECONDS)
    return f"{finished.stdout}\n{finished.stderr}"


def read_runtime(toolkit: Toolkit) -> Runtime:
    module = "npu_serving.devices.acl_probe"
    return Runtime(**ask("AscendCL", module, timeout=RUNTIME_SECONDS, env=toolkit.environment()))


def _library_folders() -> list[Path]:
    return [*folders(os.environ.get("LD_LIBRARY_PATH", "")), *_DRIVER_FOLDERS]


def _driver_environment() -> dict[str, str]:
    return {"LD_LIBRARY_PATH": os.pathsep.join(map(str, _library_folders()))}
