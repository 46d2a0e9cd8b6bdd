"""Loads a model on the best kind of device that takes it, and moves it to a better one later."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from npu_serving.core.background import Tasks
from npu_serving.core.backoff import growing_delays
from npu_serving.core.children import Interrupted
from npu_serving.core.errors import Cause, NoRoom, ServingError
from npu_serving.deployment.plan import Placement
from npu_serving.runtime.runner import as_serving_error

log = logging.getLogger(__name__)

TRANSIENT_CAUSES = (Cause.UNAVAILABLE, Cause.DEVICE, Cause.CRASH)
"""Causes of a failed load that may not hold later, or on another device."""
RETRY_SECONDS = 2, 60
"""The first and the longest wait before a kind of device is tried again."""

Refuse: TypeAlias = Callable[[ServingError | OSError], None]
"""Records why one way of loading failed. It raises an error that no other way would cure."""
_Loaded = TypeVar("_Loaded")


class DeviceFallback(Generic[_Loaded]):
    """Tries kinds of device in order (NPU, GPU, CPU), and keeps the reason that each refuses."""

    def __init__(
        self,
        name: str,
        placement: Placement,
        kinds: Iterable[str],
        load_on: Callable[[str, Refuse], Awaitable[_Loaded]],
    ) -> None:
        """`load_on` loads on one kind of device, or raises. The first kind is the wanted one."""
        self.kinds = list(dict.fromkeys(kinds))
        self.kind = ""
        """Where it was last loaded."""
        self.reason: str | None = None
        """Why the model is not on the wanted kind."""
        self._name, self._placement, self._load_on = name, placement, load_on
        self._refusals: dict[str, list[ServingError]] = {}
        self._has_loaded_on: set[str] = set()
        self._moving: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    @property
    def refusals(self) -> list[ServingError]:
        return [error for errors in self._refusals.values() for error in errors]

    @property
    def reasons(self) -> str:
        found = [(kind, error) for kind in self.kinds for error in self._refusals.get(kind, ())]
        return "; ".join(f"{kind.upper()}: {error}" for kind, error in found)

    @property
    def may_move(self) -> bool:
        """It has fallen back, and waits for a better kind of device."""
        return self._moving is not None and not self._moving.done()

    async def load(self) -> _Loaded:
        """Raises ServingError if no kind takes it. A restart skips those that it waits for."""
        kinds = self.kinds[self.kinds.index(self.kind) :] if self.may_move else self.kinds
        self.cancel_move()
        if (loaded := await self.try_load(kinds)) is None:
            hint = "" if self._placement.fallback else " (--no_fallback is set)"
            message = f"cannot serve model {self._name!r}{hint}: {self.reasons}"
            lacked_room = any(isinstance(error, NoRoom) for error in self.refusals)
            raise (NoRoom if lacked_room else ServingError)(Cause.BAD_SETUP, message)
        self._update_reason()
        if self.reason:
            self.warn(self.kind, self.reason)
        return loaded

    async def try_load(self, kinds: Sequence[str] = ()) -> _Loaded | None:
        """Returns None if none of these kinds, by default all, takes the model."""
        for kind in kinds or self.kinds:
            errors: list[ServingError] = []
            try:
                loaded = await self._load_on(kind, partial(self._refuse, errors))
            except (ServingError, OSError) as error:
                self._refuse(errors, error)
                self._refusals[kind] = errors
                continue
            self.kind = kind
            self._has_loaded_on.add(kind)
            self._refusals = {each: self._refusals[each] for each in self._better} | {kind: errors}
            return loaded
        return None

    def move_when_possible(self, on_move: Callable[[_Loaded], Awaitable[None]]) -> None:
        """Keeps trying each better kind that may yet take the model. `on_move` gets what loads."""
        if self._worth_trying:
            self._moving = self._tasks.start(self._keep_trying(on_move))

    def cancel_move(self) -> None:
        """Stops trying better kinds."""
        if self._moving:
            self._moving.cancel()
        self._moving = None

    async def stop(self) -> None:
        self.cancel_move()
        await self._tasks.wait()

    def warn(self, kind: str, reason: str) -> None:
        log.warning(
            "model %r falls back from the %s to the %s (--no_fallback makes this an error). %s",
            *(self._name, self.kinds[0].upper(), kind.upper(), reason),
        )

    @property
    def _better(self) -> list[str]:
        return self.kinds[: self.kinds.index(self.kind)]

    @property
    def _worth_trying(self) -> list[str]:
        """Kinds that have taken the model before, and cards that were only busy, full or faulty."""
        may_pass = any(error.cause in TRANSIENT_CAUSES for error in self._refusals.get("npu", ()))
        hopeful = self._has_loaded_on | ({"npu"} if may_pass else set())
        return [kind for kind in self._better if kind in hopeful]

    async def _keep_trying(self, on_move: Callable[[_Loaded], Awaitable[None]]) -> None:
        delays = growing_delays(*RETRY_SECONDS)
        while kinds := self._worth_trying:
            await asyncio.sleep(next(delays))
            try:
                loaded = await self.try_load(kinds)
            except Interrupted:
                return
            if loaded is not None:
                await on_move(loaded)
                self._update_reason()
            elif not self._worth_trying:
                self._update_reason()
                log.warning("model %r gives up on the NPU. %s", self._name, self.reason)

    def _update_reason(self) -> None:
        self.reason = self.reasons if self._better else None

    def _refuse(self, errors: list[ServingError], failure: ServingError | OSError) -> None:
        error = as_serving_error(failure, Cause.UNSUPPORTED)
        # If these flags have worked before, they are not wrong: a card that they need has gone.
        is_mistake = error.cause is Cause.BAD_SETUP and not self._has_loaded_on
        if is_mistake or isinstance(error, Interrupted):
            raise error
        errors.append(error)
