"""Reloads a model when the `fluid_time_file` in its folder is touched, as Paddle Serving does."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError

log = logging.getLogger(__name__)

TOUCH_FILE = "fluid_time_file"
_POLL_SECONDS = 1


@dataclass(eq=False)
class ReloadTrigger:
    """Says which folder to watch for a served model, and how to load that model again."""

    folder: Path
    seen: int | None
    """When the file was last touched, before the model's own files were read."""
    reload: Callable[[], Awaitable[object]]


async def touched_at(folder: Path) -> int | None:
    with suppress(OSError, RuntimeError):  # The latter if no thread can be had now.
        return (await in_background((folder / TOUCH_FILE).stat)).st_ctime_ns
    return None


async def follow_touches(watched: Callable[[], dict[ReloadTrigger, str]]) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        for trigger, name in watched().items():
            now = await touched_at(trigger.folder)
            if now not in (None, trigger.seen) and trigger in watched():
                trigger.seen = now
                log.info("%s was touched", trigger.folder / TOUCH_FILE)
                try:
                    await trigger.reload()
                    log.info("model %r is reloaded", name)
                    continue
                except ServingError as error:
                    log.error("model %r is not reloaded, and goes on serving: %s", name, error)
                gc.collect()  # The copy that failed may still hold claims on cards.
