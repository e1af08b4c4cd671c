"""The labels and hints that forms show for a definition's fields and their values."""

import re
from typing import NamedTuple


class Caption(NamedTuple):
    text: str
    hint: str = ""
    is_common: bool = False  # the rest are folded away


# A field that is not listed here still gets a widget, under the API's name and description.
LABELS = {
    "name": Caption("Name", "What your code will use.", True),
    "description": Caption("Description", "Optional: what you expect, and later what you learned.", True),
    "tags": Caption("Tags", "Optional, one on each line. The search finds them.", True),
    "metric": Caption(
        "Main metric", "What to call the outcome that it learns from, such as click or revenue.", True
    ),
    "direction": Caption("Which is better", "", True),
    "reward_range": Caption(
        "Rewards", "0 to 1 for clicks and conversions. For revenue, 0 to the largest order.", True
    ),
    "window_seconds": Caption(
        "Wait for a reward", "Such as 10 minutes or 7 days. It can be changed later.", True
    ),
    "goal": Caption("Goal", "Deciding sooner keeps more traffic on each variant until it is beaten.", True),
    "policy": Caption("How traffic is shared", "", True),
    "features": Caption(
        "Features", "Optional, one on each line, such as device. It learns which variant suits whom.", True
    ),
    "variants": Caption("Variants", "Name the present version `control`, or list it first."),
    "control": Caption(
        "Control",
        "The variant that the others are compared with, and that is served when nothing is drawn."
        " Unless you give one, it is the one named `control`, or else the first.",
    ),
    "metrics": Caption(
        "Further metrics and guardrails", "They are compared, but it does not learn from them."
    ),
    "payload": Caption("Payload", 'Optional JSON for your code, such as "A new headline" in quotes.', True),
    "guardrail": Caption(
        "Guardrail", "Disables a variant that is worse than the control by over this. Empty for none.", True
    ),
    "label": Caption("Label", "A name for people, which can be changed at any time."),
    "weight": Caption("Weight", "Under a fixed split, traffic is in proportion to it."),
    "enabled": Caption("Enabled"),
    "prior": Caption("Prior", "Optional: starts it as if it had these results."),
    "kind": Caption("Each visitor sees"),
    "attributes": Caption(
        "Attributes", "One on each line, such as country. Results are broken down by them, and come sooner."
    ),
    "audience": Caption(
        "Audience",
        "Conditions on the context, one on each line, such as “plan in pro, team” or “seats < 10”. Visitors"
        " who do not meet them all get the control.",
    ),
    "overrides": Caption(
        "Overrides",
        "For testers: a user id and its variant on each line, as “qa-1 = new”. They are not counted.",
    ),
    "segments": Caption("Segments", "One on each line. Every call must then name one."),
    "traffic": Caption("Visitors enrolled", "The rest get the control."),
    "min_share": Caption("Least share of each variant"),
    "layer": Caption(
        "Layer", "Optional. Experiments in one layer share no user, so give each its own range."
    ),
    "public": Caption(
        "Browsers may call it", "Anyone can copy a public key from your pages, and make up results."
    ),
    "aggregate": Caption(
        "Several rewards for one visitor",
        "For load time or order value, take the mean: a visitor with no event then adds nothing.",
    ),
    "delivery_seconds": Caption(
        "Wait for its delivery",
        "How long after that wait a reward may still be sent, as by a nightly job, if it happened in time.",
    ),
    "clip_rewards": Caption("Cap rewards outside the range", "Otherwise they are refused."),
    "missing_reward": Caption(
        "Worth of no reward", "0 if left empty. Needed if lower amounts are better, unless you take the mean."
    ),
    "half_life_seconds": Caption(
        "Half-life", "Optional, such as 3 days: fades old results, if the best variant changes."
    ),
    "planned_trials": Caption(
        "Planned trials", "Optional, under a fixed split: one classic test at so many trials."
    ),
    "tolerated_loss": Caption(
        "Tolerated loss", "A leader is safe to ship once it is expected to lose less than this."
    ),
    "ends_at": Caption(
        "End (UTC)",
        "Optional. It then concludes on the leader, if that likely beats the control and passes guardrails.",
    ),
    "auto_conclude": Caption("Conclude once a winner is proven"),
    "archive_after_seconds": Caption(
        "Archive after concluding", "Optional, such as 30 days. Archiving is final."
    ),
    "simulated": Caption("Made-up traffic", "It is totalled apart from real experiments."),
    "state": Caption("State"),
}
# The parts of the fields that take several values.
PARTS = {"0": "lowest", "1": "highest", "alpha": "successes", "beta": "failures"}
OPTIONS = {
    "higher": "Higher",
    "lower": "Lower",
    "earn": "Earn the most",
    "decide": "Decide sooner",
    "single": "One variant",
    "duel": "Two variants, and picks the better",
    "first": "Keep the first",
    "sum": "Add them up",
    "mean": "Take the mean for each event",
    "tuned_thompson": "Towards what works",
    "uniform": "A fixed split",
    "thompson": "Textbook Thompson sampling",
    "ucb1": "UCB1",
    "kl_ucb": "KL-UCB",
    "tsallis_inf": "Tsallis-INF",
}


def reworded(detail: str) -> str:
    """Rewrites an API error message for the dashboard, replacing field names and values with their labels."""

    def word(name: str) -> str:
        last = name.rpartition(".")[2].partition("[")[0]
        return f"“{LABELS[last].text if last in LABELS else OPTIONS.get(name, name)}”"

    detail = re.sub(r'`"(\w+)": "(\w+)"`', r"`\1` to `\2`", detail)
    return re.sub(r"`([\w.\[\]]+)`", lambda match: word(match[1]), detail)
