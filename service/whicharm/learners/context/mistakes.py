"""Notices a feature that is sent in a form from which nothing can be learned."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from whicharm.learners.context.encoding import MAX_FEATURE_COLUMNS
from whicharm.learners.context.observations import MISSING, Contexts
from whicharm.model.names import plain_spelling
from whicharm.model.requests import Value

# A feature that so many trials have all lacked is taken to be left out, not rare.
_LEAST_TRIALS = 100
# One caller among several may be at fault, so this share of the latest trials is enough.
_LEAST_SHARE = 0.05
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")


class Mistake(Struct, frozen=True, array_like=True):
    kind: Literal["misnamed", "number_as_text", "never_sent"]
    example: str = ""  # the name or the value that came

    def in_words(self, feature: str) -> str:
        if self.kind == "misnamed":
            return f"The feature “{feature}” comes as “{self.example}”. Send it under its declared name."
        if self.kind == "number_as_text":
            return (
                f"The feature “{feature}” comes as text, such as “{self.example}”, whose size is not read."
                " Send it as a number or, if it is a code, put a letter in front."
            )
        return (
            f"The feature “{feature}” has not come with any visitor."
            " Send it in `context`, as text, a number or a boolean."
        )


def find_mistakes(
    features: Sequence[str], latest: Sequence[Mapping[str, Value]], everything: Contexts
) -> dict[str, Mistake]:
    """Returns mistakes by feature. `latest` has recent raw contexts; `everything` is the training set."""
    names, enough = Counter(name for each in latest for name in each), _LEAST_SHARE * len(latest)
    mistakes = {}
    for feature, codes in zip(features, everything.codes, strict=True):
        others = [
            name for name in names if name not in features and plain_spelling(name) == plain_spelling(feature)
        ]
        texts = (each.get(feature) for each in latest)
        numbers = [text for text in texts if isinstance(text, str) and _NUMBER.fullmatch(text)]
        if sum(names[name] for name in others) >= enough:
            mistakes[feature] = Mistake("misnamed", max(others, key=names.__getitem__))
        # A few distinct ones are learned as well as any other texts.
        elif len(numbers) >= enough and len(set(numbers)) > MAX_FEATURE_COLUMNS:
            mistakes[feature] = Mistake("number_as_text", numbers[-1])
        elif len(codes) >= _LEAST_TRIALS and (codes == MISSING).all():
            mistakes[feature] = Mistake("never_sent")
    return mistakes
