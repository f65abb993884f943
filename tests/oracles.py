"""Independent answers: the textbook formulas, in float64 or in 80 digits."""

from typing import NamedTuple

import mpmath
import numpy as np


class Exact(NamedTuple):
    mean: np.ndarray
    V: np.ndarray
    a: float
    b: float


def dense_posterior(mean, V, a, b, X, y, w=None):
    """Line by line from the definition. `V=None` is the reference prior."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    w = np.ones(len(y)) if w is None else np.asarray(w, float)
    p = X.shape[1]
    P = np.zeros((p, p)) if V is None else np.linalg.inv(V)
    mean = np.zeros(p) if V is None else mean
    new_V = np.linalg.inv(P + X.T @ (w[:, None] * X))
    new_mean = new_V @ (P @ mean + X.T @ (w * y))
    squares = w @ (y - X @ new_mean) ** 2 + (new_mean - mean) @ P @ (new_mean - mean)
    return Exact(new_mean, new_V, (-p / 2 if V is None else a) + len(y) / 2, b + squares / 2)


def precise_posterior(X, y, ridge=0.0):
    """The posterior of the inputs as given, under the reference prior or NIG(0, I/ridge, 1, 0)."""
    with mpmath.workdps(80):
        A, target = mpmath.matrix(X.astype(float).tolist()), mpmath.matrix(y.astype(float).tolist())
        V = (A.T * A + ridge * mpmath.eye(A.cols)) ** -1
        mean = V * (A.T * target)
        squares = mpmath.norm(target - A * mean) ** 2 + ridge * mpmath.norm(mean) ** 2
        a = A.rows / 2 + (1 if ridge else -A.cols / 2)
        return Exact(
            np.array(mean.tolist(), float)[:, 0], np.array(V.tolist(), float), a, float(squares / 2)
        )


def least_squares(X, y):
    """The reference posterior of float32 inputs, by float64 QR of scaled columns."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    norms = np.linalg.norm(X, axis=0)
    R = np.linalg.qr(np.column_stack([X / norms, y]), mode="r")
    root = np.linalg.inv(R[:-1, :-1]) / norms[:, None]
    return Exact(root @ R[:-1, -1], root @ root.T, (len(y) - len(norms)) / 2, R[-1, -1] ** 2 / 2)


def allowed_error(exact, X, y, eps):
    """0.1 standard deviations, or four digits of the centred fit's largest term, for each mean."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    ones = (X == 1).all(0)
    norms = np.linalg.norm(X - ones.any() * ~ones * X.mean(0), axis=0)
    digits = 1e-4 * np.max(norms * np.abs(exact.mean) * ~ones) / np.maximum(norms, 1e-300)
    # An intercept is the mean of y less the other terms, and has their rounding.
    own = 16 * eps * (np.abs(y.mean()) + np.abs(X.mean(0) * exact.mean)[~ones].sum())
    # A constant y has no centred term and no spread, so allow the rounding of its rounding.
    sigma = max(np.sqrt(exact.b / exact.a), 10 * eps**2 * np.linalg.norm(y))
    return np.maximum(0.1 * sigma * np.sqrt(np.diag(exact.V)), digits + own * ones)


def share_of_promise(mean, b, exact, X, y):
    """The errors of a mean and of b, each over what the accuracy promise allows."""
    eps = np.finfo(np.asarray(mean).dtype).eps
    allowed = np.maximum(allowed_error(exact, X, y, eps), 1e-300)
    rounding = 16 * eps * np.linalg.norm(np.asarray(y, float))
    of_b = min(
        abs(float(b) - exact.b) / max(0.01 * exact.b, 1e-300),
        abs(np.sqrt(2 * float(b)) - np.sqrt(2 * exact.b)) / rounding,
    )
    return np.max(np.abs(np.asarray(mean, float) - exact.mean) / allowed), of_b


def assert_promise(posterior, X, y):
    assert max(share_of_promise(posterior.mean, posterior.b, least_squares(X, y), X, y)) <= 1


def regression(rng, n, p, batch=(), dtype=float, centre=0.0, noise=1.0):
    """Rows with an intercept in column 0."""
    X = rng.normal(centre, 1, (*batch, n, p))
    X[..., 0] = 1
    y = X @ rng.normal(size=p) + noise * rng.normal(size=(*batch, n))
    return X.astype(dtype), y.astype(dtype)


def random_prior(rng, p):
    """The arguments of a proper prior with a dense V."""
    root = rng.normal(size=(p, p))
    return rng.normal(size=p), root @ root.T / p + np.eye(p), 2.5, 1.5


def assert_close(found, expected, rtol=None):
    """Compare relative to the largest entry, at a tolerance that suits the type of `found`."""
    found, expected = np.asarray(found), np.asarray(expected)
    rtol = rtol or (2e-4 if found.dtype == np.float32 else 1e-10)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(
        found, expected, rtol=rtol, atol=rtol * np.abs(expected).max(initial=0)
    )


def assert_same_belief(found, expected, rtol=None):
    for name in ("mean", "V", "a", "b"):
        assert_close(getattr(found, name), getattr(expected, name), rtol)
