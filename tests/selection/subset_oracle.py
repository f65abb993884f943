"""Model averaging by brute force in float64: one least-squares fit for each subset."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy import special, stats


def integrate_g(r, k, n, a):
    """Values of g, their posterior weights, and the log Bayes factor: a fine grid in log g."""
    t = np.arange(-40, 120, 0.05)
    g = np.exp(t)
    logs = t + (n - 1 - k - a) / 2 * np.log1p(g) - (n - 1) / 2 * np.log1p(g * r)
    log_factor = special.logsumexp(logs) + np.log(0.05 * (a - 2) / 2)
    weights = special.softmax(logs)
    return g[weights > 1e-14], weights[weights > 1e-14], log_factor if k else 0.0


def brute_force(X, y, g=None, a=None, w=None, always=(), groups=None, prior=None, new=None):
    """`prior(j)` is the probability of one model with j free groups; `a` asks for the hyper-g."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    (n, p), w = X.shape, np.ones(len(y)) if w is None else w
    groups = groups or [[j] for j in range(p) if j not in always]
    centre, level = w @ X / w.sum(), w @ y / w.sum()
    A, b = np.sqrt(w)[:, None] * (X - centre), np.sqrt(w) * (y - level)
    norms = np.sqrt(w @ X**2) + 1e-300
    points = np.vstack([np.eye(p), -centre, *([] if new is None else [new - centre])])
    of_level = np.arange(len(points)) >= p
    models, factors, priors, parts = [], [], [], []
    for chosen in itertools.product([False, True], repeat=len(groups)):
        columns = [*always, *(j for group in itertools.compress(groups, chosen) for j in group)]
        k, scaled = len(columns), A[:, columns] / norms[columns]
        if k and np.linalg.matrix_rank(scaled, 2e-7) < k:
            continue
        inverse = np.linalg.pinv(scaled) if k else np.zeros((0, n))
        r = np.sum((b - scaled @ (inverse @ b)) ** 2) / (b @ b)
        if a is None:
            gs, shares = np.array([float(n if g is None else g)]), np.ones(1)
            factor = (n - 1 - k) / 2 * np.log1p(gs[0]) - (n - 1) / 2 * np.log1p(gs[0] * r)
        else:
            gs, shares, factor = integrate_g(r, k, n, a)
        s, squares = (gs / (1 + gs))[:, None], (b @ b * (1 + gs * r) / (1 + gs))[:, None]
        rows = points[:, columns] / norms[columns] @ inverse
        spread = squares * (s * (rows**2).sum(1) + of_level / w.sum())
        parts.append((shares, s * (rows @ b) + level * of_level, spread, squares))
        models.append(np.isin(np.arange(p), columns))
        factors.append(factor)
        priors.append(np.log(prior(sum(chosen))) if prior else -len(groups) * np.log(2))
    logs = np.add(factors, priors)
    probability, order = special.softmax(logs), np.argsort(-logs)
    weights = np.concatenate(
        [share * part[0] for share, part in zip(probability, parts, strict=True)]
    )
    loc, spread, squares = (np.concatenate([part[k] for part in parts]) for k in (1, 2, 3))
    mean, sigma2 = weights @ loc, weights @ squares[:, 0] / (n - 3)
    variance = weights @ ((loc - mean) ** 2 + spread / (n - 3))
    law = stats.t(n - 1, loc[:, p + 1 :], np.sqrt((spread + squares)[:, p + 1 :] / (n - 1)))
    return SimpleNamespace(
        inclusion=probability @ np.array(models),
        mean=mean[:p],
        std=np.sqrt(variance[:p]),
        intercept=mean[p],
        intercept_std=np.sqrt(variance[p]),
        sigma2=sigma2,
        log_bayes_factor=special.logsumexp(logs),
        best_models=np.array(models)[order],
        best_probability=probability[order],
        best_log_bayes_factor=np.array(factors)[order],
        new_mean=mean[p + 1 :],
        new_std=np.sqrt(variance[p + 1 :] + sigma2),
        fitted_std=np.sqrt(variance[p + 1 :]),
        cdf=lambda x: weights @ law.cdf(np.asarray(x, float)),
        pdf=lambda x: weights @ law.pdf(np.asarray(x, float)),
    )


def errors(found, exact):
    """The largest error in the probabilities, and in means and deviations over the deviations."""
    std = np.append(exact.std, exact.intercept_std)
    std = np.where(std > 0, std, 1)
    return (
        np.abs(found.inclusion - exact.inclusion).max(),
        np.abs((np.append(found.mean - exact.mean, found.intercept - exact.intercept)) / std).max(),
        np.abs(
            np.append(found.std - exact.std, found.intercept_std - exact.intercept_std) / std
        ).max(),
    )
