"""The Lua files, and the bytes that they share with Python."""

import re
from importlib.resources import files

import numpy as np
import pytest

from whicharm.live import keys, lua
from whicharm.model.definition import define
from whicharm.model.experiment import Experiment
from whicharm.model.trial import WITH_USER, Assignment, decode_from_id, encode_for_id
from whicharm.stats.sums import Counts

FILES = {
    path.name.removesuffix(".lua"): path.read_text()
    for path in (files("whicharm.live") / "scripts").iterdir()
}


def test_every_script_compiles_and_takes_each_argument_by_one_name(service):
    for name, text in FILES.items():
        assert "ARGV" not in text, name
        assert not re.search(r"'[a-zA-Z]'", text), name
        if not name.startswith("_"):
            script = lua.script(name)
            assert len(set(script.argument_names)) == len(script.argument_names), name
            assert service.store.command("SCRIPT", "LOAD", script.source) == script.digest


@pytest.mark.parametrize("deferred", [0, WITH_USER])
def test_an_assignment_comes_back_from_its_bytes(deferred):
    assignment = Assignment(999, 7, 1_800_000_000_000, 2**62, 0.25, 5 if deferred else 0, deferred)
    assert Assignment.decode(assignment.encode()) == assignment
    in_id = decode_from_id(encode_for_id(assignment))
    assert in_id == (assignment if deferred else Assignment(999, 7, 1_800_000_000_000, 2**62))
    assert decode_from_id(encode_for_id(None)) is None


def test_redis_holds_counts_by_id_and_arrays_hold_them_by_slot():
    definition = define({"name": "test", "variants": ["a", "b", "c"]})
    whole, without_b = Experiment(16, 0, 0, definition, 0), define({"name": "test", "variants": ["a", "c"]})
    fewer = Experiment(16, 0, 0, without_b, 0, retired=whole.retired_after(without_b))

    def moved(trials, source, target):
        fields = keys.encode_counts(source, Counts(*np.tile(trials, (len(Counts._fields), 1, 1))))
        return keys.decode_counts(target, fields).trials.tolist()

    assert moved([1, 2, 3], whole, fewer) == [[1, 3]]
    assert moved([1, 3], fewer, whole) == [[1, 0, 3]]
