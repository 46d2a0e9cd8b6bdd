"""Checks the CANN toolkit or nnrt: which it is, and whether its libraries load."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from npu_serving.cann.releases import FEATURES, is_cann_release
from npu_serving.cann.toolkit import UNKNOWN_VERSION, Toolkit
from npu_serving.core.errors import ServingError
from npu_serving.devices.probe import ask, folders, output_tail
from npu_serving.devices.sources import RUNTIME_SECONDS
from npu_serving.tools.doctor import check
from npu_serving.tools.doctor.check import DoctorCheck, Status
from npu_serving.tools.doctor.host import DRIVER

_NAME = "libraries"
_ROOT = Path("/usr/local/Ascend")
_STUB_FOLDERS = {"devlib", "stub"}
_DRIVER_LIBRARY = re.compile(r"\blib(ascend_hal|c_sec|drv\w*|devmmap|mmpa|slog)\.so")


def check_toolkit(toolkit: Toolkit | None) -> DoctorCheck:
    if toolkit:
        version = None if toolkit.version == UNKNOWN_VERSION else toolkit.version
        kind = "toolkit" if toolkit.atc else "run time only"
        return check.CANN.check(version, f" ({kind}) in {toolkit.home}")
    places = (_ROOT, *(_ROOT / name for name in ("cann", "ascend-toolkit", "nnrt", "nnae")))
    for place in places:
        if os.access(place, os.F_OK) and not os.access(place, os.R_OK | os.X_OK):
            fix = "join the folder's group, or install CANN again with --install-for-all"
            return DoctorCheck("CANN", "fail", f"this user may not read {place}", fix)
    named = os.environ.get("ASCEND_HOME_PATH")
    where = f"{named} (ASCEND_HOME_PATH), " if named else ""
    fix = "install the CANN toolkit (nnrt is enough for compiled models), or set ASCEND_HOME_PATH"
    return DoctorCheck("CANN", "fail", f"no toolkit or nnrt in {where}{_ROOT} or ~/Ascend", fix)


def check_features(toolkit: Toolkit | None) -> DoctorCheck:
    name = "CANN features"
    if toolkit is None:
        return DoctorCheck(name, "skip", "there is no CANN")
    missing = [feature for feature in FEATURES if feature.is_missing_from(toolkit.version)]
    listed = "; ".join(f"{each.oldest} for {each.name}" for each in missing or FEATURES)
    if missing:
        detail = f"{toolkit.version} is too old for some; they need {listed}"
        return DoctorCheck(name, "warn", detail, check.CANN.fix)
    status: Status = "ok" if is_cann_release(toolkit.version) else "skip"
    return DoctorCheck(name, status, f"the oldest releases are {listed}")


def check_libraries(toolkit: Toolkit | None) -> DoctorCheck:
    """Loads AscendCL as a worker would, and checks which libraries were loaded."""
    if toolkit is None:
        return DoctorCheck(_NAME, "skip", "there is no CANN")
    module, env = "npu_serving.tools.doctor.library_probe", toolkit.environment()
    try:
        found = ask("loading", module, timeout=RUNTIME_SECONDS, env=env, explain=output_tail)
    except ServingError as error:
        return DoctorCheck(_NAME, "fail", error.message, _load_fix(error.message, toolkit))
    if found["lacking"]:
        detail = f"AscendCL lacks {', '.join(found['lacking'])}"
        return DoctorCheck(_NAME, "fail", detail, check.CANN.fix)
    return _judge([Path(path) for path in found["loaded"]], toolkit)


def _load_fix(message: str, toolkit: Toolkit) -> str:
    if _DRIVER_LIBRARY.search(message):
        return (
            f"in a container, add -v {DRIVER}:{DRIVER}:ro; if the driver is elsewhere, "
            "put its lib64/common and lib64/driver on LD_LIBRARY_PATH"
        )
    return f"install CANN again in {toolkit.home}, for {os.uname().machine}"


def _judge(loaded: Sequence[Path], toolkit: Toolkit) -> DoctorCheck:
    for library in loaded:
        if _STUB_FOLDERS & set(library.parts):
            detail = f"{library} is a stub for linking, and hides the real library"
            return DoctorCheck(_NAME, "fail", detail, _remove(library))
    runtime = next((path for path in loaded if path.name.startswith("libascendcl")), None)
    # `latest` is a folder of links into its siblings.
    if runtime and not runtime.is_relative_to(toolkit.home.resolve().parent):
        detail = f"{runtime} is not of the CANN in {toolkit.home}"
        return DoctorCheck(_NAME, "warn", detail, _remove(runtime))
    return DoctorCheck(_NAME, "ok", f"{runtime or 'AscendCL'} loads, with every call that we use")


def _remove(library: Path) -> str:
    entries = folders(os.environ.get("LD_LIBRARY_PATH", ""))
    folder = next((e for e in entries if (e / library.name).resolve() == library), library.parent)
    return f"take {folder} off LD_LIBRARY_PATH"
