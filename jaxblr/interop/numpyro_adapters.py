"""jaxblr inside NumPyro models: a belief as a distribution, and a regression integrated out."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Distribution, Unit, constraints, transforms

from jaxblr.core.batching import Shape
from jaxblr.core.floats import join
from jaxblr.exact import NIG, Params, evidence_between, sample, update


class _LastPositive(constraints.ParameterFreeConstraint):
    event_dim = 1

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(value).all(-1) & (value[..., -1] > 0)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.ones_like(prototype)


class _ExpLast(transforms.ParameterFreeTransform):
    domain = constraints.real_vector
    codomain = _LastPositive()

    def __call__(self, x: Array) -> Array:
        return join(x[..., :-1], jnp.exp(x[..., -1]))

    def _inverse(self, y: Array) -> Array:
        return join(y[..., :-1], jnp.log(y[..., -1]))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return x[..., -1]


transforms.biject_to.register(_LastPositive, lambda _: _ExpLast())


class NormalInverseGamma(Distribution):
    """A proper `NIG` as a NumPyro distribution over vectors of β followed by σ²."""

    support = _LastPositive()
    pytree_data_fields = ("belief",)
    reparametrized_params: ClassVar[list[str]] = []

    def __init__(self, belief: NIG, *, validate_args: bool | None = None) -> None:
        self.belief = belief
        event = (belief.num_coefficients + 1,)
        super().__init__(belief.batch_shape, event, validate_args=validate_args)

    @staticmethod
    def split(value: Float[Array, "... q"]) -> Params:
        """β and σ² from a value of this distribution."""
        return Params(value[..., :-1], value[..., -1])

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        draws = jnp.moveaxis(join(*sample(key, self.belief, math.prod(sample_shape))), -2, 0)
        return draws.reshape(*sample_shape, *draws.shape[1:])

    def log_prob(self, value: Array) -> Array:
        return self.belief.log_prob(self.split(value))


def collapsed_regression(
    name: str,
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> NIG:
    """A site that observes y with β, and σ² unless it is given, integrated out.

    Every argument may depend on the model's other parameters. Returns the posterior given them.
    """
    posterior = update(prior, X, y, precision=precision, mask=mask)
    evidence = Unit(evidence_between(prior, posterior, sigma2=sigma2, allow_improper=True))
    notes = {"is_auxiliary": True, "collapsed": (posterior, sigma2)}
    numpyro.sample(name, evidence, obs=jnp.empty(evidence.shape()), infer=notes)
    return posterior


def draw_collapsed(
    key: PRNGKeyArray, model: Callable, samples: Mapping[str, Array], *args: Any, **options: Any
) -> dict[str, Params]:
    """For each collapsed site, one exact draw of (β, σ²) to go with each of the model's `samples`.

    `samples` has its draws on the first axis. `args` and `options` are those of the model.
    """

    def draw(at: tuple[PRNGKeyArray, Mapping[str, Array]]) -> dict[str, Params]:
        sites = handlers.trace(handlers.substitute(model, at[1])).get_trace(*args, **options)
        notes = {name: site.get("infer", {}).get("collapsed") for name, site in sites.items()}
        drawn = {}
        for key, (name, note) in zip(
            jax.random.split(at[0], len(notes)), notes.items(), strict=True
        ):
            if note is not None:
                beta, sigma2 = sample(key, note[0], 1, sigma2=note[1])
                drawn[name] = Params(beta[..., 0, :], sigma2[..., 0])
        return drawn

    return jax.lax.map(
        draw, (jax.random.split(key, len(jax.tree.leaves(samples)[0])), dict(samples))
    )
