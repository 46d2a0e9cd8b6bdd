"""Writes a file whole or not at all, and never replaces another unasked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from npu_serving.core.errors import bad_setup


def check_is_free(path: Path, may_overwrite: bool) -> None:
    """Before the slow work."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise bad_setup(f"cannot write {path}; give a file's name, in a folder that exists")
    if path.exists() and not may_overwrite:
        raise bad_setup(f"{path} exists; give --overwrite to replace it")


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise bad_setup(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


class OutputFile:
    """Writes a file after a long measurement, and checks before it that this is allowed."""

    def __init__(self, path: Path, may_overwrite: bool) -> None:
        self.path, self._may_overwrite = path, may_overwrite
        check_is_free(path, may_overwrite)

    def write(self, text: str) -> None:
        check_is_free(self.path, self._may_overwrite)
        with writing(self.path) as file:
            file.write(text.encode())
