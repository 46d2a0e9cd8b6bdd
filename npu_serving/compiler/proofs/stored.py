"""Works out the proofs for a model's ONNX form once, in a child, and caches them."""

import json
import pickle
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from npu_serving.compiler import cache
from npu_serving.compiler.gears import Padding
from npu_serving.compiler.to_onnx import recipe_in_use, to_onnx
from npu_serving.core.batching import Objection, Unbatchable
from npu_serving.core.children import Interrupted, python_module, run_child
from npu_serving.core.errors import ServingError, one_line, unsupported
from npu_serving.core.spec import ModelSpec

_KIND, _FILE = "proofs", "proofs.json"


def why_not_batch(spec: ModelSpec) -> Unbatchable | None:
    """None if the rows are proved independent."""
    try:
        proved = to_onnx(spec).proofs or _prove(spec, None)
    except ServingError as error:
        if isinstance(error, Interrupted):
            raise
        reason = f"its rows cannot be proved independent without an ONNX form: {error}"
        return Unbatchable(Objection.NO_GRAPH, reason)
    return Unbatchable.from_json(proved["rows"])


def bytes_for_a_row(spec: ModelSpec) -> int | None:
    """What a run computes for each row, if no input can make it crash, hang or grow further."""
    found: int | None = (to_onnx(spec).proofs or _prove(spec, None)).get("bytes_for_a_row")
    return found


def confirmed(spec: ModelSpec, padding: Padding) -> Padding | None:
    """The proved form of a padding that an earlier release only tried on samples."""
    facts = _prove(spec, padding)["padding"]
    return Padding.from_json(facts) if facts else None


def carries_ids(spec: ModelSpec) -> bool:
    """Whether it has nodes that must stay in fp32, since ids pass through them."""
    return bool(_prove(spec, None)["carries_ids"])


def _prove(spec: ModelSpec, padding: Padding | None) -> Any:
    path, groups = to_onnx(spec).path, padding.groups if padding else ()

    def make(folder: Path) -> None:
        (folder / _FILE).write_bytes(pickle.dumps((path.absolute(), groups)))
        child = run_child(python_module("npu_serving.compiler.proofs.stored", str(folder / _FILE)))
        if child.status:
            raise unsupported(f"its proof {child.ending}: {one_line(child.stderr[-200:])}")

    key = {"model": cache.digest(spec.files), "recipe": recipe_in_use(spec), "groups": groups}
    return json.loads((cache.cached(spec.options.cache_dir, _KIND, key, make) / _FILE).read_bytes())


def _main(exchange: Path) -> None:
    from npu_serving.compiler.fp16_flow import Fp16Flow
    from npu_serving.compiler.preparation.preparing import with_plain_nodes
    from npu_serving.compiler.proofs import bounded, padding, rows
    from npu_serving.formats.onnx_outline import read_outline

    path, groups = pickle.loads(exchange.read_bytes())
    model = with_plain_nodes(read_outline(path))
    found = {
        "rows": rows.why_not_batch(model),
        "bytes_for_a_row": bounded.bytes_for_a_row(model),
        "padding": padding.prove_groups(model, groups) if groups else None,
        "carries_ids": bool(Fp16Flow(model).nodes_for_ids()),
    }
    exchange.write_text(json.dumps(found, default=asdict))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
