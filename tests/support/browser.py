"""Real Chromium, through Playwright, with a record of all that a page asks for and complains of."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.support.slow import require_slow_mark

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]


@contextmanager
def chromium(*flags):
    require_slow_mark("a browser")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_QUIET, *flags])
        yield browser
        browser.close()


class WatchedPage:
    def __init__(self, page):
        self.page = page
        self.requests, self._heard, self._expected = [], [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self._heard.append(str(error)))
        page.on("dialog", lambda dialog: self._heard.append(f"a dialog: {dialog.message}"))
        page.on("console", self._note)

    @property
    def complaints(self):
        return [text for text in self._heard if not any(re.match(e, text) for e in self._expected)]

    def forgive(self, failure):
        """Chromium itself logs each call that fails, however well the page takes it."""
        self._expected.append(f"Failed to load resource: .*({failure})")

    def _note(self, message):
        if message.type in ("error", "warning"):
            self._heard.append(message.text)
