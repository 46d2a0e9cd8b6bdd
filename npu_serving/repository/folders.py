"""Finds models and versions on disk, and notices when their files change."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from npu_serving.core.errors import ServingError, bad_setup, invalid, quoted
from npu_serving.core.shortages import cannot, cannot_read, is_shortage
from npu_serving.formats.triton.schema import Config

log = logging.getLogger(__name__)

Stamp: TypeAlias = dict[str, tuple[int, ...]]
"""For each file and folder under a folder, by its path there: what differs once it is written."""

_RESERVED = ("configs", "warmup", "initial_state")
_NEVER_MODELS = ("__pycache__", "__MACOSX", "lost+found")


def check_name(name: str) -> None:
    is_plain = name.strip() and name.isprintable() and not set("/\\") & set(name)
    if not is_plain or name.startswith(".") or len(name.encode()) > 255:
        raise invalid(f"{quoted(name)} cannot be a model's name, which is that of one folder")


def names_in(roots: Sequence[Path]) -> list[str]:
    return sorted({folder.name for root in roots for folder in _subfolders(root)})


def listing_of(roots: Sequence[Path]) -> tuple[set[str], ServingError | None]:
    """The models' names, and the error of any root that cannot be read."""
    names, failure = set(), None
    for root in roots:
        try:
            names.update(names_in([root]))
        except ServingError as error:
            failure = error
    return names, failure


def locate(roots: Sequence[Path], name: str) -> Path:
    found = {os.path.realpath(root): root / name for root in roots if (root / name).is_dir()}
    if not found:
        raise bad_setup("failed to poll from model repository: it has no such folder")
    if len(found) > 1:
        raise bad_setup(f"model appears in two or more repositories: {', '.join(found)}")
    return found.popitem()[1]


def versions_in(folder: Path) -> dict[int, Path]:
    return {int(each.name): each for each in _subfolders(folder) if _is_version(each.name)}


def chosen_versions(folder: Path, config: Config) -> dict[int, Path]:
    found, policy = versions_in(folder), config.version_policy
    for each in _subfolders(folder):
        if not _is_version(each.name) and each.name not in _RESERVED:
            log.warning("%s is skipped: a version's name is a number with no leading zero", each)
    if policy.HasField("specific"):
        if missing := sorted(set(policy.specific.versions) - set(found)):
            log.warning("%s lacks the versions %s, which its config names", folder, missing)
        numbers = sorted(set(policy.specific.versions) & set(found))
    elif policy.HasField("all"):
        numbers = sorted(found)
    else:
        numbers = sorted(found)[-(policy.latest.num_versions or 1) :]
    if not numbers:
        raise bad_setup(
            f"at least one version must be available under the version policy: put the model's "
            f"files in {folder / str(min(policy.specific.versions, default=1))}"
        )
    return {number: found[number] for number in numbers}


def stamp_of(folder: Path) -> Stamp:
    stamp: Stamp = {}
    seen = set()

    def on_error(error: OSError) -> None:
        is_gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        # An empty stamp means that the model was deleted.
        if is_shortage(error) or not (stamp or is_gone):
            raise cannot(f"read {folder}", error)

    for at, inner, files in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(at)) in seen:  # A link has led back up.
            inner.clear()
            continue
        seen.add(real)
        inner[:] = filter(_counts, inner)
        place = Path(at).relative_to(folder)
        stamp[str(place)] = ()
        for name in filter(_counts, files):
            with suppress(OSError):
                facts = Path(at, name).stat()
                stamp[str(place / name)] = (facts.st_ino, facts.st_size, facts.st_ctime_ns)
    return stamp


def part_for(version: int, stamp: Stamp) -> Stamp:
    """Without the other versions, and without the configs, which are compared by their meaning."""
    return {
        path: facts
        for path, facts in stamp.items()
        if (top := path.partition("/")[0]) == str(version)
        or not (_is_version(top) or top == "configs" or top.lower() == "config.pbtxt")
    }


def _is_version(name: str) -> bool:
    return name.isascii() and name.isdigit() and name == str(int(name)) and len(name) < 19


def _counts(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_MODELS


def _subfolders(folder: Path) -> list[Path]:
    try:
        return [each for each in folder.iterdir() if _counts(each.name) and each.is_dir()]
    except OSError as error:
        raise cannot_read(folder, error) from None
