import pytest

from whicharm.offline.rates import parse_rates, read_experiment
from whicharm.problems import Problem

HEADER = "variant,trials,successes\n"
CLEAN = HEADER + "Grün,2000,100\nold,500,5\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name=None):
        path = tmp_path / "rates.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_experiment(path, name)[1]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN + "Total,2500,105\n",
        "Trials, by variant\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        "sep=;\n Variant ; TRIALS ;Successes;\nGrün;2.000;100,0;\nold;500;5,00;\n",
        'successes, note, variant, trials\n100, "a, b", Grün, "2,000"\n5, , old, 500',
    ],
)
def test_a_file_gives_the_same_rates_however_it_was_saved(read, content):
    assert read(content) == {"Grün": 0.05, "old": 0.01}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        (f"experiment,{HEADER}shop,a,9,1\nShop,b,9,1\n", "row 3, column `experiment`: 'Shop' is spelled"),
        (b"PK\x03\x04\x14\0\0\0\x08\0" * 20, "not a text file"),
        ("variant,trials,clicks\na,1,1\n", "no column is named `successes`.*'clicks'"),
        ("variant,trials,Trials,successes\n", "more than one column is named `trials`"),
        (HEADER + "a,10,1\n", "one variant"),
        (CLEAN + "c,2,000,5\n", "row 4 has more cells"),
        (CLEAN + '"c,2,1\nd,2,1\n', "row 4 cannot be read"),
        (CLEAN + "c,2.000,1\n", "row 4, column `trials`: '2.000' is ambiguous"),
        (CLEAN + "c,0,0\n", "row 4, column `trials`"),
        (CLEAN + "c,5\n", "row 4, column `successes`: the cell is empty"),
        (CLEAN + "c,5,6\n", "row 4, column `successes`: '6' is more than"),
        (CLEAN + "c,5,-1\n", "negative"),
        (CLEAN + "old,5,1\n", "row 4, column `variant`: 'old' appears twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(Problem, match=message):
        read(content)


def test_one_of_several_experiments_must_be_named(read):
    content = "experiment," + HEADER + "007,a,10,1\nmail,a,10,3\n007,b,10,2\nmail,b,10,4\n"
    assert read(content, "007") == {"a": 0.1, "b": 0.2}
    with pytest.raises(Problem, match="2 experiments"):
        read(content)
    with pytest.raises(Problem, match="nearest is 'mail'"):
        read(content, "mial")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Problem, match=r"absent\.csv: No such file"):
        read_experiment(tmp_path / "absent.csv", None)


def test_rates_on_the_command_line_get_names():
    assert parse_rates("0.04, 0.06") == {"v1": 0.04, "v2": 0.06}


@pytest.mark.parametrize("text", ["", "0.5", "4,6", "0.1,nan", "0,04,0,06", "a,b"])
def test_wrong_rates_are_refused(text):
    with pytest.raises(Problem, match="--rates"):
        parse_rates(text)
