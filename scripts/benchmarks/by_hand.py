"""What users write without jaxblr, for NumPy or `jax.numpy` as `xp`. Batch axes come first.

A belief is the tuple (mean, V, a, b) of a posterior under the prior NIG(0, I, 1, 1).
"""

import jax
import numpy as np
import scipy.special
import scipy.stats


def special(xp):
    return scipy.special if xp is np else jax.scipy.special


def gram(xp, X, y, mask):
    kept = X if mask is None else X * mask[..., None]
    n = X.shape[-2] + 0 * y[..., 0] if mask is None else mask.sum(-1, dtype=X.dtype)
    squares = (y * y if mask is None else y * y * mask).sum(-1)
    return kept.mT @ X, (kept.mT @ y[..., None])[..., 0], squares, n


def _solve(xp, A, right):
    if xp is np:
        return np.linalg.solve(A, right)
    return jax.scipy.linalg.cho_solve((xp.linalg.cholesky(A), True), right)


def normal_equations(xp, X, y, mask):
    """The mean and b."""
    A, cross, squares, _ = gram(xp, X, y, mask)
    mean = _solve(xp, A + xp.eye(X.shape[-1], dtype=X.dtype), cross[..., None])[..., 0]
    return mean, 1 + (squares - (cross * mean).sum(-1)) / 2


def triangle(xp, X, y, mask):
    p, A = X.shape[-1], xp.concatenate([X, y[..., None]], -1)
    prior = xp.broadcast_to(xp.eye(p, p + 1, dtype=X.dtype), (*X.shape[:-2], p, p + 1))
    return xp.linalg.qr(
        xp.concatenate([A if mask is None else A * mask[..., None], prior], -2), mode="r"
    )


def qr(xp, X, y, mask):
    """The mean and b."""
    R = triangle(xp, X, y, mask)
    solve = np.linalg.solve if xp is np else jax.scipy.linalg.solve_triangular
    return solve(R[..., :-1, :-1], R[..., :-1, -1:])[..., 0], 1 + R[..., -1, -1] ** 2 / 2


def belief(xp, X, y, mask):
    A, cross, squares, n = gram(xp, X, y, mask)
    identity = xp.broadcast_to(xp.eye(X.shape[-1], dtype=X.dtype), A.shape)
    V = _solve(xp, A + identity, identity)
    mean = (V @ cross[..., None])[..., 0]
    return mean, V, 1 + n / 2, 1 + (squares - (cross * mean).sum(-1)) / 2


def evidence(xp, X, y, mask):
    A, cross, squares, n = gram(xp, X, y, mask)
    A = A + xp.eye(X.shape[-1], dtype=X.dtype)
    b = 1 + (squares - (cross * _solve(xp, A, cross[..., None])[..., 0]).sum(-1)) / 2
    log_root = xp.log(xp.linalg.diagonal(xp.linalg.cholesky(A))).sum(-1)
    a = 1 + n / 2
    return special(xp).gammaln(a) - a * xp.log(b) - log_root - n / 2 * float(np.log(2 * np.pi))


def intervals(xp, X, y, mask):
    """The 95% interval of each coefficient."""
    mean, V, a, b = belief(xp, X, y, mask)
    reach = xp.sqrt(xp.linalg.diagonal(V) * (b / a)[..., None])
    reach = reach * scipy.special.stdtrit(2 * a, 0.975)[..., None]
    return mean - reach, mean + reach


def marginals(xp, belief, Z, noise):
    """The location and scale of Zβ, plus a share of the noise."""
    mean, V, a, b = belief
    variance = noise + ((Z @ V) * Z).sum(-1)
    return (Z @ mean[..., None])[..., 0], xp.sqrt(variance * (b / a)[..., None])


def log_density(xp, belief, beta):
    """Of the joint t of the coefficients."""
    mean, V, a, b = belief
    S, p, gammaln = V * (b / a)[..., None, None], mean.shape[-1], special(xp).gammaln
    squares = ((beta - mean) * _solve(xp, S, (beta - mean)[..., None])[..., 0]).sum(-1)
    log_root = xp.log(xp.linalg.diagonal(xp.linalg.cholesky(S))).sum(-1)
    constant = gammaln(a + p / 2) - gammaln(a) - p / 2 * xp.log(2 * np.pi * a)
    return constant - log_root - (a + p / 2) * xp.log1p(squares / (2 * a))


def predictive_log_density(xp, belief, Z, y):
    mean, V, a, b = belief
    spread = Z @ V @ Z.mT + xp.eye(Z.shape[-2], dtype=Z.dtype)
    return log_density(xp, ((Z @ mean[..., None])[..., 0], spread, a, b), y)


def g_posterior(xp, X, y, g):
    """The mean and b under Zellner's prior."""
    A, cross, squares, _ = gram(xp, X, y, None)
    mean = _solve(xp, A, cross[..., None])[..., 0] * (g / (1 + g))
    return mean, (squares - (cross * mean).sum(-1)) / 2


def forget(xp, sums, factor):
    """The mean, from XᵀX and Xᵀy."""
    A, cross = (factor * part for part in sums)
    return _solve(xp, A + xp.eye(A.shape[-1], dtype=A.dtype), cross[..., None])[..., 0]


def log_joint(xp, beta, X, y, mask):
    """At σ² = 1."""
    terms = (y - (X @ beta[..., None])[..., 0]) ** 2 + float(np.log(2 * np.pi))
    prior = (beta**2 + float(np.log(2 * np.pi))).sum(-1)
    return -((terms if mask is None else terms * mask).sum(-1) + prior) / 2 - 1


def _normal(xp, seed, shape, dtype):
    if xp is np:
        return np.random.default_rng(seed).standard_normal(shape, dtype)
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def sample(xp, belief, draws):
    mean, V, a, b = belief
    shape = (*a.shape, draws)
    if xp is np:
        gamma = np.random.default_rng(0).standard_gamma(a[..., None], shape, a.dtype)
    else:
        gamma = jax.random.gamma(jax.random.key(0), a[..., None], shape, a.dtype)
    sigma2 = b[..., None] / gamma
    spread = _normal(xp, 1, (*shape, mean.shape[-1]), a.dtype) @ xp.linalg.cholesky(V).mT
    return mean[..., None, :] + xp.sqrt(sigma2)[..., None] * spread, sigma2


def sample_predictive(xp, beta, sigma2, Z):
    fitted = beta @ Z.mT
    return fitted + xp.sqrt(sigma2)[..., None] * _normal(xp, 0, fitted.shape, fitted.dtype)


def loo(xp, X, y, mask):
    """The location and scale of each row's leave-one-out predictive."""
    mean, V, a, b = belief(xp, X, y, mask)
    left, error = 1 - ((X @ V) * X).sum(-1), y - (X @ mean[..., None])[..., 0]
    variance = (b[..., None] - error**2 / left / 2) / (a[..., None] - 0.5) / left
    return y - error / left, xp.sqrt(variance)


def noise_interval(_, belief):
    *_, a, b = belief
    return b / scipy.special.gammainccinv(a, 0.025), b / scipy.special.gammainccinv(a, 0.975)


def t_cdf(xp, loc, scale, df, x):
    t = (x - loc) / scale
    if xp is np:
        return scipy.special.stdtr(df, t)
    tail = jax.scipy.special.betainc(df / 2, 0.5, df / (df + t**2)) / 2
    return xp.where(t < 0, tail, 1 - tail)


def t_log_prob(xp, loc, scale, df, x):
    return (scipy.stats if xp is np else jax.scipy.stats).t.logpdf(x, df, loc, scale)
