"""The models of jaxblr written in NumPyro, to check against and to extend.

Each is for one data set, and takes the arguments of `log_joint`:

>>> from numpyro.infer import MCMC, NUTS
>>> from jaxblr import nig
>>> mcmc = MCMC(NUTS(nig_model), num_warmup=50, num_samples=50, progress_bar=False)
>>> mcmc.run(jax.random.key(0), nig([0.0], 10.0, 2.0, 1.0), jnp.ones((3, 1)), jnp.arange(3.0))
>>> sorted(mcmc.get_samples())
['beta', 'sigma2']
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float
from numpyro.distributions import constraints

from jaxblr.core.floats import einsum, nonzero
from jaxblr.core.inputs import check_rows
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG, Params
from jaxblr.mcmc.densities import Density
from jaxblr.mcmc.distributions import bijector, is_bounded, layers, log_prob
from jaxblr.mcmc.errors import StudentTErrors
from jaxblr.mcmc.joint import Prior, check_prior
from jaxblr.mcmc.parameters import is_distribution
from jaxblr.mcmc.priors import IndependentPrior
from jaxblr.mcmc.separate import Separate
from jaxblr.selection.shrinkage import ShrinkagePrior
from jaxblr.selection.shrinkage.scales import FAMILIES

__all__ = ["horseshoe_model", "independent_model", "lasso_model", "nig_model"]


def nig_model(
    prior: NIG,
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> None:
    """σ² ~ IG(a, b), β ~ N(μ, σ²V), y ~ N(Xβ, σ²/w), at the sites `sigma2`, `beta` and `y`.

    An improper prior cannot be drawn from, and enters as a factor.
    """
    rows = _one_data_set(prior, X, y, precision, mask)
    with jax.ensure_compile_time_eval():
        proper = (prior.flat == 0) & (prior.a > 0) & (prior.b > 0)
    if isinstance(proper, jax.core.Tracer) or not proper:
        sigma2 = numpyro.sample("sigma2", dist.ImproperUniform(constraints.positive, (), ()))
        beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), rows.X.shape[1:]))
        numpyro.factor("prior", prior.log_prob(Params(beta, sigma2), allow_improper=True))
    else:
        sigma2 = numpyro.sample("sigma2", dist.InverseGamma(prior.a, prior.b))
        root = jnp.sqrt(sigma2) * jnp.linalg.cholesky(prior.V)
        beta = numpyro.sample("beta", dist.MultivariateNormal(prior.mean, scale_tril=root))
    _observe(rows, y is not None, beta, jnp.sqrt(sigma2))


def independent_model(
    prior: IndependentPrior,
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> None:
    """The model of a prior from `independent`.

    The sites are `beta`, `sigma2` and `y`, with `sigma` or `noise_precision` if the prior is on
    that, and `df` if it is learned. `student_t_errors` gives the Student-t likelihood, and any
    other `row_precision` a site of that name with one value for each row.
    """
    rows = _one_data_set(prior, X, y, precision, mask)
    (n, p), prior = rows.X.shape, prior.astype(rows.X.dtype)
    beta = _sample("beta", prior.beta, (p,))
    name = {1: "sigma", 2: "sigma2", -2: "noise_precision"}[prior.power]
    noise = prior.noise if prior.knows_sigma else _sample(name, prior.noise, (), positive=True)
    sigma = noise ** (1 / prior.power)
    if prior.knows_sigma or name != "sigma2":
        numpyro.deterministic("sigma2", sigma**2)
    errors, df = prior.row_precision, None
    if isinstance(errors, StudentTErrors):
        df = errors.df if prior.df is None else _sample("df", prior.df, (), positive=True)
    elif errors is not None:
        sigma = sigma / jnp.sqrt(_sample("row_precision", errors, (n,), positive=True))
    _observe(rows, y is not None, beta, sigma, df)


def lasso_model(
    prior: ShrinkagePrior,
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> None:
    """The model of a prior from `lasso`, non-centred: βⱼ = σ τ zⱼ / sⱼ with zⱼ ~ Laplace(0, 1).

    The sites are `z`, `global_scale`, `sigma2`, `unpenalised` if any column is, `beta` and `y`.
    """
    _shrinkage("lasso", prior, _one_data_set(prior, X, y, precision, mask), y is not None)


def horseshoe_model(
    prior: ShrinkagePrior,
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"] | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> None:
    """The model of a prior from `horseshoe`, non-centred: βⱼ = σ τ λⱼ zⱼ / sⱼ with zⱼ ~ N(0, 1).

    The sites are those of `lasso_model`, and `local_scale` for λ.
    """
    _shrinkage("horseshoe", prior, _one_data_set(prior, X, y, precision, mask), y is not None)


def _shrinkage(family: str, prior: ShrinkagePrior, rows: Rows, observed: bool) -> None:
    if getattr(prior, "family", None) != family:
        raise TypeError(f"{family}_model takes a prior from {family}()")
    flat, shrunk = prior.columns(rows.X.shape[-1])
    # Where the data are constants of the program, no gradient repeats this work.
    with jax.ensure_compile_time_eval():
        spread, scale = _column_scales(prior, rows, flat, shrunk)
        proper = (prior.a > 0) & (prior.b > 0)
    if isinstance(proper, jax.core.Tracer) or not proper:
        sigma2 = numpyro.sample("sigma2", dist.ImproperUniform(constraints.positive, (), ()))
        numpyro.factor("sigma2_prior", -(prior.a + 1) * jnp.log(sigma2) - prior.b / sigma2)
    else:
        sigma2 = numpyro.sample("sigma2", dist.InverseGamma(prior.a, prior.b))
    tau = numpyro.sample("global_scale", dist.HalfCauchy(scale))
    standard = dist.Laplace() if family == "lasso" else dist.Normal()
    z = numpyro.sample("z", standard.expand(shrunk.shape).to_event())
    if family == "horseshoe":
        z *= numpyro.sample("local_scale", dist.HalfCauchy().expand(shrunk.shape).to_event())
    beta = jnp.sqrt(sigma2) * tau * z / spread
    if len(flat):
        free = numpyro.sample("unpenalised", dist.ImproperUniform(constraints.real, (), flat.shape))
        beta, order = jnp.concatenate([free, beta]), np.concatenate([flat, shrunk])
        beta = beta[np.argsort(order)] if flat[-1] >= len(flat) else beta
    _observe(rows, observed, numpyro.deterministic("beta", beta), jnp.sqrt(sigma2))


def _column_scales(
    prior: ShrinkagePrior, rows: Rows, flat: np.ndarray, shrunk: np.ndarray
) -> tuple[Array, Array]:
    """Each sⱼ, and the prior median of τ."""
    X, count = rows.weigh(rows.X), rows.totals()[0]
    left, basis = X[:, shrunk], jnp.linalg.qr(X[:, flat])[0]
    left -= einsum("nf,mf,mj->nj", basis, basis, left)
    norms = jnp.linalg.norm(left, axis=0)
    spread = norms / jnp.sqrt(count) if prior.standardise else jnp.ones_like(norms)
    default = FAMILIES[prior.family].default_scale(count, norms / spread)
    return spread, default if prior.scale is None else prior.scale


def _one_data_set(prior: Prior | ShrinkagePrior, X: Any, y: Any, precision: Any, mask: Any) -> Rows:
    with jax.ensure_compile_time_eval():
        y = jnp.zeros_like(jnp.asarray(X)[..., 0]) if y is None else y
        rows = check_rows(X, y, precision, mask)
    checked = prior if isinstance(prior, ShrinkagePrior) else check_prior(prior, rows)
    if rows.batch_shape or checked.batch_shape:
        raise ValueError("a NumPyro model is for one data set: index the batch, or use jax.vmap")
    return rows


class _Confined(dist.Distribution):
    """A distribution whose density is zero outside the support of its inner layers too."""

    pytree_data_fields = ("inner",)

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        super().__init__(inner.batch_shape, inner.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        onto = bijector(self.inner)
        box = constraints.independent(constraints.real, self.event_dim)
        return box if onto is None or not self.event_dim else onto.codomain

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.inner.sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return log_prob(self.inner, jnp.asarray(value))


def _sample(
    name: str, density: Density | Separate, shape: tuple[int, ...], positive: bool = False
) -> Array:
    """Draw from a distribution; a function or a list is a factor on a flat site."""
    source, (lower, upper) = getattr(density, "source", None), density.bounds()
    if is_distribution(source) and not (positive and lower is None):
        assert source is not None
        if any(map(is_bounded, list(layers(source))[1:])):
            source = _Confined(source)
        return numpyro.sample(
            name, source if source.event_shape else source.expand(shape).to_event()
        )
    if isinstance(density, Separate) and lower is not None:
        # Bounds may be infinite for some coefficients, which no constraint of NumPyro's allows.
        parts = {
            j: jax.tree.map(lambda leaf, k=k: leaf[k], group)
            for group, columns in zip(density.groups, density.columns, strict=True)
            for k, j in enumerate(columns)
        }
        values = [_sample(f"{name}[{j}]", parts[j], ()) for j in sorted(parts)]
        return numpyro.deterministic(name, jnp.stack(values))
    lower = 0.0 if positive and lower is None else lower
    if lower is None:
        support = constraints.real if upper is None else constraints.less_than(upper)
    else:
        support = (
            constraints.greater_than(lower) if upper is None else constraints.interval(lower, upper)
        )
    value = numpyro.sample(name, dist.ImproperUniform(support, (), shape))
    numpyro.factor(f"{name}_prior", density.log_prob(jnp.asarray(value)).sum())
    return value


def _observe(rows: Rows, observed: bool, beta: Array, sigma: Array, df: Any = None) -> None:
    X, y, weights = rows.X, rows.y, rows.weights()
    present = True if weights is None else weights != 0
    if weights is not None:
        X, y = jnp.where(weights[:, None] != 0, X, 0), jnp.where(present, y, 0)
        sigma = sigma / jnp.sqrt(nonzero(weights))
    # Over several chains, the gradient of a plain product is many times faster than `matvec`'s.
    mean = einsum("np,p->n", X, beta)
    noise = dist.Normal(mean, sigma) if df is None else dist.StudentT(df, mean, sigma)
    numpyro.sample("y", noise.mask(present).to_event(1), obs=y if observed else None)
