"""The worked examples, run small."""

import pytest

from scripts.examples import collapsed, last_layer, thompson

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_training_the_last_layer_improves_held_out_scores():
    scores = last_layer.main(steps=400)
    assert scores["trained"][0] > scores["untrained"][0] + 0.3
    assert 0.85 < scores["trained"][1] < 0.95


def test_thompson_sampling_learns():
    early, late = thompson.main(seeds=8, rounds=300)
    assert late < early / 5


@pytest.mark.thorough
def test_the_collapsed_model_recovers_the_curve():
    error, noise = collapsed.main(draws=300)
    assert error < 0.07 and 0.17 < noise < 0.23
