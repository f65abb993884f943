"""Model averaging in which a column may be in only with those that it requires."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxblr as blr
from jaxblr.selection.averaging import enumeration
from jaxblr.tables import InputError
from tests.selection.subset_oracle import brute_force

REQUIRES = {3: [0, 1], 4: [1, 2], 5: [3]}


def simulate(rng):
    X = rng.normal(size=(40, 6))
    return X, 0.4 * X[:, 3] + 0.3 * X[:, 2] + 0.4 * X[:, 5] + rng.normal(size=40)


def restricted(X, y):
    """Inclusion and the log Bayes factor over the allowed models, under Bernoulli(0.3)."""
    each = brute_force(X, y)
    kept = [
        all(not m[j] or m[needs].all() for j, needs in REQUIRES.items()) for m in each.best_models
    ]
    models, factors = each.best_models[kept], each.best_log_bayes_factor[kept]
    logs = factors + special.log_softmax(models.sum(1) * np.log(0.3 / 0.7))
    return special.softmax(logs) @ models, special.logsumexp(logs)


@pytest.mark.parametrize("depth", [pytest.param(6, marks=pytest.mark.thorough), 3])
def test_enumeration(rng, monkeypatch, depth):
    monkeypatch.setattr(enumeration, "depth", lambda _: depth)
    X, y = simulate(rng)
    found = blr.average_models(
        X, y, model_prior=blr.Bernoulli(0.3), requires=REQUIRES, num_best=depth
    )
    inclusion, log_bayes_factor = restricted(X, y)
    assert found.status == 0
    np.testing.assert_allclose(found.inclusion, inclusion, atol=1e-4)
    assert found.log_bayes_factor == pytest.approx(log_bayes_factor, abs=1e-3)


@pytest.mark.thorough
def test_sampling(rng):
    X, y = simulate(rng)
    found = blr.average_models(
        X, y, model_prior=blr.Bernoulli(0.3), requires=REQUIRES, method="sample"
    )
    assert found.status == 0
    np.testing.assert_allclose(found.inclusion, restricted(X, y)[0], atol=0.02)


@pytest.mark.parametrize("requires", [{0: [9]}, {0: 1}, [1], {0: [1], 1: [0]}])
def test_bad_requirements_are_named(rng, requires):
    with pytest.raises(ValueError, match="require"):
        blr.average_models(*simulate(rng), requires=requires)


def test_no_result_depends_on_the_coding_of_a_factor(rng):
    table = pd.DataFrame(list(itertools.product("ab", [0.5, 1, 2])) * 10, columns=["supp", "dose"])
    table["y"] = 3 * table.dose + 2 * (table.supp == "a") * (table.dose < 2) + rng.normal(0, 2, 60)
    codings = "C(dose)", "C(dose, Treatment(2))", "C(dose, Sum)"
    first, *rest = (blr.fit(f"y ~ supp * {coding}", table, average=True) for coding in codings)
    assert len(first.models()) == 5
    for other in rest:
        np.testing.assert_allclose(other.inclusion().probability, first.inclusion().probability)
        np.testing.assert_allclose(other.predict(table), first.predict(table))
    with pytest.raises(InputError, match="add the term that they share, 'supp'"):
        blr.fit("y ~ supp:C(dose) + supp:k", table.assign(k=table.index < 30), average=True)


def test_what_is_always_in_brings_what_it_requires(rng):
    X, y = simulate(rng)
    found = blr.average_models(X, y, always=[5], requires=REQUIRES | {4: []})
    expected = brute_force(X, y, always=[0, 1, 3, 5]).inclusion
    np.testing.assert_allclose(found.inclusion, expected, atol=1e-4)
