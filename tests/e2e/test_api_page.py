"""/docs in a real browser."""

from tests.support.browser import chromium
from tests.support.servers import serve


def test_the_page_can_be_browsed_signed_out_on_a_desk_and_a_phone(tmp_path):
    with serve(tmp_path, workers=1) as server, chromium() as browser:
        for width in (1280, 360):
            page, complaints = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("console", lambda message, seen=complaints: seen.append(message.text))
            page.goto(f"{server.url}/docs")
            page.get_by_role("link", name="Choose a variant").click()
            assert f"curl {server.url}/choose" in page.locator(":target").inner_text()
            page.locator(":target").get_by_role("link", name="Decision").click()
            assert "probability" in page.locator(":target").inner_text()
            assert page.locator("html").evaluate("html => html.scrollWidth") <= width
            assert complaints == []
