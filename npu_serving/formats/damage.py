"""Builds the errors for a file that is not what its name promises."""

from pathlib import Path

from npu_serving.core.errors import ServingError, bad_setup

_LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, why: str) -> ServingError:
    return bad_setup(f"{path} is damaged: {why}; copy or export it again")


def unservable_tensor(path: Path, name: str) -> ServingError:
    return bad_setup(
        f"{path}: {name!r} is not a tensor of a type that clients can send or receive; "
        "export the model with plain tensors, such as float32, as its inputs and outputs"
    )


def check_is_there(path: Path) -> None:
    """Refuse an empty file, and one that only stands for the real one."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if not start:
        raise damaged(path, "it is empty")
    if start == _LFS_POINTER:
        raise bad_setup(f"{path} is a Git LFS pointer, not the file itself; run: git lfs pull")
