"""The system's Chromium, driven through Playwright."""

import shutil
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

# The shell comes first: the whole browser spends a second on the address bar of each window.
PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program)) as browser,
    ):
        yield browser


@contextmanager
def static_site(folder):
    """Serves the folder's files on loopback, and gives their origin."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as pages:
        threading.Thread(target=pages.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{pages.server_port}"
        finally:
            pages.shutdown()


def sign_in(page, key, path="/"):
    page.goto(path)
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible(timeout=30_000)
