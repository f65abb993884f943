"""Check `run_mcmc`, with its defaults, against quadrature on small and awkward problems.

python scripts/quadrature_sweep.py [PROBLEMS] [SEED] [PATTERN]

It fails if a result of status 0 is over 0.1 from the true CDF of a coefficient or of σ, or if
under 95% have status 0. PATTERN picks kinds of problem by name. The true posterior comes from
NumPy and SciPy alone, on a grid whose cells have their exact prior mass.
"""

import itertools
import re
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm
from jax.tree_util import Partial
from numpyro.distributions.transforms import AffineTransform
from scipy import special, stats

import jaxblr as blr

MOST_ROWS, TOLERANCE, LEAST_SHARE = 100, 0.1, 0.95


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


# Each family gives a prior, and the same as weighted SciPy distributions with a sign.


def flat(rng):
    return lambda b: 0.0, [(1, 1, stats.uniform(-1e6, 2e6))]


def bounded(rng):
    low, width = rng.normal(-0.5, 1), log_uniform(rng, 0.1, 10)
    return dist.Uniform(low, low + width), [(1, 1, stats.uniform(low, width))]


def transformed(rng):
    shape, shift, scale = log_uniform(rng, 0.5, 4), rng.normal(), log_uniform(rng, 0.05, 3)
    sign = float(rng.choice([-1, 1]))
    prior = dist.TransformedDistribution(dist.Gamma(shape), AffineTransform(shift, sign * scale))
    return prior, [(1, sign, stats.gamma(shape, sign * shift, scale))]


def _two_normals(rng):
    """A spike and a slab, or two bumps."""
    share = rng.uniform(0.05, 0.95)
    if rng.random() < 0.3:
        loc, scale = rng.normal(0, 2, 2), [log_uniform(rng, 0.02, 1) for _ in range(2)]
    else:
        loc = [rng.choice([0, 0, 1, -0.5]), 0]
        scale = [log_uniform(rng, 1e-6 if loc[0] else 1e-10, 0.1), log_uniform(rng, 1, 10)]
    values = np.array([[share, 1 - share], loc, scale])
    return values.astype(np.float32), [(w, 1, stats.norm(m, s)) for w, m, s in values.T]


def mixture(rng):
    (shares, loc, scale), parts = _two_normals(rng)
    return dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(loc, scale)), parts


def cauchy(rng):
    loc, scale = float(rng.choice([0, rng.normal(0, 2)])), log_uniform(rng, 1e-3, 3)
    return dist.Cauchy(loc, scale), [(1, 1, stats.cauchy(loc, scale))]


def _mixed_above(values, low, b):
    shares, loc, scale = values
    terms = jnp.log(shares) + norm.logpdf(b[..., None], loc, scale)
    return jnp.where(b > low, jax.nn.logsumexp(terms, -1), -jnp.inf)


def function(rng):
    values, parts = _two_normals(rng)
    low = float(rng.choice([-1e6, rng.uniform(-3, -0.6)]))
    cut = [
        (
            w * law.sf(low),
            1,
            stats.truncnorm((low - law.mean()) / law.std(), np.inf, law.mean(), law.std()),
        )
        for w, _, law in parts
    ]
    return Partial(_mixed_above, values, np.float32(low)), cut


FAMILIES = flat, bounded, transformed, mixture, cauchy, function
KINDS = [
    (f"{family.__name__} prior, {errors} errors, p = {p}", family, errors == "t", p)
    for family, errors, p in itertools.product(FAMILIES, ("normal", "t"), (1, 2))
    if (family, errors) != (flat, "normal")
]


class Problem(NamedTuple):
    prior: Any
    parts: list
    sigma_scale: float
    """Of a half-normal prior on σ. It is infinite for p(σ) ∝ 1/σ."""
    df: float
    X: np.ndarray
    y: np.ndarray
    fits: list
    """Coefficients near which the posterior may have a narrow mode."""


def draw_problem(rng, family, heavy, p):
    n, sigma = round(log_uniform(rng, 2.5, MOST_ROWS)), log_uniform(rng, 0.2, 2)
    n, df = max(n, 3), rng.choice([1, 1, rng.uniform(1, 4), 4]) if heavy else np.inf
    beta = rng.normal(size=p) * rng.choice([0.2, 1, 1.5])
    X = np.column_stack([np.ones(n), rng.normal(rng.choice([0, 0, 2]), 1, n)])[:, -p:]
    y = X @ beta + sigma * (rng.standard_t(df, n) if heavy else rng.normal(size=n))
    sets = [np.arange(n)]
    for _ in range(rng.choice([0, 1, 1, 2]) if heavy else 0):
        rows = rng.permutation(n)[: max(1, int(n * rng.uniform(0.1, 0.4)))]
        spread = log_uniform(rng, 0.05, 0.5)
        X[rows, -1] = rng.choice([-1, 1]) * rng.uniform(2, 8) + spread * rng.normal(size=len(rows))
        y[rows] = rng.normal(0, 8) + spread * rng.normal(size=len(rows))
        sets += [np.append(rows, rng.permutation(n)[: n // 4])]
    X, y = (np.float64(np.float32(x)) for x in (X, y))
    fits = [beta, *(np.linalg.lstsq(X[rows], y[rows])[0] for rows in sets)]
    prior, parts = family(rng)
    sigma_scale = 5.0 if (FAMILIES.index(family) + p) % 3 == 0 else np.inf
    noise = None if np.isinf(sigma_scale) else dist.HalfNormal(sigma_scale)
    errors = blr.student_t_errors(float(df)) if heavy else None
    return Problem(blr.independent(prior, noise, errors), parts, sigma_scale, df, X, y, fits)


def log_likelihood(problem, betas, log_sigma):
    """On the grid of the coefficients and log σ."""
    grids = np.meshgrid(*betas, indexing="ij", sparse=True)
    squares = [
        (y - sum(x * grid for x, grid in zip(row, grids, strict=True))) ** 2
        for row, y in zip(problem.X, problem.y, strict=True)
    ]
    precision, df = np.exp(-2 * log_sigma), problem.df
    if np.isinf(df):
        return -len(squares) * log_sigma - sum(squares)[..., None] * precision / 2
    squares, total = np.stack(squares).astype(np.float32), []
    for scale in (precision / df).astype(np.float32):
        total.append(np.log(1 + squares * scale).sum(0, dtype=float))
    return -len(squares) * log_sigma - (df + 1) / 2 * np.stack(total, -1)


def true_cdfs(problem, cells=64):
    """Edges and the CDF there, for each coefficient and log σ. Each pass refines the grid."""
    p, heavy = problem.X.shape[1], np.isfinite(problem.df)
    cells *= 8 if p == 1 else 1
    levels = special.ndtr(np.linspace(-6, 6, cells // 3))
    fixed = [sign * law.ppf(levels) for _, sign, law in problem.parts]
    fixed = np.concatenate([*fixed, np.linspace(-5, 5, cells)])
    around = 0.05 * np.sinh(np.linspace(-1, 1, cells // 3) * 4)
    far = np.sinh(np.linspace(-11, 11, cells // 2))
    seeds = [
        np.concatenate([fixed, far, *(fit[j] + around for fit in problem.fits)]) for j in range(p)
    ]
    seeds.append(np.linspace(-9, 9, 19))
    extra = [np.linspace(-9, 9, 2 * cells + 1)] * p + [np.linspace(-3, 3, 25)]
    for _ in range(3 if heavy else 5):
        edges = [np.unique(np.append(*pair)) for pair in zip(seeds, extra, strict=True)]
        *betas, log_sigma = ((x[1:] + x[:-1]) / 2 for x in edges)
        values = log_likelihood(problem, betas, log_sigma) + np.log(np.diff(edges[-1]))
        if np.isfinite(problem.sigma_scale):
            values += log_sigma - np.exp(2 * log_sigma) / problem.sigma_scale**2 / 2
        for j in range(p):
            values += np.expand_dims(
                log_prior_mass(problem.parts, edges[j]), tuple(set(range(p + 1)) - {j})
            )
        weights = special.softmax(values)
        masses = [weights.sum(tuple(set(range(p + 1)) - {j})) for j in range(p + 1)]
        # New edges are dense where the mass is, and also where a coarse cell may hide some.
        extra = []
        for mass, own, count in zip(
            masses, edges, [2 * cells] * p + [min(cells, 100)], strict=True
        ):
            share = np.append(0, np.cumsum(mass**0.5))
            extra.append(np.interp(np.linspace(0, share[-1], count + 2)[1:-1], share, own))
    return [(own, np.append(0, np.cumsum(mass))) for own, mass in zip(edges, masses, strict=True)]


def log_prior_mass(parts, edges):
    """Of each cell. In a tail, the CDF or its complement keeps the digits."""
    each = []
    for weight, sign, law in parts:
        x = sign * edges
        with np.errstate(all="ignore"):
            logs = np.stack([law.logcdf(x), law.logsf(x)])
            larger = np.maximum(logs[:, 1:], logs[:, :-1])
            gaps = np.nan_to_num(
                larger + np.log(-np.expm1(-np.abs(np.diff(logs)))), nan=-np.inf, neginf=-np.inf
            )
            each.append(np.log(weight) + np.where(larger[0] < larger[1], *gaps))
    return special.logsumexp(each, 0)


def sample(problem, seed):
    """Masked rows give all problems one shape, and so few compilations."""
    n = len(problem.y)
    X, y = np.pad(problem.X, [(0, MOST_ROWS - n), (0, 0)]), np.pad(problem.y, (0, MOST_ROWS - n))
    data = np.float32(X), np.float32(y)
    return blr.run_mcmc(
        jax.random.key(seed), problem.prior, *data, mask=np.arange(MOST_ROWS) < n, progress=False
    )


def distance(draws, cdfs):
    """The largest gap between the CDF of the draws and the true one, but for their rounding."""
    beta, sigma2 = (np.asarray(x, float) for x in draws.params)
    worst = 0.0
    for values, (edges, cdf) in zip([*beta.T, np.log(sigma2) / 2], cdfs, strict=True):
        slack = np.abs(edges) * np.finfo(np.float32).eps
        low, high = (
            np.searchsorted(np.sort(values), edges + k * slack) / len(values) for k in (-1, 1)
        )
        worst = max(worst, np.max(low - cdf), np.max(cdf - high))
    return worst


def problems(kind, count, seed):
    for number in range(count):
        yield draw_problem(np.random.default_rng([seed, KINDS.index(kind), number]), *kind[1:])


def sweep(total=1100, seed=0, pattern=""):
    """The share of results with status 0, and the worst distance among those."""
    kinds, passed, worst = [kind for kind in KINDS if re.search(pattern, kind[0])], [], 0.0
    for kind in kinds:
        found = []
        for number, problem in enumerate(problems(kind, -(-total // len(kinds)), seed)):
            draws = sample(problem, number)
            passed.append(draws.status == 0)
            found += [distance(draws, true_cdfs(problem))] if passed[-1] else []
        worst = max([worst, *found])
        print(
            f"{kind[0]}: {len(found)} of {number + 1}, at worst {max(found, default=0):.3f}",
            flush=True,
        )
    print(
        f"Status 0 in {np.sum(passed):,} of {len(passed):,}. The worst of those is {worst:.3f} off."
    )
    return np.mean(passed), worst


if __name__ == "__main__":
    share, worst = sweep(*map(int, sys.argv[1:3]), *sys.argv[3:])
    sys.exit(int(share < LEAST_SHARE or worst > TOLERANCE))
