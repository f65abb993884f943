"""Streams, gradients, empirical Bayes and a collapsed NumPyro model, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.exact import simulate
from benchmarks.harness import Timing, installed, once, race, report

import jaxblr as blr


def scaled(timing, factor):
    """The time of a loop that was run on a share of the work."""
    return timing._replace(seconds=timing.seconds * factor)


def stream(small):
    """One row at a time in `scan`."""
    if not installed("bayesianbandits"):
        return
    from bayesianbandits import NormalInverseGammaRegressor

    n, share = (200, 2) if small else (50_000, 25)

    @jax.jit
    def ours(prior, X, y):
        return jax.lax.scan(
            lambda b, row: (blr.update(b, *row), None), prior, (X[:, None], y[:, None])
        )[0].mean

    def theirs(_, X, y):
        model = NormalInverseGammaRegressor(lam=1.0, a=1.0, b=1.0)
        for x, response in zip(
            np.asarray(X[: n // share], float), np.asarray(y, float), strict=False
        ):
            model.partial_fit(x[None], response[None])
        return model.coef_

    for p in [4] if small else [4, 9, 16, 50]:
        prior, X, y = blr.nig(np.zeros(p), 1, 1, 1), *simulate(n, p, "standardised")
        timings = race({"jaxblr": ours, "bayesianbandits": theirs}, prior, X, y, budget=0.5)
        same_rows = ours(prior, X[: n // share], y[: n // share])
        timings["jaxblr"] = timings["jaxblr"]._replace(result=same_rows)
        timings["bayesianbandits"] = scaled(timings["bayesianbandits"], share)
        report(f"{n} rows, p = {p}", timings)


def rolling(small):
    """Means and scales of every window."""
    n, p = 300 if small else 50_021, 8
    X, y = simulate(n, p, "standardised")
    for window in [21] if small else [21, 251, 2500]:

        @jax.jit
        def ours(X, y, window=window):
            found = blr.coefficients(blr.rolling(blr.reference_prior(p), X, y, window))
            return found.loc[window:], found.scale[window:]

        def by_statsmodels(X, y, window=window):
            from statsmodels.regression.rolling import RollingOLS

            found = RollingOLS(y.astype(float), X.astype(float), window).fit()
            return found.params[window:], found.bse[window:]

        functions = {"jaxblr": ours} | (
            {"RollingOLS": by_statsmodels} if installed("statsmodels") else {}
        )
        timings = race(functions, X, y)
        if installed("polars_ols"):
            timings["polars-ols (means only)"] = _by_polars(X, y, window)
        report(f"{n} x {p}, window {window}", timings)


def _by_polars(X, y, window):
    import polars
    import polars_ols

    frame = polars.from_numpy(X.astype(float)).with_columns(y=y.astype(float))
    options = polars_ols.RollingKwargs(window_size=window)
    fit = polars_ols.compute_rolling_least_squares(
        "y", *frame.columns[:-1], mode="coefficients", rolling_kwargs=options
    )
    return race({"polars": lambda: frame.select(fit) is None or None})["polars"]


def gradient(small):
    """Value and gradient of the evidence with respect to X."""

    def by_qr(X, y):
        n, p = X.shape
        R = jnp.linalg.qr(jnp.vstack([jnp.column_stack([X, y]), jnp.eye(p, p + 1)]), mode="r")
        log_root, a = jnp.log(jnp.abs(jnp.diagonal(R)[:p])).sum(), 1 + n / 2
        constant = jax.scipy.special.gammaln(a) - n / 2 * jnp.log(2 * jnp.pi)
        return constant - log_root - a * jnp.log(1 + R[p, p] ** 2 / 2)

    for count, n, p in [(3, 21, 2)] if small else [(2_003, 200, 16), (211, 50, 128)]:
        prior = blr.nig(np.zeros(p), 1, 1, 1)
        losses = {
            "jaxblr": lambda X, y, prior=prior: blr.log_evidence(prior, X, y).sum(),
            "autodiff through QR": lambda X, y: jax.vmap(by_qr)(X, y).sum(),
        }
        functions = {name: jax.jit(jax.value_and_grad(loss)) for name, loss in losses.items()}
        data = map(jnp.asarray, simulate(n, p, "standardised", (count,)))
        report(f"{count} of {n} x {p}", race(functions, *data))


def ridge(small):
    """Evidence-tuned ridge: the posterior mean of each data set."""
    if not installed("sklearn"):
        return
    from sklearn.linear_model import BayesianRidge

    count, share = (20, 2) if small else (10_000, 10)

    @jax.jit
    def ours(X, y):
        prior, _ = blr.fit_prior(X, y, kind="ridge", standardise=False)
        return blr.update(prior, X, y).mean

    def theirs(X, y):
        pairs = zip(np.asarray(X)[: count // share], np.asarray(y), strict=False)
        return np.array([BayesianRidge(fit_intercept=False).fit(*pair).coef_ for pair in pairs])

    data = map(jnp.asarray, simulate(101, 8, "standardised", (count,)))
    timings = race({"jaxblr": ours, "BayesianRidge": theirs}, *data)
    timings["jaxblr"] = timings["jaxblr"]._replace(
        result=timings["jaxblr"].result[: count // share]
    )
    report(
        f"{count} of 101 x 8", timings | {"BayesianRidge": scaled(timings["BayesianRidge"], share)}
    )


def collapsed(small):
    """NUTS on the collapsed example: time for 1,000 effective draws of the worst parameter."""
    import numpyro
    from examples import collapsed as example
    from numpyro.diagnostics import effective_sample_size
    from numpyro.distributions import InverseGamma, Normal
    from numpyro.infer import MCMC, NUTS

    from jaxblr.interop.numpyro_adapters import draw_collapsed

    def whole(t, y):
        width, variance = example.sample_shape()
        sigma = numpyro.sample("sigma2", InverseGamma(example.SHAPE, example.SCALE)) ** 0.5
        prior = Normal(0, sigma * variance**0.5).expand([example.BUMPS]).to_event()
        beta = numpyro.sample("beta", prior)
        numpyro.sample("y", Normal(example.basis(t, width) @ beta, sigma), obs=y)

    data, draws = example.simulate(), 200 if small else 2000

    def timed(model, dense):
        @jax.jit
        def run(key):
            mcmc = MCMC(
                NUTS(model, dense_mass=dense),
                num_warmup=draws // 2,
                num_samples=draws,
                progress_bar=False,
            )
            mcmc.run(key, *data)
            found = mcmc.get_samples()
            if model is not whole:
                found |= draw_collapsed(key, model, found, *data)["weights"]._asdict()
            return jnp.column_stack(
                [found[name] for name in ("width", "variance", "beta", "sigma2")]
            )

        first, _ = once(run, jax.random.key(0))
        seconds, found = zip(*(once(run, jax.random.key(seed)) for seed in range(4)), strict=True)
        effective = effective_sample_size(np.stack(found)).min()
        return Timing(1000 * sum(seconds) / effective, first, np.median(found, (0, 1))[0])

    for dense in [False] if small else [False, True]:
        timings = {"jaxblr": timed(example.model, dense), "not collapsed": timed(whole, dense)}
        report(f"{'dense' if dense else 'diagonal'} mass matrix", timings, 0.1)


JOBS = [stream, rolling, gradient, ridge, collapsed]
