"""What the forms call a definition's fields and their values."""

import re
from typing import NamedTuple


class Label(NamedTuple):
    text: str
    hint: str = ""
    is_common: bool = False  # the rest are folded away


# A field that is not listed here still gets a control, under the API's name and description.
LABELS = {
    "name": Label("Name", "What your code will use.", True),
    "description": Label("Description", "Optional.", True),
    "metric": Label(
        "Main metric", "What to call the outcome that it learns from, such as click or revenue.", True
    ),
    "direction": Label("Which is better", "", True),
    "reward_range": Label(
        "Rewards", "0 to 1 for clicks and conversions. For revenue, 0 to the largest order.", True
    ),
    "window_seconds": Label(
        "Wait for a reward", "Such as 10 minutes or 7 days. It can be widened later.", True
    ),
    "goal": Label("Goal", "Deciding sooner keeps more traffic on each variant until it is beaten.", True),
    "policy": Label("How traffic is shared", "", True),
    "features": Label(
        "Features", "Optional, one on each line, such as device. It learns which variant suits whom.", True
    ),
    "variants": Label("Variants", "The first enabled one is the control."),
    "metrics": Label("Further metrics and guardrails", "They are compared, but it does not learn from them."),
    "payload": Label("Payload", 'Optional JSON for your code, such as "A new headline" in quotes.', True),
    "guardrail": Label(
        "Guardrail", "Disables a variant that is worse than the control by over this. Empty for none.", True
    ),
    "label": Label("Label", "A name for people, which can be changed at any time."),
    "weight": Label("Weight", "Under a fixed split, traffic is in proportion to it."),
    "enabled": Label("Enabled"),
    "prior": Label("Prior", "Optional: starts it as if it had these results."),
    "kind": Label("Each visitor sees"),
    "segments": Label("Segments", "One on each line. Every call must then name one."),
    "traffic": Label("Visitors enrolled", "The rest get the control."),
    "min_share": Label("Least share of each variant"),
    "layer": Label("Layer", "Optional. Experiments in one layer share no user, so give each its own range."),
    "public": Label(
        "Browsers may call it", "Anyone can copy a public key from your pages, and make up results."
    ),
    "aggregate": Label("Several rewards for one visitor"),
    "clip_rewards": Label("Cap rewards outside the range", "Otherwise they are refused."),
    "missing_reward": Label("Worth of no reward", "0 if left empty."),
    "half_life_seconds": Label(
        "Half-life", "Optional, such as 3 days: fades old results, if the best variant changes."
    ),
    "planned_trials": Label(
        "Planned trials", "Optional, under a fixed split: one classic test at so many trials."
    ),
    "tolerated_loss": Label(
        "Tolerated loss", "A leader is safe to ship once it is expected to lose less than this."
    ),
    "ends_at": Label(
        "End (UTC)",
        "Optional. It then concludes on the leader, if that likely beats the control and passes guardrails.",
    ),
    "auto_conclude": Label("Conclude once a winner is proven"),
    "archive_after_seconds": Label(
        "Archive after concluding", "Optional, such as 30 days. Archiving is final."
    ),
    "simulated": Label("Made-up traffic", "It is totalled apart from real experiments."),
    "state": Label("State"),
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
