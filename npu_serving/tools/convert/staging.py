"""Makes a result in a hidden folder, and renames it into place only when it is whole."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from npu_serving.core.errors import bad_setup
from npu_serving.generation.checkpoint.files import text_files
from npu_serving.tools.convert.job import ConvertJob

_OF_A_RESULT = re.compile(
    r"model\.onnx(\.data)?|\d+\.om|compiled\.json|references\.npz|decoder/[0-9a-f]{16,}/.+"
    r"|serving_(server|client)_conf(\.stream)?\.prototxt|fluid_time_file"
)


_VOCABULARIES = ("vocab.txt", "merges.txt")


class StagedOutput(NamedTuple):
    path: Path
    """The result: an empty folder, or a file that is yet to be written."""
    scratch: Path


def data_file(graph: Path) -> Path:
    """Where an ONNX file's weights go if they are not inside it."""
    return graph.with_name(f"{graph.name}.data")


@contextmanager
def staged(
    job: ConvertJob, *sources: Path, is_file: bool = False, copies: Collection[str] = ()
) -> Iterator[StagedOutput]:
    """Stages the job's output, which may never replace the model's own files, `sources`.

    `copies` names the files that a folder takes from its source, which may be replaced too.
    """
    target = Path(os.path.realpath(job.output.expanduser()))
    places = [data_file(target), target] if is_file else [target]
    protected = [job.model, *sources, job.options.cache_dir, *filter(None, [job.samples])]
    try:
        _check(places, protected, job.overwrite, is_file, copies)
        # The parents are made last, so that a failure leaves none behind.
        home = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=home) as hidden:
            new, old, scratch = (Path(hidden, name) for name in ("new", "old", "scratch"))
            for folder in (new, old, scratch, *([] if is_file else [new / target.name])):
                folder.mkdir()
            yield StagedOutput(new / target.name, scratch)
            _check(places, protected, job.overwrite, is_file, copies)  # Minutes may have passed.
            target.parent.mkdir(parents=True, exist_ok=True)
            _swap(places, new, old)
    except OSError as error:
        raise bad_setup(f"cannot write {job.output}: {error.strerror or error}") from None


def _check(
    places: list[Path],
    protected: list[Path],
    overwrite: bool,
    is_file: bool,
    copies: Collection[str],
) -> None:
    for place in filter(Path.exists, places):
        for path in protected:
            # A hub's files are links, and neither a link nor its target may be replaced.
            ends = (path.resolve(), path.parent.resolve() / path.name)
            if any(end.is_relative_to(place) for end in ends):
                raise bad_setup(f"writing {place} would replace {path}; choose another place")
        if place.is_dir() == is_file:
            found, wanted = ("folder", "file") if is_file else ("file", "folder")
            raise bad_setup(f"{place} is a {found}, and the result is a {wanted}; name another")
        if not is_file and (place.is_mount() or Path.cwd().is_relative_to(place)):
            raise bad_setup(f"{place} is in use, so it cannot be replaced; name a folder inside it")
        if not (is_file or any(place.iterdir())):
            continue
        if not is_file and (foreign_file := _foreign_file(place, copies)):
            raise bad_setup(
                f"{place} holds {foreign_file}, which this conversion does not write and will not "
                "delete; move it away, or choose another place"
            )
        if not overwrite:
            raise bad_setup(f"{place} exists; give --overwrite to replace it")


def _foreign_file(folder: Path, copies: Collection[str]) -> str | None:
    """A file that is the user's own. A folder is replaced whole, so it would be lost."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder).as_posix() for path in files)
    return next((n for n in names if n not in copies and not _OF_A_RESULT.fullmatch(n)), None)


def _swap(places: list[Path], new: Path, old: Path) -> None:
    """Moves the graph out first and in last, so that it is never beside the wrong weights."""
    moves = [(place, old / place.name) for place in reversed(places) if place.exists()]
    moves += [(new / place.name, place) for place in places if (new / place.name).exists()]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise


def companions_in(source: Path | None) -> list[str]:
    if source is None:
        return []
    paths = [*text_files(source), *(source / name for name in _VOCABULARIES)]
    return [path.relative_to(source).as_posix() for path in paths if path.is_file()]


def copy_companions(source: Path, folder: Path) -> None:
    for name in companions_in(source):
        if not (target := folder / name).exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target)
