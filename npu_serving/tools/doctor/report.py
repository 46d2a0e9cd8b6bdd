"""Writes the results as JSON, and a bug report with recent CANN logs and no keys or payloads."""

import io
import json
import os
import platform
import re
import stat
import tarfile
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from npu_serving import __version__
from npu_serving.core.errors import bad_setup
from npu_serving.tools.doctor.check import DoctorCheck
from npu_serving.tools.doctor.examine import best_device
from npu_serving.tools.doctor.host import HostFacts, setting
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


_DAYS = 7
_MOST_FILES = 20
_TAIL_BYTES = 256 << 10


REMOVED = "[removed]"

_SECRET_NAME = r"key|token|secret|passw(?:or)?d|passphrase|credential|auth(?:orization)?|cookie"
_SHORTEST_SECRET = 6
_NUMBER = r"(?:0x[0-9a-f]+|[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
# Each keeps its first group, and loses the rest of the match.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"((?:{_SECRET_NAME})s?[\"']?[ \t]*[=:\[][ \t]*).+",
        rf"(--[\w-]{{0,40}}(?:{_SECRET_NAME})s?[ \t]+|\bbearer[ \t]+)\S+",
        r"(://)[^/\s@]{1,400}(?=@)",
        r"(\b(?:payload|body|prompt|feed)[ \t]*[=:][ \t]*).+",
        r"()\{[ \t]*[\"'].+",
        # More numbers than any shape has.
        rf"()(?<![\w.]){_NUMBER}(?:[, \[\]]{{1,6}}{_NUMBER}){{8,}}",
        r"()[a-z0-9+/=]{60,}",
    )
]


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
        raise bad_setup(f"cannot write {path}: {error.strerror}") from None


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


def recent_logs() -> dict[str, list[str]]:
    """Lines by path, newest file first. Debug lines, which can hold data, are left out."""
    since = time.time() - _DAYS * 86400
    recent = sorted({found for found in _log_files() if found[0] >= since}, reverse=True)
    return {str(path): _tail(path) for _, path in recent[:_MOST_FILES]}


def _log_files() -> Iterator[tuple[float, Path]]:
    for folder in _folders():
        # os.walk passes over what it may not read, and follows no link.
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names if name.endswith(".log")):
                with suppress(OSError):
                    if stat.S_ISREG((status := path.lstat()).st_mode):
                        yield status.st_mtime, path


def _folders() -> Iterator[Path]:
    roots = [Path("~/ascend/log").expanduser()]
    if chosen := os.environ.get("ASCEND_PROCESS_LOG_PATH"):
        roots.append(Path(chosen))
    if work := os.environ.get("ASCEND_WORK_PATH"):
        roots.append(Path(work, "log"))
    # CANN's own subfolders alone: a variable may name a folder that holds other logs too.
    return (root / name for root in roots for name in ("debug", "run", "plog"))


def _tail(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            lines = file.read(_TAIL_BYTES).decode(errors="replace").splitlines()
    except OSError as error:
        return [f"cannot be read: {error.strerror}"]
    # Half a line may be a secret without the name by which we would know it.
    return [line for line in lines[1 if start else 0 :] if not line.startswith("[DEBUG]")]


def scrub(text: str, env: Mapping[str, str]) -> str:
    """Also removes the value of each variable in `env` that is named like a secret."""
    secrets = (value for name, value in env.items() if re.search(_SECRET_NAME, name, re.I))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, REMOVED)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{REMOVED}", text)
    return text
