"""The reader that analyze, simulate and drive share."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.offline.files.rates import read_experiment
from whicharm.offline.files.results.reader import ResultsFile, read_outcomes
from whicharm.offline.files.table import TextFile
from whicharm.problems import Problem

ROWS = [("new", 1), ("old", 0), ("new", 1), ("old", 1), ("old", 0), ("new", 0), ("old", 0), ("new", 1)]
USERS = "user_id,group,converted\n" + "".join(f"u{at},{name},{won}\n" for at, (name, won) in enumerate(ROWS))
TOTALS = "Ad name,Impressions,Clicks\nold,4,1\nnew,4,3\n"
COLUMNS = "old,new\n0,1\n1,1\n0,0\n0,1\n"


@pytest.fixture
def file(tmp_path):
    def file(content, missing_reward=None, **columns):
        (path := tmp_path / "results.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return ResultsFile(TextFile(path), columns, missing_reward)

    return file


def counts(file, experiment=None):
    return {name: sample[:2] for name, sample in read_outcomes(file, experiment)[1].variants.items()}


@pytest.mark.parametrize(
    "content",
    [
        USERS,
        USERS.replace(",1\n", ",Yes\n").replace(",0\n", ",no\n"),
        "Conversions\nExported,2026-01-31\n\n" + USERS + "Total,,4\n",
        USERS + "Total,old,1\nTotal,new,3\n",
        USERS + ",Total,4\n",
        USERS.replace("user_id,group,converted", "UserID,Test Group,Purchased").replace(",", ";"),
        USERS.replace("\n", ",7\n").replace("converted,7", "converted,sessions"),
        TOTALS,
        TOTALS + "Total: account,8,4\n",
        "Campaign,Ad name,Impressions,Clicks,CTR\nx,old,4,1,25%\nx,new,4,3,75%\nTotal,,8,4,50%\n",
        "Variation,Visitors,Conversion rate\nold,4,25%\nnew,4,0.75\n",
        COLUMNS,
        "old,new,Remarks\n0,1,checked\n1,1,\n0,0,\n0,1,late\n",
        "Clicks\nExported,2026-01-31\n\n" + COLUMNS.replace(",", "\t"),
        ",old,new\n0,0,1\n1,1,1\n2,0,0\n3,0,1\nTotal,1,3\n",
        "Visit,old,new\n1,no,yes\n2,yes,yes\n3,no,no\n4,no,yes\n",
        ",old,new,Total\nVisitors,4,4,8\nConversions,1,3,4\nRate,25%,75%,50%\n",
    ],
    ids=range(17),
)
def test_every_shape_gives_the_same_counts_and_rates(file, content):
    assert list(counts(file(content)).items()) == [("old", (4, 1)), ("new", (4, 3))]
    assert read_experiment(file(content), None)[1].overall.tolist() == [0.25, 0.75]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from("ab"), st.integers(0, 1)), min_size=1))
def test_each_user_counts_once_and_only_in_one_variant(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("results") / "users.csv"
    path.write_text("user_id,variant,reward\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    expected = {variant: (0, 0) for _, variant, _ in rows}
    for user in {row[0] for row in rows}:
        variants, rewards = zip(*(row[1:] for row in rows if row[0] == user), strict=True)
        if len(set(variants)) == 1:
            trials, total = expected[variants[0]]
            expected[variants[0]] = trials + 1, total + max(rewards)
    assert counts(ResultsFile(TextFile(path))) == expected


def test_a_users_amounts_add_up_across_a_long_file(file):
    rows = "u,a,$5.50\n" + "NULL,b,0\n" * 60_000 + 'u,a,"$1,000"\n'
    assert counts(file("user,group,revenue\n" + rows)) == {"a": (1, 1005.5), "b": (60_000, 0)}


def test_a_user_may_be_in_two_experiments(file):
    both = file("experiment,user_id,variant,reward\nx,1,a,1\nx,2,b,0\ny,1,b,2.5\ny,2,a,0\n")
    assert (counts(both, "x"), counts(both, "y")) == (
        {"a": (1, 1), "b": (1, 0)},
        {"a": (1, 0), "b": (1, 2.5)},
    )


def test_columns_of_any_name_can_be_given(file):
    expected = {"old": (4, 1), "new": (4, 3)}
    users = USERS.replace("user_id,group,converted", "wer,Seite,Kauf")
    assert counts(file(users, variant="Seite", reward="Kauf", user="wer")) == expected
    with_visits = "group,visits,won\n" + "".join(f"{name},3,{won}\n" for name, won in ROWS)
    assert counts(file(with_visits, reward="won")) == expected
    assert counts(file(USERS, successes="converted")) == expected
    totals = "Seite;Besuche;Quote\nold;4;25,0 %\nnew;4;75,0 %\n"
    assert counts(file(totals, variant="Seite", trials="Besuche", successes="Quote")) == expected


def test_empty_outcomes_count_as_they_are_told_to(file):
    assert counts(file(USERS + "u8,old,\nu9,old,NA\n", 0))["old"] == (6, 1)
    assert counts(file(COLUMNS + ",1\n")) == {"old": (4, 1), "new": (5, 4)}
    assert counts(file(COLUMNS + ",1\n", 0))["old"] == (5, 1)


def test_other_amounts_in_the_column_settle_its_decimal_mark(file):
    assert counts(file("group\trevenue\na\t1,234\nb\t2,5\n")) == {"a": (1, 1.234), "b": (1, 2.5)}
    assert counts(file("group\trevenue\na\t1,234\nb\t2.5\n")) == {"a": (1, 1234), "b": (1, 2.5)}


@pytest.mark.parametrize("name", ["Größe", "½ price"])
@pytest.mark.parametrize("content", [USERS, TOTALS, COLUMNS], ids=["users", "totals", "columns"])
def test_names_in_cp1252_are_read_rightly(file, content, name):
    saved = file(content.replace("new", name).encode("cp1252"))
    if content == COLUMNS:
        saved = replace(saved, variant_columns=["old", name])
    assert counts(saved)[name] == (4, 3)


def test_a_name_in_both_unicode_forms_is_one_name(file):
    users = USERS.replace("new", "caf\xe9", 2).replace("new", "cafe\u0301")
    assert counts(file(users))["caf\xe9"] == (4, 3)
    assert counts(file(USERS.replace("new", "a b", 2).replace("new", "a\xa0b")))["a b"] == (4, 3)
    totals = "experiment,period,variant,trials,successes\ncaf\xe9,1,\xe9,5,1\ncafe\u0301,2,e\u0301,5,2\n"
    assert counts(file(totals)) == {"\xe9": (10, 3)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (USERS + "u8,old,\n", "row 10, column `converted`: the cell is empty.*--missing-reward"),
        (USERS + "u8,Old,1\n", "row 10, column `group`: 'Old' is spelled 'old'"),
        (USERS + "u8,,1\n", "row 10, column `group`: the cell is empty"),
        (USERS + "u8,old,maybe\n", "'maybe' is not a number"),
        ("group,revenue\na,$5\nb,5 €\n", "row 3.*Use one currency"),
        ("group,converted,revenue\na,1,5\n", "'converted' and 'revenue' could each be.*--reward-column"),
        ("user_id,cohort,converted\n1,a,1\n", "--variant-column"),
        ("page,seen,won\na,10,1\nb,10,2\n", "--variant-column"),
        ("group,visitors,revenue\na,10,5\nb,10,7\n", "no column is named `successes`"),
        ("0,1\n1,0\n", "no column is named `variant`"),
        (COLUMNS + "1,3\n", "row 6 is the sum of the rows above"),
        ('A,B\n600.50,1\n600.25,2\n33.25,3\n"1,234",6\n', "row 5 is the sum of the rows above"),
        (COLUMNS.replace("0,1", "0,#REF!", 1), "row 2, column `new`: '#REF!' is not a number"),
        ("a,a\n0,1\n", "more than one column is named `a`"),
        ("date,old,new\n2026-01-01,31,40\n2026-01-02,28,35\n", "may be totals"),
        (",a,b\nVisitors,10,ten\nConversions,1,2\n", "row 2, column `b`: 'ten'"),
        ("group,revenue\na,5\nb,0\n", "amounts.*whicharm analyze"),
    ],
    ids=range(17),
)
def test_an_unclear_file_is_refused_with_its_cause(file, content, message):
    with pytest.raises(Problem, match=message):
        read_experiment(file(content), None)
