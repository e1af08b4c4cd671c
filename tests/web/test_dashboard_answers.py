"""Each kind of experiment gives its answer in plain words, alike on its page and in `whicharm report`."""

import re

import pytest

from tests.support.gallery import KINDS, play_gallery
from tests.support.pages import Inputs, page_of, section, words
from tests.support.traffic import play
from whicharm.plain import numbers
from whicharm.plain.tables import Change, Group, Row, Table
from whicharm.web.dashboard.shown import Scale

JARGON = re.compile(
    r"(?i)\b(trials?|matured?|windows?|beaten|conclu\w+|verdict|leader|looks best|lost to learning|pt|pp"
    r"|base rate|logged|posterior|tuned_thompson|earn\w*|[a-z]+_seconds)\b"
)
# By experiment: its instruction, and words in the row of the variant that matters.
ANSWERS = {
    "checkout": ("Ship “One page”", "One page winner"),
    "pop-up": ("Keep “none”", "pop-up proven worse"),
    "button-colour": ("It is safe to ", "green not proven"),
    "onboarding": ("Wait", "checklist not proven"),
    "pricing": ("Ship “Bundles”", "Revenue per visitor"),
    "landing": ("Ship “text”", "With bounce Bounce rate Lift over control ← better"),
    "express-pay": ("Keep “current”", "express stopped by a guardrail"),
    "newsletter": ("Fix the set-up", "long in doubt"),
    "offer": ("Keep it running", "Order rate if all got it"),
    "answers": ("Ship “cited”", "were shown just one"),
    "load-time": ("Ship “edge”", "Average load ms"),
    "shop": ("Ship “Free", "stopped by a guardrail"),
}


def read_by_people(page):
    """Without the commands for developers."""
    return words(re.sub(r"(?s)<(pre|head)>.*?</\1>", "", page).replace("<", " <"))


@pytest.mark.parametrize("name", ANSWERS)
def test_it_answers_in_plain_words_in_every_state(service, printed, name):
    play_gallery(service, [name])
    path, (instruction, in_results) = f"/experiments/{name}", ANSWERS[name]
    page, text = page_of(service, path), printed(name)
    assert section(page, "answer").startswith(instruction) and in_results in section(page, "results")
    assert instruction in text
    figures = re.findall(r"[+−]?\d[\d,.]*\d%?", section(page, "results"))
    assert figures and [each for each in figures if each.replace("−", "-") not in text] == []
    adapts = "policy" not in KINDS[name][0] and name != "answers"
    assert ("Gain over an even split" in page) == ("Gain over an even split" in text) == adapts

    last = service.report(name)["variants"][0]["name"]
    for state, winner in (("running", None), ("paused", None), ("concluded", last), ("archived", last)):
        service.patch(name, state=state, winner=winner)
        actions = ("", "/conclude", "/archive", "/run", "/edit", "/delete") if state != "archived" else ("",)
        pages = [page_of(service, each) for each in ("/", *(path + action for action in actions))]
        # The command also gives a setting's name in the API, in brackets.
        said = [*map(read_by_people, pages), re.sub(r"” \(\w+\)", "”", printed(name))]
        assert JARGON.findall(" ".join(said)) == [], state


def test_a_stopped_variant_is_never_green_and_bounces_are_avoided(service):
    play_gallery(service, ["express-pay", "landing"])
    assert not re.search(r'(badge|range) good">(?!Fine)', page_of(service, "/experiments/express-pay"))
    assert "cases avoided" in section(page_of(service, "/experiments/landing"), "traffic")


def test_an_ended_test_still_says_what_its_guardrail_stopped(service):
    play_gallery(service, ["express-pay"])
    service.patch("express-pay", state="concluded", winner="current")
    answer = section(page_of(service, "/experiments/express-pay"), "answer")
    assert answer.startswith("Done") and "The guardrail “payment_error” stopped “express”" in answer


def test_the_rates_behind_a_stop_are_on_the_first_screen(service):
    play_gallery(service, ["express-pay"])
    control, stopped = (each["rate"] for each in service.report("express-pay")["metrics"][0]["variants"])
    sentence = f"Payment error rate: {stopped:.2%} with “express”, and {control:.2%} with the control."
    assert sentence in section(page_of(service, "/experiments/express-pay"), "results")


def test_one_visitor_is_not_several(service, printed):
    service.create()
    service.choose()
    assert "1 visitor, as of" in page_of(service) and "1 visitor at" in printed()


def test_no_reward_is_not_shown_as_a_tie(service):
    play_gallery(service, ["newsletter"])
    results = section(page_of(service, "/experiments/newsletter"), "results")
    assert re.search(r"long in doubt \d+ 0 0.00% –", results)


def test_a_long_name_is_whole_in_the_instruction_and_cut_short_in_its_grounds(service):
    service.create(
        variants=[{"name": "a", "label": f"<b> & {'very ' * 10}long"}, {"name": "b", "enabled": False}]
    )
    assert f"Keep “<b> & {'very ' * 10}long”" in section(page_of(service), "answer")
    service.patch(state="concluded", winner="a")
    page = page_of(service)
    assert "gets “<b> & very very … very very long”" in section(page, "answer") and "<b>" not in page


def test_with_features_nobody_is_in_two_rows_and_ending_it_says_who_would_lose(service):
    play_gallery(service, ["offer"])
    page, ending = (page_of(service, f"/experiments/offer{each}") for each in ("", "/conclude"))
    rows = dict(re.findall(r"<dt>(\w+)</dt><dd>(.*?)</dd>", page.partition('id="variants"')[0]))
    small = {
        name: re.fullmatch(rf"“device” is {device} and “basket” is under ([\d.]+)", words(rows[name]))
        for name, device in (("gift", "phone"), ("discount", "desktop"))
    }
    assert re.match(r"“basket” is [\d.]+ or more", words(rows["shipping"]))
    large = min(map(float, re.findall(r"\d[\d.]*", words(rows["shipping"]))))
    assert all(60 < float(each[1]) <= large < 80 for each in small.values())
    assert "winner" not in section(page, "results") and "By device" not in page
    assert "winner" not in Inputs(ending).values and words(ending).count("Some visitors would lose") == 3


def test_a_duel_has_one_figure_for_each_pair_and_counts_those_shown_alone(service):
    play_gallery(service, ["answers"])
    page, rows = page_of(service, "/experiments/answers"), service.history("answers")
    alone = sum(row["rival"] is None for row in rows)
    assert f"{len(rows) - alone:,} visitors saw two variants" in page and f"Another {alone:,} were" in page
    assert re.findall(r"[\d.]+%", section(page, "results") + section(page, "pairs")) == ["95%"]


def test_a_long_list_has_the_best_with_their_lifts_and_all_that_are_charted(service):
    names = [f"v{number}" for number in range(60)]
    service.create(variants=names, policy="uniform")
    play(service, dict.fromkeys(names, 0.2) | {"v41": 0.9, "v57": 0.7}, 3000, batch=1000)
    service.clock.advance(3600)
    page = page_of(service)
    listed = list(dict.fromkeys(re.findall(r"\bv\d+", section(page, "results"))))
    charted = set(re.findall(r'<li title="(v\d+)"', page))
    assert (listed[:3], len(listed), len(charted)) == (["v0", "v41", "v57"], 20, 7) and charted <= set(listed)
    assert f"{service.column('lift')[57]:+.1%}" in section(page, "results")
    assert re.findall(r"\bv\d+", section(page, "variants")) == [each for each in names if each in listed]


def test_a_vast_range_is_cut_short_and_leaves_its_estimate_clear_of_zero():
    change = Change(3.157, (-0.921, 353.787), numbers.lift)
    table = Table("", [], [], None, False, [Group("", [Row("b", "b", [], change, None, False)])])
    assert (change.range, Scale.of(table).at(change.estimate)) == ("−92.1% to over +1,000%", "73.8%")
    assert Change(12, (11, 13), numbers.lift).range == "+1,100.0% to +1,300.0%"


def test_the_overview_says_which_variants_an_ending_is_best_among(service):
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=5)
    play(service, {"a": 0.1, "b": 0.5, "c": 0.9}, 600, batch=300)
    service.clock.advance(3600)
    service.patch(variants=[{"name": "c", "enabled": False}], state="concluded", winner="b")
    assert "Ended on b Proven best of those enabled" in words(page_of(service, "/"))


def test_a_reported_failure_is_no_conversion(service):
    service.create(policy="uniform")
    decisions = service.choose_many(100, eligible=["a"])
    service.reward_many(decisions[:7])
    service.reward_many(decisions[7:], reward=0)
    assert "a control 100 7 " in section(page_of(service), "results")


def test_a_label_is_used_unless_it_is_ambiguous_and_a_metric_is_never_taken_for_a_setting(service):
    variants = [
        {"name": "a", "label": "Same"},
        {"name": "b", "label": "Same"},
        {"name": "c", "label": "`goal`"},
    ]
    service.create(variants=variants, metric="traffic")
    service.choose()
    page = page_of(service)
    assert re.findall(r"\b[ab]\b|Same|`goal`", section(page, "results"))[:3] == ["a", "b", "`goal`"]
    assert "counted for “traffic”" in section(page, "answer")
    service.patch(state="concluded", winner="c", variants=[{"name": "c", "label": "“Hi” `goal`"}])
    assert "gets ““Hi” `goal`”" in section(page_of(service), "answer")


def test_with_no_rewards_the_control_is_preselected_and_running_again_says_what_it_turns_off(service):
    service.create(variants=["new", "control", "bold"], auto_conclude=True)
    service.choose_many(50)
    assert Inputs(page_of(service, "/experiments/test/conclude")).values["winner"] == "control"
    service.patch(state="concluded", winner="new")
    assert "“End once a winner is proven” will be turned off" in page_of(service, "/experiments/test/run")
    values = Inputs(page_of(service, "/experiments/test/conclude")).values
    service.client.post("/experiments/test/conclude", data=values | {"winner": "bold"})
    changed = service.ok("GET", "/admin/experiments/test")
    assert (changed["winner"], changed["auto_conclude"]) == ("bold", True)
