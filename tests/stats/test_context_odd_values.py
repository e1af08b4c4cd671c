import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.learners.context.encoding import Encoder
from whicharm.learners.context.learning import fit
from whicharm.learners.context.model import MAX_BYTES, Model
from whicharm.learners.context.observations import Contexts, Observations
from whicharm.learners.floors import with_floors
from whicharm.model.definition import MAX_CONTEXT_VARIANTS, MAX_FEATURES

VALUES = st.one_of(
    st.sampled_from(
        [None, True, False, 0, 1, "1", "", "true", "\ud83d", 1e300, -1.7e308, 10**400, -(10**400)]
    ),
    st.floats(allow_nan=False, allow_infinity=False),
    st.integers(),
    st.text(max_size=3),
)
CONTEXTS = st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=8)
ROWS = st.tuples(
    st.tuples(VALUES, VALUES), st.integers(0, 2), st.floats(0, 1), st.floats(-0.1, 1), st.integers(0, 2**40)
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=12), st.sampled_from([1, 6, 200]), CONTEXTS)
def test_any_values_and_weights_give_a_valid_model(rows, repeats, unseen):
    model = None
    for earlier in (0, 3):
        observations = Observations(*zip(*rows * repeats, strict=True), earlier)
        model = Model.from_bytes(fit(observations, 3, 2, model).to_bytes())
    contexts = [*unseen, *(row[0] for row in rows)]
    shares = with_floors(model.propose(contexts, np.ones((len(contexts), 4), bool)), 0.01)
    assert (shares >= 0.01).all()
    assert shares.sum(1) == pytest.approx(1)
    assert ((model.rates > 0) & (model.rates < 1) & (model.rate_variances > 0)).all()
    for finding in model.findings("xy", "abc"):
        assert 0 <= finding.matters <= 1
        assert sum(group.share for group in finding.groups) <= 1 + 1e-9
        assert all(group.values.encode() for group in finding.groups)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(CONTEXTS, CONTEXTS)
def test_a_request_is_encoded_as_its_trial_will_be(seen, unseen):
    encoder = Encoder.learn(Contexts.of(seen * 5, 2), 2)
    assert (encoder.encode(seen + unseen) == encoder.encode(Contexts.of(seen + unseen, 2))).all()


def test_contexts_by_column_give_their_rows_back():
    rows = [["phone", 1.5], [None, "n/a"], ["tablet", None]]
    assert list(Contexts.of(rows, 2)) == rows


def test_an_id_gets_no_column_and_true_is_not_one():
    encoder = Encoder.learn(Contexts.of([(f"user {at}", 1 if at % 2 else True) for at in range(1000)], 2), 2)
    assert encoder.features[0].width == 0
    assert (encoder.encode([(None, True)]) != encoder.encode([(None, 1)])).any()


@pytest.mark.parametrize("variants", [16, MAX_CONTEXT_VARIANTS])
def test_the_largest_model_is_within_its_cap(variants):
    rng = np.random.default_rng(0)
    texts = [chr(0x1F600 + at) * 1000 for at in range(30)]
    contexts = [[texts[at] for at in row] for row in rng.integers(30, size=(600, MAX_FEATURES))]
    rewards = rng.integers(2, size=600)
    observations = Observations(contexts, rng.integers(variants, size=600), np.ones(600), rewards, [0] * 600)
    assert MAX_BYTES / 3 < len(fit(observations, variants, MAX_FEATURES, None).to_bytes()) < MAX_BYTES
