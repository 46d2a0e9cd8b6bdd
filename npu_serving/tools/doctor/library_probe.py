"""Loads AscendCL in a child, and calls nothing in it."""

import re
from pathlib import Path

from npu_serving.cann import abi
from npu_serving.cann.acl import Acl
from npu_serving.devices.probe import answer


def _load() -> dict[str, list[str]]:
    acl = Acl()
    needed = (name for name, function in abi.FUNCTIONS.items() if not function.optional)
    mapped = re.findall(r"(/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return {
        "lacking": [name for name in needed if not acl.has(name)],
        "loaded": sorted(set(mapped)),
    }


if __name__ == "__main__":
    answer(_load)
