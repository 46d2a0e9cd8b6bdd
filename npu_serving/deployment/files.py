"""Keeps a model's files as they were when it was loaded: a version is its bytes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from npu_serving.compiler.om_manifest import TAIL_FILE
from npu_serving.core.background import in_background
from npu_serving.core.snapshot import Snapshot
from npu_serving.core.spec import Format
from npu_serving.core.temporary_caches import is_private
from npu_serving.deployment.plan import ModelPlan
from npu_serving.formats import portable
from npu_serving.formats.folder import file_named


def with_own_files(plan: ModelPlan) -> tuple[ModelPlan, Snapshot | None]:
    """The plan, reading from a snapshot that the caller must close."""
    files = plan.spec.files
    if is_private(files.graph):  # An encrypted model keeps its own, still encrypted.
        return plan, None
    # Another's backend may find further files by the path that it is given.
    is_ours = files.format is not Format.OTHER or plan.placement.backend in ("openvino", "pytorch")
    paths = [files.graph, *files.weights, *files.compiled, *_companions(files.graph, files.format)]
    snapshot = Snapshot(
        filter(Path.is_file, paths), plan.spec.options.cache_dir if is_ours else None
    )

    @asynccontextmanager
    async def files_at_hand() -> AsyncIterator[None]:
        await in_background(snapshot.check)
        async with plan.files_at_hand():
            with snapshot.holds.collecting():
                yield

    own = replace(
        files,
        graph=snapshot.path_of(files.graph),
        weights=tuple(map(snapshot.path_of, files.weights)),
        compiled=tuple(map(snapshot.path_of, files.compiled)),
    )
    return replace(plan, spec=replace(plan.spec, files=own), files_at_hand=files_at_hand), snapshot


def _companions(graph: Path, form: Format) -> list[Path]:
    if form is Format.OTHER:
        return [graph.with_suffix(".bin")]  # OpenVINO's weights.
    names = (portable.MANIFEST, portable.REFERENCES, TAIL_FILE) if form is Format.OM else ()
    return [path for name in names if (path := file_named(graph.parent, name))]
