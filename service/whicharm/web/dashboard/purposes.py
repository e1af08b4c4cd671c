"""What a new test can be for, and the settings that each purpose fills in."""

from typing import NamedTuple


class Purpose(NamedTuple):
    title: str
    words: str
    texts: dict[str, str]  # by the form's input


PURPOSES = {
    "classic": Purpose(
        "A classic A/B test",
        "Splits visitors evenly, and tells you which variant is better and by how much.",
        {"policy": "uniform"},
    ),
    "earn": Purpose(
        "Earn while learning",
        "Moves visitors to the variant that works. Best for headlines, offers and many variants.",
        {},
    ),
    "rollout": Purpose(
        "A guarded rollout",
        "Shows a change to a few visitors, and stops it by itself if it does harm.",
        {
            "policy": "uniform",
            "new_variants.0.name": "current",
            "new_variants.0.weight": "90%",
            "new_variants.1.name": "new",
            "new_variants.1.weight": "10%",
            "new_metrics.0.name": "error",
            "new_metrics.0.direction": "lower",
            "new_metrics.0.guardrail.tolerance": "10%",
        },
    ),
}
