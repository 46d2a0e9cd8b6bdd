"""Loading, replacing and unloading a repository's models, with no request lost.

New versions load beside the old. Only when all of them are ready do they take over, and each old
one then finishes what it has accepted.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from npu_serving.core.background import Tasks, in_background
from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.reading import Reading
from npu_serving.core.shortages import tells_of_shortage
from npu_serving.models.kinds.python import PythonKind
from npu_serving.models.kinds.services import PythonServices
from npu_serving.models.registry import IndexRow, ModelRegistry, no_control
from npu_serving.models.served_model import ServedModel
from npu_serving.repository import folders
from npu_serving.repository.definition import (
    ModelDefinition,
    Override,
    override_from,
    read_definition,
)
from npu_serving.repository.entry import ModelEntry
from npu_serving.repository.loader import LoadedVersion, VersionLoader
from npu_serving.repository.options import RepositoryOptions
from npu_serving.runtime.runner import MakeRoom, as_serving_error
from npu_serving.scheduling.reply_cache import Replies

log = logging.getLogger(__name__)

_NONE: Mapping[int, ServedModel] = {}
_UNLOAD_PATIENCE_SECONDS = 2
_POLL_SECONDS = 0.01


class RepositoryManager(ModelRegistry):
    def __init__(self, options: RepositoryOptions, make_room: MakeRoom | None = None) -> None:
        super().__init__()
        self.options = options
        self.entries: dict[str, ModelEntry] = {}
        self.tasks = Tasks()
        self._replies = Replies(options.cache_bytes) if options.cache_bytes else None
        services = PythonServices(self, options.defaults.queue.request_timeout, self.tasks)
        self._assembler = VersionLoader(options, self, services, self._replies, make_room)
        self._retiring = Tasks()
        self._is_closing = False
        self._listing = Reading(partial(folders.listing_of, options.roots), folders.listing_of(()))

    def versions(self, name: str) -> Mapping[int, ServedModel]:
        return entry.served if (entry := self.entries.get(name)) else _NONE

    def served(self) -> list[ServedModel]:
        return [each for _, entry in sorted(self.entries.items()) for each in entry.served.values()]

    def rows_of(self, name: str) -> list[IndexRow]:
        return self.entries[name].rows() if name in self.entries else []

    def index(self) -> list[IndexRow]:
        on_disk, _ = self._listing.last
        in_use = [name for name, entry in self.entries.items() if entry.copies or entry.leaving]
        return [
            row
            for name in sorted({*on_disk, *in_use})
            for row in self.rows_of(name) or [IndexRow(name)]
        ]

    async def scan(self) -> ServingError | None:
        return (await self._listing.fresh())[1]

    async def load(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        self._check_control(name)
        override = await in_background(override_from, name, config, files, self.options)
        # In a task of ours, so that a shutdown ends it, and a caller that leaves does not.
        await asyncio.shield(self.tasks.start(self.bring(name, override)))

    async def unload(self, name: str, with_dependents: bool) -> None:
        self._check_control(name)
        retiring = await self.remove(name, with_dependents)
        # A copy that a reload has just replaced may be leaving too.
        leaving = self.entries[name].leaving if name in self.entries else []
        give_up = time.monotonic() + _UNLOAD_PATIENCE_SECONDS
        while (leaving or not all(each.done() for each in retiring)) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)

    async def bring(self, name: str, override: Override | None = None) -> None:
        """Make what is loaded agree with the folder. On an error, nothing changes."""
        await self._bring(name, override, (), retries=True)
        self.entries[name].is_named = True

    async def bring_if_changed(
        self, name: str, trail: tuple[str, ...] = (), retries: bool = False
    ) -> None:
        """`retries` tries a model that has failed again, even if its files are as they were."""
        entry = self.entries.get(name)
        if entry and name not in trail:
            async with entry.lock:  # Another load of it may be under way.
                is_settled = entry.is_settled(await in_background(self.stamp_of, name))
            if is_settled and (entry.copies or (entry.failure and not retries)):
                if entry.failure and not entry.copies:
                    raise entry.failure
                return
        await self._bring(name, None, trail, retries)

    async def remove(self, name: str, with_dependents: bool = False) -> list[asyncio.Task[None]]:
        """It serves no more once this returns. The tasks end when its memory is free."""
        if (entry := self.entries.get(name)) is None:
            return []
        while entry.loading:  # Or that load would end later, and undo this.
            await asyncio.sleep(_POLL_SECONDS)
        async with entry.lock:
            members = entry.definition.members if entry.definition and with_dependents else []
            retiring = self._swap(entry, {}, None)
            entry.is_named = False
        for member in members:
            if not self._is_needed(member):
                retiring += await self.remove(member, True)
        return retiring

    async def close(self) -> None:
        self._is_closing = True
        await self.tasks.cancel()
        for entry in self.entries.values():
            self._swap(entry, {}, None)
        await self._retiring.wait()

    def stamp_of(self, name: str) -> folders.Stamp:
        roots = enumerate(self.options.roots)
        stamps = [(index, folders.stamp_of(root / name)) for index, root in roots]
        return {f"{index}/{path}": facts for index, each in stamps for path, facts in each.items()}

    def _check_control(self, name: str) -> None:
        if self.options.model_control_mode not in ("explicit", "on_demand"):
            raise no_control()
        folders.check_name(name)

    def _is_needed(self, name: str) -> bool:
        users = (each.definition for each in self.entries.values() if each.copies)
        is_member = any(definition and name in definition.members for definition in users)
        return is_member or (name in self.entries and self.entries[name].is_named)

    async def _bring(
        self, name: str, override: Override | None, trail: tuple[str, ...], retries: bool
    ) -> None:
        if name in trail:
            raise bad_setup(f"the ensembles form a cycle: {' -> '.join((*trail, name))}")
        folders.check_name(name)
        stamp = await in_background(self.stamp_of, name)
        if not (stamp or name in self.entries or (override and override.upload)):
            raise bad_setup(f"failed to load {name!r}, failed to poll from model repository")
        entry, definition = self.entries.setdefault(name, ModelEntry(name)), None
        entry.loading.append("")
        try:
            definition = await in_background(read_definition, name, self.options, override)
            await self._bring_members(definition, (*trail, name), retries)
            async with entry.lock:
                entry.tried, entry.has_tried_versions = stamp, not definition.members
                await self._load_versions(entry, definition)
        except Exception as error:
            failure = self._note_failure(entry, stamp, as_serving_error(error, Cause.INTERNAL))
            if definition:
                await in_background(definition.agents.tell, "load_fail")
            raise failure from None
        finally:
            entry.loading.remove("")
        await in_background(definition.agents.tell, "load_complete")

    def _note_failure(
        self, entry: ModelEntry, stamp: folders.Stamp, error: ServingError
    ) -> ServingError:
        entry.tried, entry.failure = stamp, bad_setup(f"failed to load {entry.name!r}: {error}")
        if not entry.copies:
            versions = [each for each in entry.reasons if each] or [""]
            entry.reasons = dict.fromkeys(versions, error.message)
        # In the other modes a caller asks again.
        if self.options.model_control_mode == "poll" and tells_of_shortage(error):
            entry.retry_later(self.options.repository_poll_secs)
        else:
            entry.stop_retrying()
        return entry.failure

    async def _bring_members(
        self, definition: ModelDefinition, trail: tuple[str, ...], retries: bool
    ) -> None:
        """Before the ensemble's own lock is taken, so that a cycle cannot deadlock."""
        for member in definition.members:
            try:
                await self.bring_if_changed(member, trail, retries)
            except ServingError as error:
                if not self.versions(member) or member in trail:
                    raise bad_setup(f"its member {member!r} is not available: {error}") from None
                log.warning("%s; the loaded copy goes on serving", error)

    async def _load_versions(self, entry: ModelEntry, definition: ModelDefinition) -> None:
        wanted = await in_background(folders.chosen_versions, definition.folder, definition.config)
        copies = {
            n: c
            for n, c in entry.copies.items()
            if n in wanted and c.essence == definition.essence(n)
        }
        fresh: list[LoadedVersion] = []
        try:
            for number in sorted(wanted.keys() - copies.keys()):
                fresh.append(await self._load_version(entry, definition, number, wanted[number]))
                copies[number] = fresh[-1]
        except BaseException:
            await asyncio.gather(*(each.unload() for each in fresh))
            raise
        for each in copies.values():
            each.served.config.version_policy.CopyFrom(definition.config.version_policy)
        self._swap(entry, dict(sorted(copies.items())), definition)
        for each in fresh:
            log.info("model %r version %s is ready", entry.name, each.served.version)

    async def _load_version(
        self, entry: ModelEntry, definition: ModelDefinition, number: int, files: Path
    ) -> LoadedVersion:
        entry.loading.append(str(number))
        try:
            before = await in_background(folders.stamp_of, files)
            copy = await self._assembler.assemble(definition, number, files)
        except ServingError as error:
            entry.reasons[str(number)] = error.message
            raise
        finally:
            entry.loading.remove(str(number))
        try:
            after = await in_background(folders.stamp_of, files)
        except BaseException:
            await copy.unload()
            raise
        # A Python model may write files of its own as it starts.
        is_python = isinstance(copy.served.kind, PythonKind)
        read = [path for path in before if not is_python or path.endswith((".py", ".sealed"))]
        if changed := [path for path in read if before[path] != after.get(path)]:
            await copy.unload()
            raise bad_setup(
                f"{files / changed[0]} changed as it was read; load it once it is whole"
            )
        return copy

    def _swap(
        self,
        entry: ModelEntry,
        copies: dict[int, LoadedVersion],
        definition: ModelDefinition | None,
    ) -> list[asyncio.Task[None]]:
        if self._replies and copies != entry.copies:
            self._replies.forget()
        old, entry.definition = entry.definition, definition
        self.changes += 1
        retiring = [
            self._retiring.start(self._retire(entry, each)) for each in entry.replace_with(copies)
        ]
        if old and old.agents.are_listed:
            retiring.append(self._retiring.start(_dismiss(old, list(retiring))))
        return retiring

    async def _retire(self, entry: ModelEntry, copy: LoadedVersion) -> None:
        served = copy.served
        while not self._is_closing and (
            served.in_flight or (entry.copies and served.kind.has_sequences)
        ):
            await asyncio.sleep(_POLL_SECONDS)
        await copy.unload()
        entry.leaving.remove(copy)
        entry.find_draining_versions()
        log.info("a copy of model %r version %s is unloaded", entry.name, served.version)
        if not self._is_closing:
            # Its claims on cards, and any uploaded files, go only with its last reference.
            asyncio.get_running_loop().call_later(0.1, gc.collect)


async def _dismiss(definition: ModelDefinition, retiring: list[asyncio.Task[None]]) -> None:
    await in_background(definition.agents.tell, "unload")
    await asyncio.gather(*retiring)
    await in_background(definition.agents.tell, "unload_complete")
