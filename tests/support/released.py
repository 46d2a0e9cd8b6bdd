"""The first release, taken from this repository's history, to write the data that users have."""

import os
import subprocess
import sys

from tests.support.paths import ROOT
from tests.support.stock_env.once import built_once, set_up

RELEASE = "7cdae60"


def run_released(*arguments, cards=None):
    """Runs `npu-serving` of that release, on its own emulator if `cards` are given."""

    def unpack(folder):
        archive = ["git", "-C", ROOT, "archive", "-o", folder / "tree.tar", RELEASE]
        set_up("read the release from git's history", *archive, "npu_serving", "tests/emulator")
        subprocess.run(["tar", "xf", "tree.tar"], cwd=folder, check=True)

    tree = built_once(f"released-{RELEASE}", unpack)
    emulator = [sys.executable, tree / "tests/emulator/run", f"--cards={cards}", "--"]
    command = [*(emulator if cards else []), sys.executable, "-m", "npu_serving", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    subprocess.run(list(map(str, command)), cwd=tree, env=environment, check=True)
