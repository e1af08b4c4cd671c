"""Compares two replies, allowing for rounding."""

import pytest


def differences(now, then, place="", rel=1e-9):
    """Returns where they differ. `now` may have more fields, and sum in another order."""
    if isinstance(then, dict) and isinstance(now, dict):
        pairs = [(now.get(field, "absent"), value, f"{place}.{field}") for field, value in then.items()]
    elif isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        pairs = [(*pair, f"{place}[{at}]") for at, pair in enumerate(zip(now, then, strict=True))]
    else:
        is_same = now == (pytest.approx(then, rel=rel) if isinstance(then, float) else then)
        return [] if is_same else [f"{place}: {now!r}, in place of {then!r}"]
    return [each for pair in pairs for each in differences(*pair, rel)]
