"""A folder that lies in memory, that only this user can read, and that cannot outlive us."""

import os
import shutil
import tempfile
from pathlib import Path

from npu_serving.core.errors import bad_setup
from npu_serving.core.exit_cleanup import remove_after
from npu_serving.core.shortages import cannot
from npu_serving.core.temporary_caches import PRIVATE_PREFIX

_IN_MEMORY = ("tmpfs", "ramfs")


class PrivateFolder:
    def __init__(self, parent: Path | None) -> None:
        parent = _checked(parent)
        try:
            self.path = Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent))
            self.remove = remove_after(self, self.path)
        except OSError as error:
            raise cannot(f"make a folder to decrypt into, in {parent}", error) from None

    def empty(self) -> None:
        for inner in self.path.iterdir():
            shutil.rmtree(inner, ignore_errors=True)


def _checked(parent: Path | None) -> Path:
    folder = (parent or Path("/dev/shm")).resolve()
    if _file_system(folder) not in _IN_MEMORY or not os.access(folder, os.W_OK):
        raise bad_setup(
            f"a decrypted model may lie only in memory, and {folder} is not a tmpfs that this "
            "user can write to; name one with --private_dir"
        )
    return folder


def _file_system(folder: Path) -> str:
    mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    above = {Path(at.replace("\\040", " ")): kind for at, kind in mounts}
    return next((above[each] for each in (folder, *folder.parents) if each in above), "")
