"""docs/guides/pricing.md over its real weeks, through the injected clock and with seeded draws.

test_guides.py runs the same commands in one go against real processes.
"""

import re
import subprocess
from collections import defaultdict
from datetime import UTC, datetime
from random import Random

import pytest

from tests.support.docs import ROOT
from tests.support.servers import environment
from tests.support.service import KEYS
from tests.support.shown import shown

GUIDE = "docs/guides/pricing.md"
DAY_SECONDS, TRIAL_DAYS, VISITORS_A_DAY = 86_400, 14, 600
SIGNUPS = {"current": 0.2, "raised": 0.18}
PAYING, REFUNDED, SEATS = 0.5, 0.1, (1, 1, 1, 2, 2, 3)


def timestamp(at_ms):
    return datetime.fromtimestamp(at_ms / 1000, UTC).isoformat()


@pytest.fixture
def follow(service):
    """Runs the commands under one of the guide's headings, and returns the statuses of its rewards."""
    sections = dict(re.findall(r"## ([^\n]*)\n(.*?)(?=\n## |\Z)", (ROOT / GUIDE).read_text(), re.DOTALL))

    def run(heading, date=""):
        # The guide's `call` reads a data folder for its key, and `date` reads the real clock.
        call = f'curl -fsS -X "$1" "{url}$2" -H "Authorization: Bearer {KEYS.admin[0]}" -d "$3"'
        stand_ins = f"call() {{ {call}; }}; date() {{ echo {date}; }}"
        commands = re.findall("```sh\n(.*?)```", sections[heading], re.DOTALL)
        script = "\n".join([stand_ins, *commands])
        printed = subprocess.check_output(["sh", "-ec", script], env=environment(), text=True)
        service.drain()
        return re.findall(r'"status":"(\w+)"', printed)

    with shown(service) as url:
        yield run


def days_of_business(service):
    """Plays the guide's made-up business, and yields each day's number at its end."""
    luck, due = Random(0), defaultdict(list)
    for day in range(1, 60):
        for number, decision in enumerate(service.choose_many(VISITORS_A_DAY, "pricing", f"day{day}-")):
            team = {"experiment": "pricing", "user_id": f"day{day}-{number}"}
            if luck.random() > SIGNUPS[decision["variant"]]:
                continue
            due[day].append(team | {"metric": "signup"})
            if luck.random() > PAYING:
                continue
            euros = decision["payload"]["euros"] * luck.choice(SEATS)
            invoice = team | {"reward": euros, "event_id": "invoice"}
            due[day + TRIAL_DAYS] += [invoice | {"metric": "revenue"}, invoice | {"metric": "order-value"}]
            if luck.random() < REFUNDED:
                days = TRIAL_DAYS + luck.randrange(7)
                at = {"occurred_at": timestamp(service.clock() + (days + 0.5) * DAY_SECONDS * 1000)}
                taken_back = {"metric": "revenue", "reward": -euros, "event_id": "refund"}
                due[day + days + 1] += [team | at | taken_back, team | at | {"metric": "refund"}]
        service.clock.advance(600)
        results = service.ok("POST", "/reward/batch", {"requests": due.pop(day)})["results"]
        assert {each["status"] for each in results} == {"counted"}
        service.clock.advance(DAY_SECONDS - 600)
        service.drain()
        yield day


def lift_in_words(results):
    raised = results["variants"][0]
    if raised["lift"] is None:
        return "none yet"
    interval = " ({:+.1%} to {:+.1%})".format(*raised["lift_interval"]) if raised["lift_interval"] else ""
    return f"{raised['lift']:+.1%}{interval}".replace("-", "−")


def test_the_guides_calls_count_on_their_days(service, follow):
    follow("Define it")
    assert follow("Show a price") == ["counted"]
    service.clock.advance(TRIAL_DAYS * DAY_SECONDS)
    assert follow("Post each payment") == ["counted"] * 2
    assert follow("Post each payment") == ["duplicate"] * 2
    assert [row["reward"] for row in service.history("pricing")] == [58]

    # In the window's last hour, and posted after one night's job has failed.
    service.clock.advance(7 * DAY_SECONDS - 3600)
    refunded_at = timestamp(service.clock())
    service.clock.advance(1.5 * DAY_SECONDS)
    assert follow("Post refunds each night", refunded_at) == ["counted"] * 2
    report = service.report("pricing")
    observed = [
        variant["observed_rate"]
        for results in (report, *report["metrics"])
        for variant in results["variants"]
        if variant["trials"]
    ]
    assert observed == [0, 1, 58, 1]


def test_the_guides_table_is_what_the_report_gives(service, follow):
    follow("Define it")
    printed = re.findall(r"^\| \d+ \|.*", (ROOT / GUIDE).read_text(), re.MULTILINE)
    shown_days, rows = [int(row.split("|")[1]) for row in printed[:-1]], []
    for day in days_of_business(service):
        report = service.report("pricing")
        (signup, order_value, _), advice = report["metrics"], report["recommendation"]
        assert [check for check in report["health"] if not check["ok"]] == []
        assert advice["action"] == "wait" or (day > 23 and advice["variant"] == "raised")
        if day in shown_days or advice["action"] == "ship":
            lifts = " | ".join(map(lift_in_words, (report, signup, order_value)))
            rows.append(f"| {day} | `{advice['action']}` | {lifts} |")
        if advice["action"] == "ship":
            break
    assert rows == printed, "The guide should have:\n" + "\n".join(rows)
    assert advice["action"] == "ship" and "“signup”" in advice["message"]
    for results, true_lift in ((report, 0.305), (signup, -0.1), (order_value, 0.45)):
        low, high = results["variants"][0]["lift_interval"]
        assert low < true_lift < high
