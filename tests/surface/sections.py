from pathlib import Path

from tests.surface import commands, python_names, served, stored

SECTIONS = {
    "python": python_names.ours,
    "stock-names": python_names.stock,
    "commands": commands.flags,
    "environment": commands.variables,
    "routes": served.routes,
    "status": served.status_keys,
    "metrics": served.metrics,
    "formats": stored.versions,
}


def snapshot_of(section):
    return Path(__file__).with_name("snapshot") / f"{section}.txt"


def lines_of(section):
    return sorted(set(SECTIONS[section]()))
