"""The docs' commands, run as they are written."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.docs import code_blocks
from tests.support.servers import WHICHARM, environment, serve, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("guides")) as running:
        yield running


def follow(server, page, first_block=0, blocks=None):
    found = code_blocks(page, "sh")[first_block:][:blocks]
    script = "\n".join(found).replace("http://127.0.0.1:8000", server.url).replace(". .venv/bin/activate", "")
    env = environment({"WHICHARM_DATA_DIR": str(server.data_dir)})
    env["PATH"] = f"{Path(WHICHARM).parent}:{env['PATH']}"
    result = subprocess.run(["sh", "-e", "-c", script], env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r'"status":"(\w+)"', result.stdout)


def test_the_readme_gets_to_a_first_reward(server):
    assert follow(server, "README.md", first_block=1, blocks=1) == ["counted"]


def test_the_newsroom_guide(server):
    assert follow(server, "docs/guides/newsroom.md") == ["counted"]
    variants = server.get("/admin/experiments/story-1041/report")["variants"]
    assert [each["name"] for each in variants if each["enabled"]] == ["plain", "teaser-2"]


def test_the_slot_guide(server):
    assert follow(server, "docs/guides/slot.md") == ["counted"]
    report = server.get("/admin/experiments/home-hero/report")
    assert [each["name"] for each in report["variants"]] == ["bestsellers", "item-102", "item-103"]
    assert (report["trials"], report["retired"]["variants"]) == (1, 1)


def test_the_checkout_guide(server):
    # Each reply has a status of its own, and one for the experiment.
    assert follow(server, "docs/guides/checkout.md") == ["counted"] * 4 + ["duplicate"] * 2
    report = server.get("/admin/experiments/checkout-page/report")
    phone, failed_payments = report["segments"][0], report["metrics"][1]
    assert [each["observed_rate"] for each in phone["variants"] if each["trials"]] == [pytest.approx(64.9)]
    assert (sum(each["rewarded"] for each in failed_payments["variants"]), report["state"]) == (
        1,
        "concluded",
    )


def test_the_pricing_guide(server):
    assert follow(server, "docs/guides/pricing.md") == ["counted"] * 5
    assert server.get("/admin/experiments/pricing")["winner"] == "raised"


def test_the_context_guide(server):
    assert follow(server, "docs/guides/context.md") == ["counted"]
    report = server.get("/admin/experiments/offer/report")
    assert [each["name"] for each in report["features"]] == ["device", "basket", "returning"]


def test_the_duels_guide(server):
    assert follow(server, "docs/guides/duels.md") == ["counted"]
    wait_for(
        lambda: (
            sum(each["wins"] for each in server.get("/admin/experiments/answers/report")["preferences"]) == 1
        )
    )
