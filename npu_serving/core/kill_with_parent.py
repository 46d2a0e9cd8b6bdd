"""Runs a command, and kills its whole process group once standard input closes.

The parent holds the other end, so even `kill -9` of the parent leaves no compiler running.
This file is run by path and imports only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import threading


def _kill_group_when_parent_goes() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_kill_group_when_parent_goes, daemon=True).start()
    os.environ.update(json.loads(os.environ.pop("_CHILD_ENVIRONMENT")))
    try:
        status = subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {sys.argv[1]}: {error.strerror}", file=sys.stderr)
        status = 127
    sys.exit(status if status >= 0 else 128 - status)
