"""Posteriors with no closed form, as draws from `run_mcmc`."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxblr import mcmc, selection
from jaxblr.parallel.blocks import join, take
from jaxblr.tables.blocks import float64
from jaxblr.tables.design import Rows
from jaxblr.tables.intervals import Columns
from jaxblr.tables.priors import FLAT, SHRINKING, Named, Prior, is_named
from jaxblr.tables.problems import MAX_NUMBERS, InputError, check_limit, refusing_large_runs
from jaxblr.tables.ragged import padded


def distribution(part: Any) -> Any:
    """A named prior as NumPyro has it. Anything else is the user's own."""
    if not isinstance(part, Named):
        return part
    if part == FLAT:
        return mcmc.priors.flat
    from numpyro import distributions

    return getattr(distributions, part.name.title().replace("_", ""))(*part.args)


def model(prior: Prior) -> Any:
    """The prior as `run_mcmc` takes it."""
    if prior.whole is not None:
        return prior.whole
    if shrunk := [part for part in prior.columns if is_named(part, *SHRINKING)]:
        flat = [j for j, part in enumerate(prior.columns) if part == FLAT]
        return getattr(selection, shrunk[0].name)(*shrunk[0].args, unpenalised=flat)
    errors = None
    if is_named(prior.errors, "student_t"):
        # Juárez and Steel's prior on the degrees of freedom, which has a mean of 20.
        df = prior.errors.args[0] if prior.errors.args else distribution(Named("gamma", (2.0, 0.1)))
        errors = mcmc.student_t_errors(df)
    beta = [distribution(part) for part in prior.columns]
    return mcmc.independent(beta, distribution(prior.sigma), errors)


def _error_df(prior: Any, learned: Any, like: np.ndarray) -> np.ndarray:
    errors = getattr(prior, "row_precision", None)
    fixed = np.inf if errors is None else getattr(errors, "df", np.nan)
    return np.full_like(like, fixed) if learned is None else learned


@refusing_large_runs()
def run(
    key: Any, prior: Any, rows: Rows, chains: int, draws: int, **options: Any
) -> dict[str, Any]:
    """Draws and diagnostics for every data set, in order."""
    numbers = (int(rows.group.max()) + 1) * len(rows.y) * chains * draws * (rows.X.shape[1] + 2)
    check_limit(numbers, MAX_NUMBERS, "groups × draws × columns", "Take fewer draws or groups.")
    parts, sets = [], []
    for number, batch in enumerate(padded(rows)):
        data: dict[str, Any] = {"precision": batch.precision, "mask": batch.mask}
        own = jax.random.fold_in(key, number)
        found = jax.device_get(
            mcmc.run_mcmc(own, prior, batch.X, batch.y, chains, draws, **data, **options)
        )
        sets.append(batch.sets)
        parts.append(
            {
                "beta": found.beta,
                "sigma2": found.sigma2,
                "df": _error_df(prior, found.df, np.asarray(found.sigma2)),
                "rhat": found.rhat[:, : rows.X.shape[1]],
                "ess": found.ess_bulk[:, : rows.X.shape[1]],
                "status": found.status,
                "count": batch.mask.sum(axis=1),
                "global_scale": found.global_scale,
            }
        )
    return take(join(parts), np.argsort(np.concatenate(sets)))


def _interval(draws: np.ndarray, level: float, axis: int) -> np.ndarray:
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=axis)


@dataclass(frozen=True)
class Sampled:
    """Draws shaped `(sets, chains, draws, ...)`. What is reported of a flagged set is NaN."""

    beta: np.ndarray
    sigma2: np.ndarray
    df: np.ndarray
    """Of the errors: infinite if they are normal, and NaN if they are neither normal nor t."""
    rhat: np.ndarray
    ess: np.ndarray
    status: np.ndarray
    count: np.ndarray
    global_scale: np.ndarray | None = None
    """Of the lasso or the horseshoe."""
    rows: Rows | None = None

    @classmethod
    def of(cls, prior: Prior, rows: Rows, seed: int, chains: int, draws: int) -> "Sampled":
        with float64():
            return cls(**run(jax.random.key(seed), model(prior), rows, chains, draws), rows=rows)

    @property
    def learns_df(self) -> bool:
        return bool((self.df.max((1, 2)) > self.df.min((1, 2))).any())

    def _pooled(self, draws: np.ndarray) -> np.ndarray:
        """All chains as one."""
        pooled = draws.reshape(len(draws), -1, *draws.shape[3:]).copy()
        pooled[self.status != 0] = np.nan
        return pooled

    def _combined(self, C: np.ndarray | None) -> np.ndarray:
        return self._pooled(self.beta if C is None else self.beta @ C.T)

    def linear(self, C: np.ndarray | None, level: float) -> Columns:
        draws = self._combined(C)
        lower, upper = _interval(draws, level, 1)
        return {"mean": draws.mean(1), "std": draws.std(1, ddof=1), "lower": lower, "upper": upper}

    def positive(self, C: np.ndarray | None) -> np.ndarray:
        return np.heaviside(self._combined(C), 0).mean(1)

    def noise(self, level: float) -> Columns:
        sigma = np.sqrt(self._pooled(self.sigma2))
        lower, upper = _interval(sigma, level, 1)
        found = {"median": np.median(sigma, axis=1), "lower": lower, "upper": upper}
        return found | {"df": np.median(self._pooled(self.df), axis=1)} if self.learns_df else found

    def check_errors(self) -> None:
        if np.isnan(self.df[self.status == 0]).any():
            raise InputError("This needs normal or Student-t errors, not another row_precision.")

    def predict(
        self,
        sets: np.ndarray,
        X: np.ndarray,
        precision: np.ndarray | None,
        level: float,
        y: np.ndarray | None = None,
    ) -> Columns:
        """The predictive of each row in its own data set; or, given y, the `cdf` there."""
        self.check_errors()
        names = ("mean", "std", "lower", "upper", "mean_lower", "mean_upper")
        found = {name: np.full(len(X), np.nan) for name in (names if y is None else ["cdf"])}
        order = np.argsort(sets, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(sets[order])) + 1):
            if self.status[own := sets[at[0]]]:
                continue
            beta, sigma2 = self.beta[own].reshape(-1, X.shape[1]), self.sigma2[own].ravel()
            df = np.minimum(self.df[own].ravel(), 1e15)
            # All rows share one set of errors, so a row's result does not depend on the others.
            errors = np.sqrt(sigma2) * np.random.default_rng(0).standard_t(df)
            variance = np.mean(sigma2 * df / (df - 2)) if df.min() > 2 else np.inf
            for part in np.array_split(at, -(-len(at) * len(beta) // 2**20)):
                with np.errstate(all="ignore"):
                    spread = np.ones(len(part)) if precision is None else precision[part] ** -0.5
                    fitted = X[part] @ beta.T
                    # Errors are symmetric, and using each with both signs lowers the noise.
                    new = np.hstack([fitted + s * spread[:, None] * errors for s in (1, -1)])
                    if y is not None:
                        values = [np.heaviside(y[part, None] - new, 0.5).mean(1)]
                    else:
                        std = np.sqrt(fitted.var(1) + variance * spread**2)
                        bounds = *_interval(new, level, 1), *_interval(fitted, level, 1)
                        values = [fitted.mean(1), std, *bounds]
                for column, value in zip(found.values(), values, strict=True):
                    column[part] = value
        return found
