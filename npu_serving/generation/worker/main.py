"""The worker's loop: take orders, start steps, and report each step's tokens.

Arguments: the parent's pid, and a socket's descriptor. Messages are pickled; they come from our
own parent, never from the network.
"""

import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

from npu_serving.core.errors import Cause
from npu_serving.core.framing import BlockingChannel
from npu_serving.core.logs import log_to_stderr
from npu_serving.core.tensors import Array
from npu_serving.generation.worker.jobs import Decoder, StepRow
from npu_serving.generation.worker.scheduler import DecodeStep, TokenScheduler
from npu_serving.runtime.runner import as_serving_error
from npu_serving.runtime.worker_main import live_and_die_with

_A_STEP_ENDED, _HUNG_UP = ("ended",), ("hung up",)


def _serve(line: BlockingChannel, decoder: Decoder) -> None:
    news: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
    threading.Thread(target=_listen, args=(line, news), daemon=True).start()
    scheduler, under_way = TokenScheduler(decoder), deque[tuple[DecodeStep, "Future[Array]"]]()
    while (message := news.get()) is not _HUNG_UP:
        if message[0] == "memory":
            line.send(("memory", decoder.memory_used()))
        elif message is not _A_STEP_ENDED:
            getattr(scheduler, message[0])(message[1])
        while under_way and under_way[0][1].done():
            step, logits = under_way.popleft()
            line.send(("events", scheduler.finish(step, logits.result())))
        # Orders first, so that requests that came together are batched together.
        while news.empty() and len(under_way) < decoder.stages and (new := scheduler.next_step()):
            under_way.append((new, decoder.start(new.rows)))
            under_way[-1][1].add_done_callback(lambda _: news.put(_A_STEP_ENDED))


def _listen(line: BlockingChannel, news: "SimpleQueue[tuple[Any, ...]]") -> None:
    with suppress(OSError):
        while True:
            news.put(line.receive())
    news.put(_HUNG_UP)


def _live(line: BlockingChannel) -> None:
    cause = Cause.UNSUPPORTED
    try:
        with closing(line.receive()[1]()) as decoder:
            try:
                for trial in (StepRow(0, [0, 0], 0, None), StepRow(0, [0], 2, None)):
                    line.send(("trying",))
                    logits = decoder.start([trial]).result()
                line.send(("loaded", logits.shape[1], decoder.memory_used()))
                cause = Cause.INTERNAL
                _serve(line, decoder)
            except ConnectionError:
                pass
            except Exception as error:  # Before the close, which after a fault may be slow.
                line.send(("failed", as_serving_error(error, cause)))
    except Exception as error:
        with suppress(OSError):
            line.send(("failed", as_serving_error(error, cause)))


def main(parent: str, descriptor: str) -> None:
    live_and_die_with(int(parent))
    log_to_stderr()
    _live(BlockingChannel(int(descriptor)))


if __name__ == "__main__":
    main(*sys.argv[1:])
