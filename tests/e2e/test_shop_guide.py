"""docs/guides/shop.md, run as it is written.

.ci/check-client sets SHOP_ENVIRONMENT to a new environment that has the client's wheel. Without it, the
client's distribution is built here and put on this environment's path.
"""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.browser import chromium
from tests.support.docs import ROOT, code_blocks
from tests.support.servers import WHICHARM, environment, is_listening, running, serve, wait_for

GUIDE = "docs/guides/shop.md"


@pytest.fixture
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture
def shop(tmp_path_factory, server):
    """The folder with the guide's files, and the variables to run its commands with."""
    folder = tmp_path_factory.mktemp("shop")
    for code in code_blocks(GUIDE, "python"):
        patient = code.replace('["WHICHARM_KEY"]', '["WHICHARM_KEY"], choose_seconds=30, reward_seconds=30')
        (folder / re.match(r"# (\S+)", code)[1]).write_text(
            patient.replace("http://127.0.0.1:8000", server.url)
        )
    env = environment({"WHICHARM_DATA_DIR": str(server.data_dir)})
    env["PATH"] = f"{Path(WHICHARM).parent}:{env['PATH']}"
    if "SHOP_ENVIRONMENT" in env:
        env["PATH"] = f"{env['SHOP_ENVIRONMENT']}/bin:{env['PATH']}"
    else:
        build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
        subprocess.run(build, cwd=ROOT / "client", check=True)
        env["PYTHONPATH"] = str(next(folder.glob("*.whl")))
    return folder, env


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def results(server):
    variants = server.get("/admin/experiments/buy-button/report")["variants"]
    return {each["name"]: (each["trials"], each["successes"]) for each in variants if each["trials"]}


def test_a_customer_is_one_rewarded_trial_and_a_crawler_is_none(server, shop, port):
    folder, env = shop
    script = "\n".join(code_blocks(GUIDE, "sh")).replace("8080", str(port))
    options = {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(["sh", "-e", "-c", script], **options) as shell:
        try:
            shell.wait(120)
        finally:
            # A script that stops early leaves Flask running.
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        printed = shell.stdout.read()
        assert (shell.returncode, "2 passed" in printed) == (0, True), printed
        before, after = re.findall("<button>(.*)</button>", printed)
        assert before == after
        wait_for(lambda: any(successes for _, successes in results(server).values()), 20)
        assert results(server) == {before: (1, 1)}


def test_the_page_is_exposed_only_once_it_is_visible(server, shop, port):
    folder, env = shop
    server.post("/admin/experiments", {"name": "buy-button", "variants": ["Buy", "Add to basket"]})
    flask = ["flask", "--app", "shop", "run", "--port", str(port)]
    with (
        running(flask, cwd=folder, env=env | {"WHICHARM_KEY": server.keys.client[0]}),
        chromium() as browser,
    ):
        wait_for(lambda: is_listening(port))
        hidden, visible = browser.new_page(), browser.new_page()
        # A headless browser hides no page.
        hidden.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
        hidden.goto(f"http://127.0.0.1:{port}")
        visible.goto(f"http://127.0.0.1:{port}")
        assert wait_for(lambda: results(server), 20) == {visible.text_content("button"): (1, 0)}
        hidden.reload()
        assert hidden.locator("script").count() == 1, "It is still deferred"
        hidden.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        wait_for(lambda: sum(trials for trials, _ in results(server).values()) == 2, 20)
