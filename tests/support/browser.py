"""The system's Chromium, driven through Playwright."""

import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program)) as browser,
    ):
        yield browser


def sign_in(page, key, path="/"):
    page.goto(path)
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible(timeout=30_000)
