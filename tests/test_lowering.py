"""What a CPU can check about accelerators: the programs that JAX would send them.

Every public function is called with arguments chosen by the names of its parameters, so a new one
is covered as it stands, or fails here until a value for its new parameter is added.
"""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblr as blr
from jaxblr import exact, mcmc, selection
from tests.oracles import assert_close, assert_promise, dense_posterior, regression

B, N, P = 3, 141, 11
FUNCTIONS = [
    name
    for layer in (exact, mcmc, selection)
    for name in layer.__all__
    if not inspect.isclass(getattr(layer, name))
]
# On CUDA, these form Q, pivot or decompose one matrix at a time from the host.
HOST_LOOPS = "orgqr|ormqr|geqp3|gesvd_|gesvdp|gesdd"


def argument(name, function, X, y):
    def prior():
        return blr.nig(jnp.zeros(P, X.dtype), jnp.eye(P, dtype=X.dtype) + y[0, 0] ** 2, 2, 1)

    def density(position):
        return -jnp.sum((position - y[0, :P]) ** 2)

    makers = {
        **dict.fromkeys(["prior"], prior),
        **dict.fromkeys(["nig", "posterior"], lambda: blr.update(prior(), X, y)),
        **dict.fromkeys(["s", "t"], lambda: blr.compress(X, y)),
        **dict.fromkeys(["a", "b", "g", "df", "factor"], lambda: jax.nn.sigmoid(y[0, 0])),
        **dict.fromkeys(["mean", "position"], lambda: y[0, :P]),
        **dict.fromkeys(["logdensity_fn", "log_density"], lambda: density),
        **dict.fromkeys(["V", "proposal"], lambda: jnp.exp(X[0, :P])),
        **dict.fromkeys(["p", "num_draws"], lambda: P),
        "key": lambda: jax.random.key(0),
        "C": lambda: X[:, :2],
        "draws": lambda: X.mT,
        "params": lambda: blr.Params(X[:, 0], jnp.exp(y[:, 0])),
        "state": lambda: blr.metropolis_init(y[1, :P], density),
        "density": lambda: blr.logdensity(prior(), X[0], y[0]),
        "scores": lambda: [blr.loo_score(prior(), X, y)] * 2,
    }
    assert name in makers, f"give {function} a value for its parameter {name}"
    return makers[name]()


def program(name):
    function = getattr(blr, name)

    def call(X, y):
        arguments = {
            p.name: {"X": X, "y": y}[p.name]
            if p.name in ("X", "y")
            else argument(p.name, name, X, y)
            for p in inspect.signature(function).parameters.values()
            if p.default is p.empty or p.name == "y"
        }
        return [
            leaf for leaf in jax.tree.leaves(function(**arguments)) if isinstance(leaf, jax.Array)
        ]

    return call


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


# These search or sample until a test is met, so they have no reverse-mode derivative.
ITERATIVE = {"run_mcmc", "posterior_mode", "adapt_random_walk", "independence_proposal", "diagnose"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_functions_and_gradients_lower_cleanly(name):
    call = program(name) if name in ITERATIVE else with_gradient(program(name))
    check(call, jnp.ones((B, N, P)), jnp.ones((B, N)))


@pytest.mark.slow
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


def test_the_accelerators_branches_run_on_a_cpu(rng, monkeypatch):
    # Accelerators take larger chunks, and settle the shifts without a loop. These shapes are used
    # nowhere else, so no program traced for a CPU is picked up.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    X, y = regression(rng, 1777, 7, (97,), np.float32, centre=50, noise=0.02)
    X[1, :, 2], X[2, 0, 1] = X[1, :, 1] + 0.01 * rng.normal(size=1777), np.nan
    posterior = blr.update(blr.reference_prior(7), X, y)
    assert blr.status(posterior)[2] == blr.Status.NONFINITE_INPUT
    for k in (0, 1, 96):
        assert_promise(posterior[k], X[k], y[k])
