"""The findings as JSON, and the fuller file that goes with a bug report."""

import io
import json
import os
import platform
import tarfile
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from npu_serving import __version__
from npu_serving.core.errors import Cause, ServingError
from npu_serving.tools.doctor.check import DoctorCheck
from npu_serving.tools.doctor.examine import best_device
from npu_serving.tools.doctor.host import HostFacts, setting
from npu_serving.tools.doctor.logs import recent_logs
from npu_serving.tools.doctor.scrub import scrub
from npu_serving.tools.doctor.system import glibc_version

FORMAT = 1

_MEMBER = "npu-serving-doctor.json"
_PACKAGES = (
    *("numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "protobuf"),
    *("paddle2onnx", "paddlepaddle", "paddlepaddle-gpu", "paddle-custom-npu"),
)
# By whole name, since any prefix could also begin the name of a secret.
_VARIABLES = (
    *("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH", "ASCEND_GLOBAL_LOG_LEVEL"),
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD"),
)


def as_json(
    host: HostFacts, checks: Sequence[DoctorCheck], docker_run: str | None
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "ok": all(check.status != "fail" for check in checks),
        "device": best_device(checks, host),
        "checks": [asdict(check) for check in checks],
        "versions": _versions(host),
        "cards": [card.as_json() for card in host.survey.cards],
        "docker_run": docker_run,
    }


def _versions(host: HostFacts) -> dict[str, str | None]:
    versions = {
        "npu-serving": __version__,
        "os": setting(Path("/etc/os-release"), "PRETTY_NAME"),
        "kernel": platform.release(),
        "machine": platform.machine(),
        "glibc": glibc_version(),
        "python": platform.python_version(),
        "driver": host.driver_version,
        "cann": host.toolkit.version if host.toolkit else None,
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def write_bundle(path: Path, host: HostFacts, report: dict[str, Any]) -> None:
    bundle = {
        **report,
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "npu_smi": host.npu_smi.output.splitlines() if host.npu_smi else None,
        "logs": recent_logs(),
    }
    text = json.dumps(_scrubbed(bundle, dict(os.environ)), indent=2) + "\n"
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_packed(text.encode(), path.name.lower()))
    except OSError as error:
        raise ServingError(Cause.BAD_SETUP, f"cannot write {path}: {error.strerror}") from None


def _scrubbed(value: Any, env: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item, env) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, env) for item in value]
    return scrub(value, env) if isinstance(value, str) else value


def _packed(data: bytes, name: str) -> bytes:
    """A file must be what its name says."""
    packed = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_MEMBER, data)
    elif name.endswith((".tar.gz", ".tgz", ".tar")):
        member = tarfile.TarInfo(_MEMBER)
        member.size, member.mtime = len(data), int(time.time())
        with tarfile.open(fileobj=packed, mode="w" if name.endswith(".tar") else "w:gz") as tar:
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue() or data
