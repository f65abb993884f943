"""Exact inference at sizes that fill an accelerator, in float32. On a CPU, a hundredth of each."""

import jax
import jax.numpy as jnp
from benchmarks.exact import by_normal_equations, by_qr, fit
from benchmarks.harness import race, report
from jax.scipy.linalg import cho_solve

import jaxblr as blr


def scaled(count, small):
    return 64 if small else count // 100 if jax.default_backend() == "cpu" else count


@jax.jit(static_argnums=(0, 1))
def simulate(shape, responses=()):
    """Standardised columns with R² = 0.5, made on the device."""
    of_X, of_y = jax.random.split(jax.random.key(0))
    X = jax.random.normal(of_X, shape)
    return X, X.sum(-1) + shape[-1] ** 0.5 * jax.random.normal(of_y, responses + shape[:-1])


def compare(case, peers, X, y, ours=fit):
    """Race the peers, and give the share of the time that it takes to read the input once."""
    functions = {"jaxblr": ours, **peers, "read": lambda _, X, y: X.sum() + y.sum()}
    jitted = {name: jax.jit(function) for name, function in functions.items()}
    timings = race(jitted, blr.reference_prior(X.shape[-1]), X, y, budget=0.2)
    read, size = timings.pop("read").seconds, X.nbytes + y.nbytes
    note = (
        f"one read, at {size / read / 1e9:,.0f} GB/s, takes {read / timings['jaxblr'].seconds:.0%}"
    )
    report(case, timings, inexact=list(peers), note=note)


def batches(small):
    """Many data sets."""
    shapes = [
        (4_000_000, 21, 2),
        (1_000_000, 50, 4),
        (1_000_000, 100, 8),
        (100_003, 997, 7),
        (300_007, 203, 12),
        (200_003, 203, 16),
        (100_000, 300, 32),
        (20_011, 601, 63),
        (3_001, 1_009, 128),
    ]
    peers = {"normal equations": by_normal_equations, "QR": by_qr}
    for count, n, p in shapes[:1] if small else shapes:
        mapped = {name: jax.vmap(peer, (None, 0, 0)) for name, peer in peers.items()}
        count = scaled(count, small)
        compare(f"{count:,} of {n} x {p}", mapped, *simulate((count, n, p)))


def tall(small):
    """One tall data set."""
    for n, p in [(100_000_000, 8)] if small else [(100_000_000, 8), (10_000_019, 32)]:
        n = scaled(n, small)
        compare(f"{n:,} x {p}", {"normal equations": by_normal_equations}, *simulate((n, p)))


def shared(small):
    """Many responses on one design."""

    def by_one_factor(_, X, y):
        with jax.default_matmul_precision("highest"):
            cross = y @ X
            mean = cross @ jnp.linalg.inv(X.T @ X)
            return mean, (y * y).sum(-1) - (cross * mean).sum(-1)

    count = scaled(1_000_000, small)
    data = simulate((200, 8), (count,))
    compare(f"{count:,} responses on 200 x 8", {"normal equations": by_one_factor}, *data)


def expanding(small):
    """The mean after each row."""

    def ours(prior, X, y):
        return blr.rolling(prior, X, y, None).mean[20:]

    def by_running_sums(_, X, y):
        gram, cross = jnp.cumsum(X[:, None] * X[..., None], 0), jnp.cumsum(X * y[:, None], 0)
        return cho_solve((jnp.linalg.cholesky(gram), True), cross[..., None])[20:, :, 0]

    n = scaled(1_000_000, small)
    compare(f"{n:,} x 8", {"running normal equations": by_running_sums}, *simulate((n, 8)), ours)


JOBS = [batches, tall, shared, expanding]
