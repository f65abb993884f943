"""Draws as ArviZ takes them: a `DataTree` for ArviZ 1, and an `InferenceData` before that."""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz
import numpy as np
import xarray

from jaxblr.exact import StudentT

Variables = Mapping[str, tuple[Sequence[str], Any]]


def assemble(groups: Mapping[str, Variables], coords: Mapping[str, Any]) -> Any:
    """Join groups of `(dimensions, values)`. Dimensions without coordinates are numbered."""

    def dataset(variables: Variables) -> xarray.Dataset:
        arrays = {name: (dims, np.asarray(values)) for name, (dims, values) in variables.items()}
        data = xarray.Dataset(arrays, attrs={"inference_library": "jaxblr"})
        return data.assign_coords({d: coords.get(str(d), range(n)) for d, n in data.sizes.items()})

    datasets = {name: dataset(variables) for name, variables in groups.items() if variables}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def pointwise_log_likelihood(fitted: Any, variance: Any, df: Any, y: Any) -> np.ndarray:
    """The log density of each y under t errors, which are normal where `df` is infinite."""
    return np.asarray(StudentT(fitted, np.sqrt(variance), df).log_prob(y))


def to_arviz(
    draws: Any,
    X: Any = None,
    y: Any = None,
    *,
    precision: Any = None,
    mask: Any = None,
    df: float | None = None,
    terms: Sequence[str] | None = None,
) -> Any:
    """The result of `run_mcmc` or `sample`, with dimensions chain, draw, any batch axes and term.

    Given `X` and `y`, it also holds the log likelihood of each row that is present, along the one
    dimension `row`. It is the likelihood that was fitted; for draws that have no law of errors,
    `df` makes it Student-t.
    """
    if draws.beta is None:
        raise ValueError("this run kept no draws: call run_mcmc with keep_draws=True")
    chained = hasattr(draws, "status")

    def arranged(values: Any, core: int) -> np.ndarray:
        values = np.asarray(values) if chained else np.expand_dims(values, -2 - core)
        return np.moveaxis(values, (-2 - core, -1 - core), (0, 1))

    beta, sigma2 = arranged(draws.beta, 1), arranged(draws.sigma2, 0)
    dims = ("chain", "draw", *(f"batch_{axis}" for axis in range(sigma2.ndim - 2)))
    posterior = {"beta": ((*dims, "term"), beta), "sigma": (dims, np.sqrt(sigma2))}
    nu = np.full_like(sigma2, np.inf if df is None else df)
    if getattr(draws, "df", None) is not None:
        nu = arranged(draws.df, 0)
        posterior["df"] = dims, nu
    if getattr(draws, "global_scale", None) is not None:
        posterior["global_scale"] = dims, arranged(draws.global_scale, 0)
    groups: dict[str, Variables] = {"posterior": posterior}
    if (X is None) != (y is None):
        raise ValueError("give both X and y, or neither")
    if X is not None:
        fitted = np.einsum("cd...p,...np->cd...n", beta, np.asarray(X, beta.dtype))
        extras = (y, 1 if precision is None else precision, True if mask is None else mask)
        y, weight, present = (np.broadcast_to(part, fitted.shape[2:]) for part in extras)
        present = present.astype(bool) & (weight != 0)
        variance = sigma2[..., None] / np.where(present, weight, 1).astype(beta.dtype)
        if (errors := getattr(draws, "errors", None)) is None:
            values = pointwise_log_likelihood(fitted, variance, nu[..., None], y)
        else:
            errors = errors if draws.df is None else errors._replace(df=nu)
            # The law of the errors takes the rows first, and its own batch axes last.
            shapes = errors.log_shape(np.moveaxis((y - fitted) ** 2 / variance, -1, 0))
            peak = np.asarray(errors.log_peak())[..., None]
            values = np.moveaxis(np.asarray(shapes), 0, -1) + peak - np.log(variance) / 2
        values = values[:, :, present]
        groups["log_likelihood"] = {"y": (("chain", "draw", "row"), values)}
        groups["observed_data"] = {"y": (("row",), y[present])}
    return assemble(groups, {} if terms is None else {"term": list(terms)})
