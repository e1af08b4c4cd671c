"""What people are shown in place of a definition's fields and values, in forms, advice and the log."""

import re
from typing import NamedTuple


class Caption(NamedTuple):
    text: str
    hint: str = ""


# In the order in which a form asks for them.
LABELS = {
    "name": Caption("Name", "What your code will use."),
    "label": Caption("Label", "Optional: what to call it on these pages."),
    "description": Caption("Description", "Optional: what you expect, and later what you learned."),
    "variants": Caption("Variants", "List the present version first. The others are compared with it."),
    "weight": Caption("Share of traffic", "Such as 90%, or a weight: 2 gets twice as much as 1."),
    "payload": Caption("Payload", 'Optional JSON for your code, such as "A new headline" in quotes.'),
    "enabled": Caption("Enabled"),
    "prior": Caption("Head start", "Optional: starts it as if it had these results."),
    "metric": Caption("Main metric", "What you will judge it by, such as click, sale or revenue."),
    "direction": Caption("Which is better"),
    "guardrail": Caption(
        "Guardrail",
        "Stops a variant that is worse than the control by over this, such as 10%. Empty for none.",
    ),
    "reward_range": Caption(
        "Range of a reward", "0 to 1 for clicks and conversions. For revenue, 0 to the largest order."
    ),
    "window_seconds": Caption(
        "Wait for a reward", "How long a visitor has to convert, such as 10 minutes or 7 days."
    ),
    "metrics": Caption("Guardrails and other metrics", "They are compared, but the main metric decides."),
    "policy": Caption("How traffic is shared"),
    "goal": Caption("Goal", "A sooner answer keeps more traffic on each variant until it is proven worse."),
    "min_share": Caption("Least share of each variant"),
    "features": Caption(
        "Features", "Optional, one on each line, such as device. It learns which variant suits whom."
    ),
    "segments": Caption(
        "Segments", "Optional, one on each line. Each has its own split, and every call names one."
    ),
    "half_life_seconds": Caption(
        "Half-life", "Optional, such as 3 days: fades old results, if the best variant changes."
    ),
    "kind": Caption("Each visitor sees"),
    "audience": Caption(
        "Audience",
        "Conditions on the context, one on each line, such as “plan in pro, team” or “seats < 10”. Visitors"
        " who do not meet them all get the control.",
    ),
    "traffic": Caption("Share of visitors in the test", "The rest get the control."),
    "control": Caption(
        "Control",
        "The variant that the others are compared with, and that visitors outside the test get."
        " Unless you give one, it is the one named `control`, or else the first.",
    ),
    "overrides": Caption(
        "Overrides",
        "For testers: a user id and its variant on each line, as “qa-1 = new”. They are not counted.",
    ),
    "layer": Caption(
        "Layer", "Optional. Experiments in one layer share no user, so give each its own range."
    ),
    "attributes": Caption(
        "Attributes", "One on each line, such as country. Results are broken down by them, and come sooner."
    ),
    "aggregate": Caption(
        "Several rewards for one visitor",
        "For load time or order value, take the average: a visitor with no event then adds nothing.",
    ),
    "delivery_seconds": Caption(
        "Wait for its delivery",
        "How much later a reward may still be sent, as by a nightly job, if it happened in time.",
    ),
    "clip_rewards": Caption("Cap rewards outside the range", "Otherwise they are refused."),
    "missing_reward": Caption(
        "Worth of no reward",
        "0 if left empty. Needed if lower amounts are better, unless you take the average.",
    ),
    "public": Caption(
        "Browsers may call it", "Anyone can copy a public key from your pages, and make up results."
    ),
    "planned_trials": Caption(
        "Planned visitors", "Optional, under a fixed split: one classic test at so many visitors."
    ),
    "tolerated_loss": Caption(
        "Tolerated loss",
        "An unproven variant is safe to ship once you can expect to lose less than this by it. At a rate of"
        " 4%, 0.25% is one sale in 10,000 visitors.",
    ),
    "ends_at": Caption(
        "End (UTC)",
        "Optional. Everyone then gets the variant that is ahead, if it is likely better than the control and"
        " passes the guardrails.",
    ),
    "auto_conclude": Caption("End once a winner is proven"),
    "archive_after_seconds": Caption(
        "Archive after it ends", "Optional, such as 30 days. Archiving is final."
    ),
    "tags": Caption("Tags", "Optional, one on each line. The search finds them."),
    "simulated": Caption("Made-up traffic", "It is totalled apart from real experiments."),
    "state": Caption("State"),
    "winner": Caption("Variant for everyone"),
}
# The parts of the fields that take several values.
PARTS = {"0": "lowest", "1": "highest", "alpha": "successes", "beta": "failures"}
OPTIONS = {
    "higher": "Higher",
    "lower": "Lower",
    "earn": "The best results meanwhile",
    "decide": "A sooner answer",
    "single": "One variant",
    "duel": "Two variants, and picks the better",
    "first": "Keep the first",
    "sum": "Add them up",
    "mean": "Take the average for each event",
    "tuned_thompson": "Towards what works",
    "uniform": "A fixed split",
    "thompson": "Textbook Thompson sampling",
    "ucb": "UCB",
    "ucb1": "UCB1",
    "kl_ucb": "KL-UCB",
    "tsallis_inf": "Tsallis-INF",
}
STATES = {"running": "running", "paused": "paused", "concluded": "ended", "archived": "archived"}
# A user's name as a message quotes it. The name may quote something itself.
QUOTED = "“((?:[^“”]|“[^“”]*”)+)”"


def reworded(message: str, with_fields: bool = False) -> str:
    """Puts a form's words in place of the API's `fields` and `values`. Users' “names” are left alone.

    `with_fields` keeps each field's own name after its label, for a reader who has no form to look in.
    """

    def word(match: re.Match[str]) -> str:
        own = match[2] or ""
        field = own.rpartition(".")[2].partition("[")[0]
        if field in LABELS:
            return f"“{LABELS[field].text}”" + f" ({own})" * with_fields
        return f"“{OPTIONS[own]}”" if own in OPTIONS else match[0]

    message = re.sub(r'`"(\w+)": "(\w+)"`', r"`\1` to `\2`", message)
    return re.sub(rf"{QUOTED}|`([\w.\[\]]+)`", word, message)
