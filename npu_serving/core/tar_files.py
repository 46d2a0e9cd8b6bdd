"""Unpacks a tar file with its links and modes, and never writes outside the given folder.

The filters of `tarfile` are missing from early releases of Python 3.10 and 3.11.
"""

import lzma
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

_PIECE = 1 << 20


class BadArchive(Exception):
    """Says why an archive was not unpacked."""


def unpack(archive: Path, folder: Path, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """`folder` must be empty. After BadArchive or OSError, it may hold a part."""
    links: dict[Path, str] = {}
    try:
        if not tarfile.is_tarfile(archive):
            raise BadArchive("it is not a tar file, plain or compressed with gzip, bzip2 or xz")
        with tarfile.open(archive) as tar:
            for entry in tar:
                if not is_wanted():
                    raise BadArchive("it is no longer needed")
                _unpack_entry(tar, entry, folder, links)
            while tar.fileobj.read(_PIECE):  # The checksum is at the end.
                pass
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadArchive(f"it is damaged or cut off ({error})") from None
    # Symbolic links come last, when every folder exists, so nothing is written through one.
    for path, target in links.items():
        path.symlink_to(target)


def _unpack_entry(
    tar: tarfile.TarFile, entry: tarfile.TarInfo, folder: Path, links: dict[Path, str]
) -> None:
    path = _inside(folder, entry.name)
    (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if entry.issym():
        links[path] = entry.linkname
    elif entry.islnk() and (source := _inside(folder, entry.linkname)) in links:
        links[path] = links[source]
    elif entry.islnk():
        path.unlink(missing_ok=True)
        path.hardlink_to(source)
    elif entry.isfile() and (content := tar.extractfile(entry)):
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, _PIECE)
        path.chmod(0o755 if entry.mode & 0o100 else 0o644)
        os.utime(path, (entry.mtime, entry.mtime))  # Python's bytecode is valid only for this time.
    elif not entry.isdir():
        raise BadArchive(f"{entry.name!r} is not a file, a folder or a link")


def _inside(folder: Path, name: str) -> Path:
    if (place := PurePosixPath(name)).is_absolute() or ".." in place.parts:
        raise BadArchive(f"{name!r} leads outside the archive")
    return folder / place
