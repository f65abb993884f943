"""Saved fits: a ZIP of `fit.json` and NumPy arrays, with no pickle and no rows of data."""

import dataclasses
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import jaxblr
from jaxblr.exact import NIG, Statistics, reference_prior
from jaxblr.linalg.triangle import OPTIONAL
from jaxblr.parallel.blocks import take
from jaxblr.tables.blocks import float64
from jaxblr.tables.conjugate import Conjugate, marginals_of
from jaxblr.tables.design import Design
from jaxblr.tables.files import File
from jaxblr.tables.fitting import Sampling
from jaxblr.tables.formula import parse_formula
from jaxblr.tables.groups import Groups
from jaxblr.tables.priors import ERRORS, Prior, parse_named, resolve
from jaxblr.tables.problems import MAX_LEVELS, MAX_NUMBERS, InputError, check_limit, quoted
from jaxblr.tables.result import Fit
from jaxblr.tables.writing import replacing

FORMAT, VERSION = "jaxblr fit", 2
_MAX_JSON_BYTES = 2**29
_OF_CHAINS = ("beta", "sigma2", "df", "rhat", "ess", "count")


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    design, posterior, prior = fit.design, fit.posterior, fit.prior
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": jaxblr.__version__,
        "formula": design.formula.text,
        "others": design.formula.others,
        "precision": design.precision,
        "kinds": design.kinds,
        "levels": design.levels,
        "state": design.state,
        "terms": fit.terms,
        "by": fit.groups.by,
        "groups": list(fit.groups.ids),
        "group_types": fit.groups.dtypes,
        "prior": _prior_text(prior),
        "errors": str(prior.errors),
        "average": prior.average and str(prior.average),
        "always": prior.always,
        "sampling": dataclasses.asdict(fit.sampling),
        "notes": fit.notes,
        "method": prior.method,
        "reading": dict(fit.reading),
    }
    arrays = {"status": posterior.status} | _arrays(posterior, prior.method)
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        text = json.dumps(header, default=lambda value: value.tolist())
        archive.writestr(zipfile.ZipInfo("fit.json"), text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _prior_text(prior: Prior) -> Any:
    """The prior if it was given by name. Python objects are not stored."""
    parts = prior.given.values() if isinstance(prior.given, Mapping) else [prior.given]
    if not all(isinstance(part, str | int | float) for part in parts):
        return None
    return dict(prior.given) if isinstance(prior.given, Mapping) else prior.given


def _arrays(posterior: Any, method: str) -> dict[str, Any]:
    if method == "average":
        return {f"average/{name}": x for name, x in posterior.average.to_arrays().items()}
    if method == "mcmc":
        arrays = {name: getattr(posterior, name) for name in (*_OF_CHAINS, "global_scale")}
        return {name: x for name, x in arrays.items() if x is not None}
    zero = np.zeros(len(posterior.status))
    beliefs = {
        "posterior": posterior.nig,
        "prior": posterior.prior,
        "statistics": NIG(posterior.statistics.triangle, zero, zero),  # type: ignore[arg-type]
    }
    return {f"{n}/{part}": x for n, nig in beliefs.items() for part, x in nig.to_arrays().items()}


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a file that `Fit.save` wrote. Its formula is checked as any other is."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_limit(archive.getinfo("fit.json").file_size, _MAX_JSON_BYTES, "bytes", "")
            header = json.loads(archive.read("fit.json"))
            if header["format"] != FORMAT:
                raise ValueError("it has another format")
            if header["version"] == 1:
                header = _from_version_1(header)
            if header["version"] != VERSION:
                raise InputError(
                    f"{quoted(path)} has format version {quoted(header['version'])}, and this "
                    f"jaxblr reads versions up to {VERSION}. Upgrade jaxblr."
                )
            return _rebuild(header, archive)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {quoted(path)}: {error.strerror or error}.") from error
    except (
        zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, LookupError, ValueError, TypeError,
        AttributeError,
    ) as error:  # fmt: skip
        raise InputError(f"{quoted(path)} is not a saved fit, or is damaged: {error}") from error


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    """It has no options for reading, and does not tell numbers from durations."""
    kinds = {name: "amount" if kind == "number" else kind for name, kind in header["kinds"].items()}
    return header | {"version": 2, "kinds": kinds, "reading": {}}


def _read(archive: zipfile.ZipFile, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    """An array, whose shape is checked before any memory is set aside for it.

    With no `shapes` it may have any, within the limit.
    """
    with archive.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if (shapes and shape not in shapes) or dtype.kind not in "ifub":
            raise ValueError(f"{name} has shape {shape} and type {dtype}")
        check_limit(math.prod(shape), MAX_NUMBERS, f"numbers in {name}", "")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _whole_number_keys(state: Any) -> Any:
    """JSON has turned the degrees that index a polynomial's constants into text."""
    if not isinstance(state, dict):
        return state
    return {int(k) if k.isdecimal() else k: _whole_number_keys(v) for k, v in state.items()}


def _rebuild(header: dict[str, Any], archive: zipfile.ZipFile) -> Fit:
    for levels in header["levels"].values():
        check_limit(len(levels), MAX_LEVELS, "levels", "")
    state = _whole_number_keys(header["state"])
    for constants in state.values():
        check_limit(len(constants.get("knots", ())), MAX_LEVELS, "knots", "")
    formula = parse_formula(header["formula"], header["others"])
    design = Design(formula, header["precision"], header["kinds"], header["levels"], state)
    if list(design.terms) != header["terms"]:
        raise ValueError("its formula does not give its terms")
    groups = Groups(header["by"], header["groups"], header["group_types"])
    groups.columns()
    sampling, errors = Sampling(**header["sampling"]), header["errors"]
    status = _read(archive, "status", (len(groups) * len(design.responses),))
    read = {"exact": _conjugate, "mcmc": _sampled, "average": _averaged}[header["method"]]
    posterior, given = read(archive, design, sampling, status), header["prior"]
    if given is None and header["method"] == "mcmc":
        prior = Prior(None, parse_named(errors, ERRORS), "unknown")
    else:
        given = given or take(posterior.prior, 0)
        prior = resolve(given, errors, design, header.get("average"), header.get("always"))
    if prior.method != header["method"]:
        raise ValueError("its prior does not go with its method")
    reading = File("", **header["reading"]).options
    return Fit(design, groups, prior, sampling, posterior, tuple(header["notes"]), reading)


def _conjugate(archive: zipfile.ZipFile, design: Design, _: Sampling, status: np.ndarray) -> Any:
    parts = jax.eval_shape(lambda: reference_prior(len(design.terms)).to_arrays())

    def belief(name: str, *counts: int) -> NIG:
        arrays = {
            part: _read(archive, f"{name}/{part}", *((n, *like.shape) for n in counts))
            for part, like in parts.items()
            if part not in OPTIONAL or f"{name}/{part}.npy" in archive.namelist()
        }
        with float64():
            return jax.device_get(NIG.from_arrays(arrays))

    priors = belief("prior", 1, len(design.responses), len(status))
    statistics = Statistics(belief("statistics", len(status)).triangle)
    posterior = belief("posterior", len(status))
    return Conjugate(statistics, priors, posterior, status, marginals_of(posterior))


def _sampled(archive: zipfile.ZipFile, design: Design, run: Sampling, status: np.ndarray) -> Any:
    from jaxblr.tables.sampled import Sampled

    sets, p = len(status), len(design.terms)
    each = sets, run.chains, run.draws
    sizes = (*each, p), each, each, (sets, p), (sets, p), (sets,)
    shapes = dict(zip(_OF_CHAINS, sizes, strict=True))
    if "global_scale.npy" in archive.namelist():
        shapes["global_scale"] = each
    draws: dict[str, Any] = {name: _read(archive, name, shape) for name, shape in shapes.items()}
    return Sampled(status=status, **draws)


def _averaged(archive: zipfile.ZipFile, design: Design, _: Sampling, status: np.ndarray) -> Any:
    from jaxblr.tables.averaged import Averaged

    names = (name[:-4] for name in archive.namelist() if name.startswith("average/"))
    arrays = {name.removeprefix("average/"): _read(archive, name) for name in names}
    shape = len(status), len(design.terms) - 1
    if arrays["mean"].shape != shape or any(len(x) != len(status) for x in arrays.values()):
        raise ValueError(f"its average does not have the shape {shape}")
    with float64():
        return Averaged(jax.device_get(jaxblr.ModelAverage.from_arrays(arrays)))
