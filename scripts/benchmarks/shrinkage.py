"""The horseshoe and the lasso beside NumPyro's NUTS on their non-centred reference models.

The measure and the chains are those of the `mcmc` module, and the global scale counts as a
parameter. Five columns have an effect. NUTS has a diagonal mass matrix, and the data as constants.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.mcmc import compare, numpyro_nuts, nuts_chains, run_ours, timed

import jaxblr as blr
from jaxblr.interop import numpyro_models


def simulate(n, p):
    """An intercept, and p columns correlated at 0.5."""
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) / np.sqrt(2)
    y = 1 + X[:, :5] @ [3, -2.5, 2, -1.5, 1] + rng.normal(size=n)
    return jnp.asarray(np.insert(X, 0, 1, 1), jnp.float32), jnp.asarray(y, jnp.float32)


@functools.cache
def measured(prior, n, p):
    X, y = simulate(n, p)
    model = getattr(numpyro_models, f"{prior}_model")
    nuts, prior = functools.partial(numpyro_nuts, dense_mass=False), getattr(blr, prior)()

    @jax.jit
    def theirs(*_):
        return [x[None] for x in nuts_chains(nuts, jax.random.key(0), model, (prior, X, y))]

    ours, batch = jax.jit(functools.partial(run_ours, prior)), (X[None], y[None])
    return timed(ours, *batch), {"NumPyro": timed(theirs, *batch)}


def against_nuts(prior, n, p, small):
    prior, n, p = ("horseshoe", 50, 6) if small else (prior, n, p)
    compare(f"{prior}, {n} x {p}", *measured(prior, n, p))


def tall(small):
    """The horseshoe, with more rows than columns."""
    against_nuts("horseshoe", 200, 50, small)


def wide(small):
    """The horseshoe, with ten columns to a row."""
    against_nuts("horseshoe", 100, 1000, small)


def lasso(small):
    """The lasso, with more rows than columns."""
    against_nuts("lasso", 200, 50, small)


JOBS = [tall, wide, lasso]
