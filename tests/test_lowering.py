"""What a CPU can check about accelerators: the programs that JAX would send them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblr as blr
from tests.calls import FUNCTIONS, ITERATIVE, call
from tests.oracles import assert_close, dense_posterior, regression

B, N, P = 3, 141, 11
# On CUDA, these form Q, pivot or decompose one matrix at a time from the host.
HOST_LOOPS = "orgqr|ormqr|geqp3|gesvd_|gesvdp|gesdd"


def program(name):
    def arrays(X, y):
        scalar, vector = jax.nn.sigmoid(y[0, 0]), jnp.exp(y[0, :P])
        inputs = {"X": X, "y": y, "mean": vector, "V": jnp.diag(vector), "beta": vector}
        inputs |= dict.fromkeys(["a", "b", "g", "df", "factor", "sigma2"], scalar)
        if name == "independence_proposal":
            inputs |= {"X": X[0], "y": y[0]}
        return [x for x in jax.tree.leaves(call(name, inputs)) if isinstance(x, jax.Array)]

    return arrays


def check(function, *args):
    traced = jax.jit(function).trace(*args)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*xf32>", text)
        assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
        assert "f64" not in text
        targets = set(re.findall(r"custom_call @(\w+)", text))
        assert [t for t in targets if re.search(f"callback|lapack|{HOST_LOOPS}", t)] == []


def with_gradient(call):
    def total(X, y):
        return sum((leaf.sum() for leaf in call(X, y) if leaf.dtype == jnp.float32), 0.0)

    return jax.value_and_grad(total, (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.thorough
def test_public_functions_and_gradients_lower_cleanly(name):
    function = program(name) if name in ITERATIVE else with_gradient(program(name))
    check(function, jnp.ones((B, N, P)), jnp.ones((B, N)))


@pytest.mark.slow
@pytest.mark.thorough
def test_other_paths_lower_cleanly():
    def call(X, y):
        shared = blr.update(blr.reference_prior(P), X[0], y)
        wide = blr.update(blr.reference_prior(45), X[..., :1] ** jnp.arange(45), y)
        marginal, variance = blr.coefficients(shared), blr.noise_variance(wide)
        return [
            *(*marginal.interval(), marginal.cdf(0.0), *variance.interval(), shared.V),
            blr.joint_predict(shared, X).log_prob(y),
            blr.joint_coefficients(shared).log_prob(y[:, :P]),
            blr.update(shared, X[:, :1], y[:, :1]).mean,
            blr.fit_prior(X, y, kind="columns").prior.V,
        ]

    check(with_gradient(call), jnp.ones((B, N, P)), jnp.ones((B, N)))


@pytest.mark.slow
def test_chains_over_models_and_their_predictions_lower_cleanly():
    def call(X, y):
        found = blr.average_models(X, y, "hyper-g", method="sample", groups=[0, *range(P - 1)])
        wide = blr.loo(blr.reference_prior(P), X[:, : P + 3], y[:, : P + 3])
        return found.predict(X).interval(), wide.scale

    check(call, jnp.ones((B, N, P)), jnp.ones((B, N)))


def test_exact_inference_survives_export(rng):
    pytest.importorskip("flatbuffers")
    X, y = regression(rng, 23, 2, (B,), np.float32)
    function = jax.jit(lambda X, y: blr.update(blr.reference_prior(2), X, y).mean)
    stored = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(X, y).serialize()
    found = jax.export.deserialize(stored).call(X, y)
    assert_close(found[1], dense_posterior(None, None, 0, 0, X[1], y[1]).mean)
