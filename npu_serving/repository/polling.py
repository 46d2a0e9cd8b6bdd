"""Polls a repository, and loads or unloads the models whose folders have changed."""

import asyncio
import logging

from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError
from npu_serving.repository import folders
from npu_serving.repository.manager import RepositoryManager

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.3


async def poll(manager: RepositoryManager) -> None:
    under_way: dict[str, asyncio.Task[None]] = {}
    told: dict[str, str] = {}
    while True:
        await asyncio.sleep(manager.options.repository_poll_secs)
        under_way = {name: task for name, task in under_way.items() if not task.done()}
        try:
            stamps, unread = await in_background(_read_stamps, manager, list(manager.states))
        except ServingError as error:  # A share that is away for a moment must unload nothing.
            log.warning("the repository cannot be polled: %s", error)
            continue
        for name, why in unread.items() - told.items():
            log.warning("model %r is left as it is: %s", name, why)
        told = unread
        for name, stamp in stamps.items():
            state = manager.states.get(name)
            if name not in under_way and not (state and state.is_up_to_date(stamp)):
                under_way[name] = manager.tasks.start(_follow(manager, name, stamp))


def _read_stamps(
    manager: RepositoryManager, known: list[str]
) -> tuple[dict[str, folders.Stamp], dict[str, str]]:
    """Each model's stamp, or else why it cannot be read, which must hold up no other."""
    stamps, unread = {}, {}
    for name in {*folders.names_in(manager.options.roots), *known}:
        try:
            stamps[name] = manager.stamp_of(name)
        except ServingError as error:
            unread[name] = error.message
    return stamps, unread


async def _follow(manager: RepositoryManager, name: str, stamp: folders.Stamp) -> None:
    await asyncio.sleep(_QUIET_SECONDS)
    try:
        if stamp != await in_background(manager.stamp_of, name):
            return  # It is still being copied.
    except ServingError:
        return  # The next poll tries again.
    if not stamp:
        await manager.unload(name)
        if name in manager.states:
            manager.states[name].tried = stamp
        return
    try:
        await manager.load_if_changed(name)
    except ServingError as error:
        is_served = manager.registry.versions(name)
        log.error("%s%s", error, "; the loaded copy goes on serving" if is_served else "")
        return
    for state in manager.states.values():
        if state.failure and f"its member {name!r}" in state.failure.message:
            state.tried = None
