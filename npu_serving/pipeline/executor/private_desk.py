"""Models for a script that uses `LocalPredictor` with no server running."""

import asyncio
import os
import threading

import uvloop

from npu_serving.core.logs import log_to_stderr
from npu_serving.pipeline.executor.desk import Desk
from npu_serving.pipeline.executor.listener import WorkerListener, new_address


class PrivateDesk:
    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        log_to_stderr()
        self.address = new_address()
        self._desk, self._door = Desk(), WorkerListener(self.address)
        self._door.greeters["models"] = self._desk.greet
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._door.open(), self._loop).result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._door.close)
        # As Python exits, its thread pools are gone already. Workers die with us all the same.
        asyncio.run_coroutine_threadsafe(self._desk.unload(), self._loop).exception()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
