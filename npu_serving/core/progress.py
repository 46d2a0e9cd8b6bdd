"""Shows that slow work, such as a compile, is still going."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 20


@contextmanager
def working(label: str, progress: Callable[[], str] = str) -> Iterator[None]:
    """A running clock on a terminal; elsewhere, a log line now and then. Each has `progress`."""
    log.info("%s", label)
    finished = threading.Event()
    show = _show_clock if sys.stderr.isatty() else _log_now_and_then
    ticker = threading.Thread(target=show, args=(label, progress, finished), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        finished.set()
        ticker.join()


def _show_clock(label: str, progress: Callable[[], str], finished: threading.Event) -> None:
    from tqdm import tqdm

    with tqdm(desc=label, bar_format="{desc} [{elapsed}{postfix}]", leave=False) as bar:
        while not finished.wait(0.5):
            bar.set_postfix_str(progress())


def _log_now_and_then(label: str, progress: Callable[[], str], finished: threading.Event) -> None:
    started = time.monotonic()
    while not finished.wait(_LOG_EVERY_SECONDS):
        done = filter(None, [f"{time.monotonic() - started:.0f} s", progress()])
        log.info("%s: %s so far", label, " and ".join(done))
