"""What each column of a table of results is called, and what it means."""

from whicharm.model.metric import Metric
from whicharm.plain.labels import Caption

VISITORS = Caption("Visitors", "How many got this variant. Someone with a user id counts once.")
SHARE_NOW = Caption("Traffic now", "Its share of the next visitors.")
ANSWERS = Caption(
    "Times judged", "How often someone saw it beside another variant, and said which was better."
)
RECORD = Caption(
    "Won–tied–lost against control", "The answers in which it was set against the control, in either order."
)

_RANGE = "The bar is the range in which the truth lies, with 95% confidence, however often you look."
_RATE = (
    " had every visitor got it. That allows for luck, for when and to whom it was shown, and for rewards"
    " still to come, so it can differ from the plain average."
)
_UNNAMED = "reward"  # the main metric's name by default


def count(metric: Metric) -> Caption:
    if not metric.is_share:
        return Caption(
            f"With {_in_words(metric, 'a value')}",
            f"The visitors for whom a value of “{metric.name}” was reported.",
        )
    if metric.direction == "lower":
        return Caption(
            f"With {_in_words(metric, 'an event')}", f"To how many “{metric.name}” happened. Fewer is better."
        )
    return Caption("Conversions", f"How many did what “{metric.name}” stands for.")


def rate(metric: Metric) -> Caption:
    if metric.is_mean:
        return Caption(
            f"Average {_in_words(metric, 'value')}", f"The variant's average for each event,{_RATE}"
        )
    if not metric.is_share:
        name = _capitalised(_in_words(metric, "value"))
        return Caption(f"{name} per visitor", f"What the variant would have had for each visitor,{_RATE}")
    name = _capitalised(_in_words(metric, "conversion" if metric.direction == "higher" else "event"))
    return Caption(
        f"{name} rate", f"The share of visitors with “{metric.name}” that the variant would have had,{_RATE}"
    )


def change(is_lift: bool) -> Caption:
    if is_lift:
        return Caption("Lift over control", f"How much higher its rate is: 5% against 4% is +25%. {_RANGE}")
    return Caption("Difference from control", f"Its rate less the control's, which is not above 0. {_RANGE}")


LEAD = Caption(
    "Lead over control", f"If 60% of answers prefer it and 40% the control, its lead is +20 points. {_RANGE}"
)


def _in_words(metric: Metric, if_unnamed: str) -> str:
    return if_unnamed if metric.name == _UNNAMED else metric.name.replace("_", " ")


def _capitalised(words: str) -> str:
    return words[0].upper() + words[1:]
