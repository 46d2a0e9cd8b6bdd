"""`command(FOLDER)` is `npu-serving` on a disk that hangs.

While FOLDER/hung exists, every call that names a path in FOLDER waits. While FOLDER/watched exists,
any file that the event loop touches, on any disk, is noted in FOLDER/on_loop.
"""

import asyncio
import os
import sys
import time

_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "os.utime"}
# Run by its path, this would put its neighbours first among the modules.
_RUN = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def command(folder):
    return [sys.executable, "-c", _RUN, __file__, folder]


def _install(folder):
    notes, access = os.open(f"{folder}/on_loop", os.O_WRONLY | os.O_CREAT), os.access

    def touch(path):
        if isinstance(path, int) or str(path).startswith(("/proc", "/sys", "/dev")):
            return
        if access(f"{folder}/watched", os.F_OK) and asyncio._get_running_loop():
            os.write(notes, f"{path}\n".encode())
        while str(path).startswith(folder) and access(f"{folder}/hung", os.F_OK):
            time.sleep(0.02)

    def slow(call):
        return lambda path, **options: touch(path) or call(path, **options)

    sys.addaudithook(lambda event, arguments: event in _EVENTS and touch(arguments[0]))
    os.stat, os.lstat = slow(os.stat), slow(os.lstat)


if __name__ == "__main__":
    _install(sys.argv[1])
    from npu_serving.cli.main import main

    sys.exit(main(sys.argv[2:]))
