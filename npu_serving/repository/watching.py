"""Following the disk: a polled repository, and Paddle's `fluid_time_file` in any mode."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError
from npu_serving.deployment.reloading import TOUCH_FILE, TOUCH_POLL_SECONDS, touched_at
from npu_serving.repository import folders
from npu_serving.repository.loader import LoadedVersion
from npu_serving.repository.manager import RepositoryManager

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.3


async def poll(store: RepositoryManager) -> None:
    under_way: dict[str, asyncio.Task[None]] = {}
    told: dict[str, str] = {}
    while True:
        await asyncio.sleep(store.options.repository_poll_secs)
        under_way = {name: task for name, task in under_way.items() if not task.done()}
        try:
            stamps, unread = await in_background(_read_stamps, store, list(store.entries))
        except ServingError as error:  # A share that is away for a moment must unload nothing.
            log.warning("the repository cannot be polled: %s", error)
            continue
        for name, why in unread.items() - told.items():
            log.warning("model %r is left as it is: %s", name, why)
        told = unread
        for name, stamp in stamps.items():
            entry = store.entries.get(name)
            if name not in under_way and not (entry and entry.is_settled(stamp)):
                under_way[name] = store.tasks.start(_follow(store, name, stamp))


def _read_stamps(
    store: RepositoryManager, known: list[str]
) -> tuple[dict[str, folders.Stamp], dict[str, str]]:
    """Each model's stamp, or else why it cannot be read, which must hold up no other."""
    stamps, unread = {}, {}
    for name in {*folders.names_in(store.options.roots), *known}:
        try:
            stamps[name] = store.stamp_of(name)
        except ServingError as error:
            unread[name] = error.message
    return stamps, unread


async def _follow(store: RepositoryManager, name: str, stamp: folders.Stamp) -> None:
    await asyncio.sleep(_QUIET_SECONDS)
    try:
        if stamp != await in_background(store.stamp_of, name):
            return  # It is still being copied.
    except ServingError:
        return  # The next poll tries again.
    if not stamp or (store.versions(name) and not await in_background(_has_versions, store, name)):
        await store.remove(name)
        if name in store.entries:
            store.entries[name].tried = stamp
    elif await _attempt(store, name, store.bring_if_changed(name)):
        for other, entry in list(store.entries.items()):
            if entry.failure and f"its member {name!r}" in entry.failure.message:
                store.entries[other].tried = None


def _has_versions(store: RepositoryManager, name: str) -> bool:
    with suppress(ServingError):
        return bool(folders.versions_in(folders.locate(store.options.roots, name)))
    return True


async def follow_touches(store: RepositoryManager) -> None:
    seen: dict[object, int | None] = {}
    while True:
        await asyncio.sleep(TOUCH_POLL_SECONDS)
        if (
            store.options.model_control_mode == "on_demand"
        ):  # A model that is on disk counts as ready.
            await store.scan()
        copies = [(e, c) for e in store.entries.values() for c in e.copies.values()]
        paddles = {copy: entry for entry, copy in copies if copy.served.config.backend == "paddle"}
        seen = {copy: seen.get(copy, _touched_before(copy)) for copy in paddles}
        for copy, entry in paddles.items():
            if (now := await touched_at(copy.files)) not in (
                None,
                seen[copy],
            ) and copy in entry.copies.values():
                seen[copy] = now
                log.info("%s was touched", copy.files / TOUCH_FILE)
                await _attempt(store, entry.name, store.bring(entry.name, copy.definition.override))


def _touched_before(copy: LoadedVersion) -> int | None:
    facts = copy.definition.stamp.get(f"{copy.served.version}/{TOUCH_FILE}")
    return facts[-1] if facts else None


async def _attempt(store: RepositoryManager, name: str, load: Awaitable[None]) -> bool:
    try:
        await load
    except ServingError as error:
        log.error(
            "%s%s", error, "; the loaded copy goes on serving" if store.versions(name) else ""
        )
        return False
    return True
