"""The docs' commands, run as they are written."""

import re
import time

import pytest

from tests.support.docs import follow
from tests.support.servers import serve, wait_for

# A report includes all that was acknowledged longer ago than this.
REPORT_LAG_SECONDS = 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("guides")) as running:
        yield running


def statuses(printed):
    return re.findall(r'"status":"(\w+)"', printed)


def test_the_readme_gets_to_a_first_reward(server):
    assert statuses(follow(server, "README.md", first_block=1)) == ["counted"]


def test_the_newsroom_guide(server):
    assert statuses(follow(server, "docs/guides/newsroom.md")) == ["counted"]
    variants = server.get("/admin/experiments/story-1041/report")["variants"]
    assert [each["name"] for each in variants if each["enabled"]] == ["plain", "teaser-2"]


def test_the_slot_guide(server):
    assert statuses(follow(server, "docs/guides/slot.md")) == ["counted"]
    time.sleep(REPORT_LAG_SECONDS)
    report = server.get("/admin/experiments/home-hero/report")
    assert [each["name"] for each in report["variants"]] == ["bestsellers", "item-102", "item-103"]
    assert (report["trials"], report["retired"]["variants"]) == (1, 1)


def test_the_checkout_guide(server):
    # Each reply has a status of its own, and one for the experiment.
    assert statuses(follow(server, "docs/guides/checkout.md")) == ["counted"] * 4 + ["duplicate"] * 2
    time.sleep(REPORT_LAG_SECONDS)
    report = server.get("/admin/experiments/checkout-page/report")
    phone, failed_payments = report["segments"][0], report["metrics"][1]
    assert [each["observed_rate"] for each in phone["variants"] if each["trials"]] == [pytest.approx(64.9)]
    assert (sum(each["rewarded"] for each in failed_payments["variants"]), report["state"]) == (
        1,
        "concluded",
    )


def test_the_pricing_guide(server):
    assert statuses(follow(server, "docs/guides/pricing.md")) == ["counted"] * 5
    assert server.get("/admin/experiments/pricing")["winner"] == "raised"


def test_the_context_guide(server):
    assert statuses(follow(server, "docs/guides/context.md")) == ["counted"]
    report = server.get("/admin/experiments/offer/report")
    assert [each["name"] for each in report["features"]] == ["device", "basket", "returning"]


def test_the_duels_guide(server):
    assert statuses(follow(server, "docs/guides/duels.md")) == ["counted"]
    wait_for(
        lambda: (
            sum(each["wins"] for each in server.get("/admin/experiments/answers/report")["preferences"]) == 1
        )
    )
