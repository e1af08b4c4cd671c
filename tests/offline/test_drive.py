import pytest

from whicharm.offline.drive import arrivals
from whicharm.offline.files.rates import read_experiment
from whicharm.offline.files.results.reader import ResultsFile
from whicharm.offline.files.table import TextFile


@pytest.mark.parametrize("decisions", [1, 70, 50_000])
def test_batches_grow_with_the_trials_and_add_up(decisions):
    done = 0
    for size in arrivals(decisions):
        assert 1 <= size <= min(1000, max(1, 0.03 * done))
        done += size
    assert done == decisions


@pytest.mark.parametrize("per_second", [1, 7, 500, 100_000])
def test_paced_visitors_arrive_evenly_whatever_a_batch_takes(per_second):
    spent, done = [], 0
    for size in arrivals(2000, per_second, lambda: sum(spent), spent.append):
        done += size
        assert sum(spent) == pytest.approx(done / per_second)
        assert size <= max(1, per_second / 10)
        spent.append(0.5 / per_second)
    assert done == 2000


def test_a_stall_is_not_followed_by_a_burst():
    spent = []
    batches = arrivals(10, 2, lambda: sum(spent), spent.append)
    next(batches)
    spent.append(60)
    assert sum(batches) == 9
    assert sum(spent) == pytest.approx(0.5 + 60 + 4)


def test_headlines_are_those_of_the_named_experiment(tmp_path):
    file = tmp_path / "rates.csv"
    file.write_text('experiment,variant,trials,successes,Headline\nx,a,9,1,"A, b"\nx,b,9,1,\ny,a,9,1,Other\n')
    assert read_experiment(ResultsFile(TextFile(file)), "x")[2] == {"a": "A, b"}
    file.write_text("variant,trials,successes\na,9,1\nb,9,1\n")
    assert read_experiment(ResultsFile(TextFile(file)), "rates")[2] == {}
