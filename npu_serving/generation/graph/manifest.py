"""Reads and writes the list of graphs in a built decoder's folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

VERSION = 1
EMBEDDING_FILE = "embedding.npy"
_FILE = "decoder.json"


@dataclass(frozen=True)
class BuiltSegment:
    """Describes one graph that a card runs."""

    graph: str
    """Its file, or a folder with a static `.om` for each gear."""
    inputs: list[str]
    outputs: list[str]
    lanes: int
    data: str
    stored: list[Any]
    """The weights in `data` that the graph takes as inputs: name, type, shape and offset."""


Shards = list[list[list[BuiltSegment]]]
"""By stage, then by rank."""


def write_manifest(folder: Path, shards: Shards) -> None:
    listed = [[[asdict(segment) for segment in shard] for shard in stage] for stage in shards]
    (folder / _FILE).write_text(json.dumps({"version": VERSION, "shards": listed}))


def read_manifest(folder: Path) -> Shards:
    listed = json.loads((folder / _FILE).read_bytes())["shards"]
    return [[[BuiltSegment(**segment) for segment in shard] for shard in stage] for stage in listed]
