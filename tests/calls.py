"""Call any public array function, with arguments chosen by the names of its parameters.

A new function is covered as it stands, or fails here until its new parameter is given a value.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

import jaxblr as blr
from jaxblr import exact, mcmc, selection

FUNCTIONS = [
    name
    for layer in (exact, mcmc, selection)
    for name in layer.__all__
    if not inspect.isclass(getattr(layer, name))
]
# These search or sample until a test is met, so they have no reverse-mode derivative.
ITERATIVE = {"run_mcmc", "posterior_mode", "adapt_random_walk", "independence_proposal", "diagnose"}


def random_inputs(rng, n, p, batch=()):
    """The arrays from which every argument is made."""

    def positive(*shape):
        return rng.uniform(1, 2, (*batch, *shape))

    return {
        "X": rng.normal(size=(*batch, n, p)),
        "y": rng.normal(size=(*batch, n)),
        "precision": positive(n),
        "mask": positive(n) < 1.9,
        "mean": positive(p) - 1.5,
        "beta": positive(p) - 1.5,
        "V": positive(p),
        "factor": positive() / 2,
        "df": 2 + positive(),
        **{name: positive() for name in ("a", "b", "g", "sigma2")},
    }


def argument(name, inputs):
    def of(*names):
        return [argument(name, inputs) for name in names]

    def density(position):
        return -jnp.sum((position - inputs["mean"]) ** 2)

    def score(spread):
        y, terms = inputs["y"], -((inputs["y"] / spread - inputs["X"][..., 0]) ** 2)
        total, zero = terms.sum(-1), jnp.zeros(y.shape[:-1], jnp.int32)
        rest = terms, terms, y > jnp.inf, zero, total, zero.astype(jnp.uint32), y
        return blr.LooScore(total, total, zero + y.shape[-1], zero, *rest)

    makers = {
        **dict.fromkeys(["nig", "prior"], lambda: blr.nig(*of("mean", "V", "a", "b"))),
        **dict.fromkeys(["s", "t"], lambda: blr.compress(*of("X", "y"))),
        **dict.fromkeys(["logdensity_fn", "log_density"], lambda: density),
        **dict.fromkeys(["p", "num_draws"], lambda: inputs["X"].shape[-1]),
        "posterior": lambda: blr.update(*of("prior", "X", "y")),
        "position": lambda: inputs["beta"],
        "proposal": lambda: inputs["V"],
        "key": lambda: jax.random.key(0),
        "C": lambda: inputs["X"][..., :2, :],
        "draws": lambda: inputs["X"].mT,
        "params": lambda: blr.Params(*of("beta", "sigma2")),
        "state": lambda: blr.metropolis_init(inputs["beta"], density),
        "density": lambda: blr.logdensity(*of("prior", "X", "y")),
        "scores": lambda: [score(1), score(2)],
    }
    return makers[name]() if name in makers else inputs[name]


def call(name, inputs, optional=()):
    """The public function `name`, given its required parameters and those that are `optional`."""
    function = getattr(blr, name)
    parameters = inspect.signature(function).parameters.values()
    wanted = [p.name for p in parameters if p.default is p.empty or p.name in ("y", *optional)]
    return function(**{name: argument(name, inputs) for name in wanted})


def arrays_of(result):
    """What a user would read from a result. How a belief stores it may differ between methods."""

    def read(part):
        if isinstance(part, blr.NIG):
            return part.mean, part.a, part.b
        if isinstance(part, blr.Statistics):
            return part.count, part.sum_of_squares(np.ones(part.triangle.columns, np.float32))
        if isinstance(part, blr.LogDensity):
            return part(np.ones(3, np.float32)) - part(np.zeros(3, np.float32))
        if isinstance(part, blr.ModelAverage):
            return part.inclusion, part.mean, part.std, part.intercept, part.log_bayes_factor
        return part

    opaque = blr.NIG | blr.Statistics | blr.LogDensity | blr.ModelAverage
    parts = jax.tree.map(read, result, is_leaf=lambda x: isinstance(x, opaque))
    return [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, jax.Array)]
