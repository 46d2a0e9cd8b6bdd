"""Cheap models with versions, changes to their folders, and all that a client sees of them."""

import shutil

import numpy as np

from tests.support.server import wait_until
from tests.support.triton import ensemble, x_to_y

ENDS = x_to_y(dims=[-1], rows=4)
ON_CPU = "instance_group { kind: KIND_CPU }\n"
ECHO = "def execute(self, requests): return [reply(y=get(each)) for each in requests]"
VERSIONS = ("1", "2", "3", "10")
POLICIES = ("", "all {}", "latest { num_versions: 2 }", "specific { versions: [1, 3] }")


def config_of(member="echo", policy=""):
    """Of an ensemble, which loads at once, where a Python model starts a process."""
    steps = ensemble((member, {"x": "x"}, {"y": "y"}))
    return ENDS + steps + f"version_policy {{ {policy} }}" * bool(policy)


def write(root, name, config, versions):
    """Afterwards the folder has just these versions."""
    folder = root / name
    for each in versions:
        (folder / each).mkdir(parents=True, exist_ok=True)
    for each in folder.iterdir():
        if each.is_dir() and each.name not in versions:
            shutil.rmtree(each)
    (folder / "config.pbtxt").write_text(config)


def rows_of(peer, transport, name):
    """The index's rows for a model, once it has settled: version, state, and if it failed."""

    def settled():
        if transport == "grpc":
            index = peer.call("grpc", "get_model_repository_index", as_json=True).value["models"]
        else:
            index = peer.call("http", "get_model_repository_index").value
        rows = [each for each in index if each["name"] == name]
        return all(each.get("state") not in ("LOADING", "UNLOADING") for each in rows) and [rows]

    reasons = {None: "", "unloaded": "unloaded"}
    return sorted(
        (each.get("version", ""), each.get("state", ""), reasons.get(each.get("reason"), "failed"))
        for each in wait_until(settled)[0]
    )


def only_our_index_tells_more(case, tritons, ours):
    """It has a failure that Triton's lacks, or a model that still serves with no folder."""
    if case.name != "state" or tritons | {"index": []} != ours | {"index": []}:
        return False
    if case.facts["history"][-1] == "removed" and not tritons["index"]:
        return True
    further = set(ours["index"]) - set(tritons["index"])
    is_ready = [[row for row in each["index"] if row[1] == "READY"] for each in (tritons, ours)]
    return is_ready[0] == is_ready[1] and {row[2] for row in further} == {"failed"}


def state_of(peer, transport, name):
    how = {"as_json": True} if transport == "grpc" else {}
    seen = {"index": rows_of(peer, transport, name)}
    for version in ("", *VERSIONS):
        x = {"x": np.float32([[1]])}
        seen[version] = [
            peer.call(transport, "is_model_ready", name, version),
            peer.call(transport, "get_model_metadata", name, version, **how),
            peer.infer(transport, name, x, model_version=version),
        ]
    return seen
