"""Refuses ambiguous results files, such as one whose rows could be single users or totals of many.

Each error says which option, such as --reward-column, or which edit would settle the doubt.
"""

from collections import defaultdict
from itertools import accumulate, pairwise
from statistics import median

from whicharm.offline.files import columns, names
from whicharm.offline.files.results.roles import FREQUENCIES, VISITS, Column, ColumnRoles, is_among, option
from whicharm.problems import Problem

# One user seldom has this many visits, and a row of totals seldom has fewer.
_MANY_VISITS = 50
_MANY_ROWS = 100


def check_variant(roles: ColumnRoles) -> None:
    """Raises a Problem if the variant column is only a guess, and another column has a cell `control`."""
    taken = roles.find("variant")
    if not taken or "variant" in roles.named or is_among(taken.header, ["variant"]):
        return
    if names.include_control(taken.counts) or names.are_variants(taken.counts):
        return
    for other in roles.columns:
        if other is not taken and other.header and names.include_control(other.counts):
            both = f"{taken.header!r} and {other.header!r}"
            raise roles.bad(f"{both} could each be the variant. Choose with --variant-column.")


def check_one_variant(roles: ColumnRoles) -> None:
    """Raises a Problem if a file that is about to be read as one variant has a column of variants."""
    for column in roles.columns:
        is_named = column.hints_at("variant") or names.are_variants(column.counts)
        if is_named and 1 < len(column.counts) < column.counts.total():
            raise roles.bad(
                f"`{column.header}` seems to hold variants. If so, give {option('variant', column.header)}. "
                "If each file is one variant, name the files so, as control.csv and test.csv."
            )


def check_totals(roles: ColumnRoles) -> None:
    """Raises a Problem if rows that were taken for totals of trials and successes may be something else."""
    trials, outcome = roles.find("trials"), roles.find("successes")
    if not (trials and outcome and trials.numbers and outcome.numbers):
        return
    # A workbook stores 5% as 0.05.
    if 0 < max(outcome.numbers.values()) < 1 and not any(text.endswith("%") for text in outcome.counts):
        complaint = f"column `{outcome.header}` holds fractions, and successes are whole."
        raise roles.bad(f"{complaint} If they are rates, change its header to `rate`.")
    if _repeats(roles):
        _check_repeats(roles, trials, outcome)
    if "trials" not in roles.named:
        _check_that_rows_add_up(roles, trials, outcome)


def _check_repeats(roles: ColumnRoles, trials: Column, outcome: Column) -> None:
    """Raises a Problem if a variant's rows may be single users, or a frequency table of a 0/1 outcome."""
    may_be_visits = is_among(trials.header, VISITS) and not _is_many(trials)
    if may_be_visits and not {"trials", "successes"} & set(roles.named):
        raise _users_or_totals(roles, outcome, trials)
    if outcome.is_binary and is_among(outcome.header, ["converted"]) and "successes" not in roles.named:
        remedy = f"or {option('successes', outcome.header)} if that column does count successes"
        raise _counts_outcomes(roles, outcome, trials, remedy)


def _check_that_rows_add_up(roles: ColumnRoles, trials: Column, outcome: Column) -> None:
    """Raises a Problem if adding up each variant's rows would seem to count the same users twice."""
    keys = _cells(roles, "experiment", "variant")
    by_variant: defaultdict[tuple[str, ...], list[tuple[float, float]]] = defaultdict(list)
    rows = zip(*(each.cells for each in roles.columns), strict=True)
    are_sums = (any(map(names.is_subtotal, row)) for row in rows)
    for count, successes, is_sum, *key in zip(trials.cells, outcome.cells, are_sums, *keys, strict=True):
        if trials.numbers.get(count) and not is_sum:
            by_variant[tuple(key)].append((trials.numbers[count], outcome.numbers.get(successes, 0)))
    if roles.has("date", "period"):
        is_suspect = _are_running_totals
        finding = "only grow, so they may be running totals. If so, keep the last"
    else:
        is_suspect = _repeat_their_trials
        finding = "may count the same users again, by another measure. If so, keep one set"
    if by_variant and all(map(is_suspect, by_variant.values())):
        remedy = f"If each row has other users, give {option('trials', trials.header)} to add them up."
        raise roles.bad(f"each variant's `{trials.header}` {finding}. {remedy}")


def _are_running_totals(rows: list[tuple[float, float]]) -> bool:
    """Returns whether (trials, successes) rows look cumulative, read from the top or from the bottom."""
    rows = rows if rows[0] < rows[-1] else rows[::-1]
    never_fall = all(one[0] <= other[0] and one[1] <= other[1] for one, other in pairwise(rows))
    return len(rows) > 2 and never_fall and rows[-1][0] >= 2 * rows[0][0]


def _repeat_their_trials(rows: list[tuple[float, float]]) -> bool:
    """Returns whether some leading rows hold as many trials in total as a run of rows just after them.

    That happens when the same users are listed twice: by device, say, and then by country.
    """
    sums = list(accumulate(trials for trials, _ in rows))
    return not set(sums).isdisjoint(2 * each for each in sums)


def check_users(roles: ColumnRoles) -> None:
    """Raises a Problem if rows that were taken for single users, but have no user id, may be totals."""
    outcome = roles.find("reward")
    if not (outcome and outcome.numbers) or "reward" in roles.named:
        return
    as_users = f"or {option('reward', outcome.header)} if each row is one user"
    is_count = not outcome.is_binary and is_among(outcome.header, [*columns.SUCCESSES, "successes"])
    is_short = len(outcome.cells) < _MANY_ROWS
    for other in roles.columns:
        if outcome.is_binary and is_among(other.header, FREQUENCIES):
            raise _counts_outcomes(roles, outcome, other, as_users)
        if is_count and other.is_count and other.hints_at("failures"):
            complaint = f"`{other.header}` seems to count failures. Add a column `trials`, with both together"
            raise roles.bad(f"{complaint}, {as_users}.")
        # Among many rows, a column such as `age` is above the outcome too.
        if is_count and other.bounds(outcome) and (other.hints_at("trials") or _is_many(other) or is_short):
            raise _users_or_totals(roles, outcome, other)
    if not outcome.is_binary and _has_a_row_for_each_period(roles):
        raise roles.bad(
            f"each variant has one row for each date, so `{outcome.header}` may be totals. Give their trials "
            f"with --trials-column and --successes-column, or a row per user; {as_users}.",
        )


def look_like_totals(roles: ColumnRoles) -> bool:
    """Guesses whether each row is a total over many users, and not one user with a count of visits."""
    trials = roles.find("trials")
    if not (trials and trials.numbers) or roles.has("user"):
        return False
    return _is_many(trials) or _has_a_row_for_each_period(roles)


def _is_many(trials: Column) -> bool:
    return median(trials.numbers[text] for text in trials.cells if text in trials.numbers) >= _MANY_VISITS


def _has_a_row_for_each_period(roles: ColumnRoles) -> bool:
    """Returns whether the file has one row for each variant and date, as daily totals do."""
    periods, variants = roles.find("date") or roles.find("period"), roles.find("variant")
    if not periods or _repeats(roles):
        return False
    if variants and len(variants.counts) > 1:
        return 2 * len(periods.counts) <= periods.counts.total() + len(variants.counts)
    # One variant's rows can only be told from users by having no time of day.
    return not any(":" in text for text in periods.counts)


def _repeats(roles: ColumnRoles) -> bool:
    """Returns whether a variant has several rows in one period, or in a file that has no periods."""
    keys = _cells(roles, "experiment", "variant", "date", "period")
    return max(len(set(zip(*keys, strict=True))), 1) < len(roles.columns[0].cells)


def _cells(roles: ColumnRoles, *wanted: str) -> list[list[str]]:
    return [column.cells for role in wanted if (column := roles.find(role))]


def _users_or_totals(roles: ColumnRoles, outcome: Column, trials: Column) -> Problem:
    totals = f"{option('trials', trials.header)} {option('successes', outcome.header)}"
    return roles.bad(
        f"its rows could be users or totals. If each is one user, give {option('reward', outcome.header)}. "
        f"If they are totals, give {totals}"
    )


def _counts_outcomes(roles: ColumnRoles, outcome: Column, counts: Column, remedy: str) -> Problem:
    return roles.bad(
        f"`{counts.header}` seems to count the users who have each value of `{outcome.header}`. Give a row "
        f"for each variant with its trials and successes, {remedy}."
    )
