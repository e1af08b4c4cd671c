"""docs/guides/react.md, run as it is written, with the packed client in place of its `npm install`."""

import re
import subprocess
from pathlib import Path

from playwright.sync_api import expect

from tests.support import node
from tests.support.browser import chromium
from tests.support.docs import code_blocks
from tests.support.engines import free_port
from tests.support.servers import WHICHARM, environment, is_listening, running, serve, wait_for

GUIDE = "docs/guides/react.md"


def results(server, name):
    variants = server.get(f"/admin/experiments/{name}/report")["variants"]
    return {each["name"]: (each["trials"], each["successes"]) for each in variants if each["trials"]}


def test_the_shop_counts_what_is_seen_and_clicked_and_outlives_the_service(tmp_path):
    port, shop = free_port(), tmp_path / "shop"
    settings = {
        "WHICHARM_PUBLIC_KEYS": "public-key-for-tests",
        "WHICHARM_CORS_ORIGINS": f"http://127.0.0.1:{port}",
    }
    shop.mkdir()
    node.client_project(shop)
    create, start = code_blocks(GUIDE, "sh")
    with chromium() as browser, serve(tmp_path, workers=1, env=settings) as server:
        for code in code_blocks(GUIDE, "jsx"):
            own = code.replace("http://127.0.0.1:8000", server.url).replace("8080", str(port))
            (shop / re.match(r"// (\S+)", code)[1]).write_text(
                own.replace("_KEY }", "_KEY, chooseMs: 30000 }")
            )
        env = environment(settings | {"WHICHARM_DATA_DIR": str(server.data_dir)})
        env["PATH"] = f"{Path(WHICHARM).parent}:{env['PATH']}"
        script = create + start.replace("\nnode ", "\nexec node ")
        with running(["sh", "-e", "-c", script], cwd=shop, env=env, stdout=subprocess.DEVNULL) as process:
            wait_for(lambda: process.poll() is not None or is_listening(port))
            url, calls, errors = f"http://127.0.0.1:{port}", [], []
            assert "<h1>" in server.http.request("GET", url).data.decode(), "A crawler gets the page"
            page = browser.new_page()
            page.on("request", lambda sent: sent.url.startswith(server.url) and calls.append(sent.url))
            page.on("pageerror", lambda error: errors.append(error))
            first_paint = re.search("<h1>(.*)</h1>", page.goto(url).text())[1]
            assert wait_for(lambda: results(server, "headline")) == {first_paint: (1, 0)}
            assert (page.text_content("h1"), results(server, "basket-button")) == (first_paint, {})

            page.get_by_role("button").click()
            label = page.text_content("a")
            page.get_by_role("link").click()
            expect(page.get_by_text("Thank you.")).to_be_visible()
            wait_for(lambda: results(server, "basket-button") == {label: (1, 1)})
            wait_for(lambda: results(server, "headline") == {first_paint: (1, 1)})
            assert (errors, [each for each in calls if "/choose" in each]) == ([], [])

            server.process.terminate()
            server.process.wait()
            assert f'"variant":"{label}"' in page.goto(url).text()
            assert (page.text_content("h1"), '"default"' in page.content()) == (first_paint, False)
            assert '"reason":"default"' in browser.new_page().goto(url).text()
