"""Figures of a `Fit`, on Matplotlib."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxblr.tables import choosing, curves, reports
from jaxblr.tables.display import printable
from jaxblr.tables.formula import columns_of
from jaxblr.tables.problems import InputError, announce, quoted, suggestion

if TYPE_CHECKING:
    from jaxblr.tables.result import Fit

_PANELS, _LABELLED = 12, 45
_BLUE, _PALE, _GREY, _ORANGE = "#2a6f97", "#b4cddb", "#444444", "#d9822b"


def plot(
    fit: "Fit", kind: str | None, x: str | None, groups: Any, terms: Any, data: Any, level: float
) -> Any:
    try:
        import matplotlib
    except ImportError as error:
        raise InputError("Plots need Matplotlib: install jaxblr[plot].") from error
    drawers = {
        "line": lambda: _line(fit, _sets(fit, groups), x, data, level),
        "coefficients": lambda: _coefficients(fit, _sets(fit, groups), _terms(fit, terms), level),
        "prior": lambda: _prior(fit, _sets(fit, groups)[0], _terms(fit, terms)),
        "calibration": lambda: _calibration(fit, data),
        "inclusion": lambda: _inclusion(fit, _sets(fit, groups), terms),
    }
    kind = kind or ("line" if x or curves.numeric_columns(fit) else "coefficients")
    if kind not in drawers:
        raise InputError(f"There is no plot {quoted(kind)}. {suggestion(kind, drawers)}")
    style = {"axes.spines.top": False, "axes.spines.right": False, "text.usetex": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        return drawers[kind]()


def _text(label: str, most: int = 48) -> str:
    """A user's label, which Matplotlib must not typeset as mathematics."""
    label = printable(label)
    return (label if len(label) <= most else label[: most - 1] + "…").replace("$", r"\$")


def _sets(fit: "Fit", groups: Any) -> list[int]:
    responses = len(fit.design.responses)
    if groups is None:
        return list(range(len(fit.posterior.status)))
    chosen = [fit.groups.find(group) for group in (groups if type(groups) is list else [groups])]
    if not chosen:
        raise InputError("groups is empty.")
    return [group * responses + k for group in chosen for k in range(responses)]


def _terms(fit: "Fit", terms: Any) -> list[int]:
    """The places of some columns. A term of the formula stands for all of its own."""
    names = []
    for name in [terms] if isinstance(terms, str) else terms or _first(fit.terms, "terms"):
        names += [column for column, term in fit.design.terms.items() if term == name] or [name]
    return _places(names, fit.terms)


def _places(terms: Any, known: list[str]) -> list[int]:
    names = [terms] if isinstance(terms, str) else terms
    for name in set(names) - set(known):
        raise InputError(f"There is no term {quoted(name)}. {suggestion(str(name), known)}")
    return [known.index(name) for name in names]


def _first(items: Sequence[Any], what: str, most: int = _PANELS) -> Sequence[Any]:
    if len(items) > most:
        announce([f"The plot shows {most} of {len(items):,} {what}. Choose with {what}=."], 6)
    return items[:most]


def _panels(count: int, width: float = 3.3, height: float = 2.7, **shared: Any) -> tuple[Any, Any]:
    from matplotlib import pyplot

    across = count if count <= 3 else 4 if count > 9 else 2 if count == 4 else 3
    down = -(-count // across)
    size = max(6.0, width * across), max(3.6, height * down + 0.6)
    figure, axes = pyplot.subplots(
        down, across, figsize=size, squeeze=False, layout="constrained", **shared
    )
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, axes.flat[:count]


def _legend(figure: Any) -> None:
    pairs = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
    handles = {label: handle for own in pairs for handle, label in own}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)


def _line(fit: "Fit", sets: Sequence[int], x: str | None, data: Any, level: float) -> Any:
    x, sets, names = curves.line_column(fit, x), _first(sets, "groups"), reports.set_names(fit)
    lines = curves.lines(fit, list(sets), x, data, level)

    def placed(values: np.ndarray) -> np.ndarray:
        is_date = fit.design.kinds[x] == "date"
        return (values * 86_400_000).astype("datetime64[ms]") if is_date else values

    figure, axes = _panels(len(sets))
    for panel, own, line in zip(axes, sets, lines, strict=True):
        flag = " (flagged)" if fit.posterior.status[own] else ""
        if len(names) > 1 or flag:
            panel.set_title(_text(names[own], 32) + flag, fontsize="medium")
        if line is None:
            continue
        grid, bands, percent = placed(line.grid), line.bands, f"{100 * level:g}%"
        for prefix, alpha, label in (("", 0.15, "predictive"), ("mean_", 0.35, "credible")):
            edges = bands[f"{prefix}lower"], bands[f"{prefix}upper"]
            label = f"{percent} {label}"
            panel.fill_between(grid, *edges, color=_BLUE, alpha=alpha, linewidth=0, label=label)
        panel.plot(grid, bands["mean"], color=_BLUE, label="mean")
        panel.scatter(placed(line.x), line.y, s=10, color=_GREY, alpha=0.7, linewidths=0)
        if fit.design.kinds[x] == "date":
            from matplotlib import dates

            panel.xaxis.set_major_locator(ticks := dates.AutoDateLocator(minticks=3, maxticks=6))
            panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks))
    adjusted = len(columns_of(fit.design.formula.predictors)) > 1
    figure.supxlabel(_text(x) + " (other columns held fixed)" * adjusted, fontsize="medium")
    figure.supylabel(_text(", ".join(fit.design.responses)), fontsize="medium")
    _legend(figure)
    return figure


def _coefficients(fit: "Fit", sets: list[int], terms: list[int], level: float) -> Any:
    found, names = fit.posterior.linear(None, level), reports.set_names(fit)
    labelled = len(sets) <= _LABELLED
    answered = [own for own in sets if not np.isnan(found["mean"][own]).all()]
    if not answered:
        raise InputError("Every fit is flagged, so there is nothing to plot.")
    hidden, sets = len(sets) - len(answered), sets if labelled else answered

    def draw(panel: Any, at: Any, many: bool = False) -> None:
        places = np.arange(len(mean := found["mean"][at]))
        lines = panel.hlines(places, found["lower"][at], found["upper"][at], rasterized=many)
        lines.set(linewidth=0.7 if many else 1.5, color=_PALE if many else _BLUE)
        panel.plot(mean, places, "o", color=_BLUE, markersize=1.5 if many else 4, rasterized=many)
        if panel.get_xlim()[0] < 0 < panel.get_xlim()[1]:
            panel.axvline(0, color=_GREY, linewidth=0.7, linestyle=":")
        panel.set_ylim(len(places) - 0.5, -0.5)

    if len(sets) == 1:
        figure, (panel,) = _panels(1, height=0.3 * len(terms))
        draw(panel, (sets[0], terms))
        panel.set_yticks(range(len(terms)), [_text(fit.terms[j]) for j in terms])
    else:
        height = 0.8 + 0.22 * len(sets) if labelled else 3.5
        figure, axes = _panels(len(terms), height=height, sharey=True)
        for panel, j in zip(axes, terms, strict=True):
            order = np.arange(len(sets)) if labelled else np.argsort(found["mean"][sets, j])
            draw(panel, (np.array(sets)[order], j), not labelled)
            panel.set_title(_text(fit.terms[j], 32), fontsize="medium")
        if labelled:
            status = fit.posterior.status
            labels = [_text(names[own], 32) + " (flagged)" * bool(status[own]) for own in sets]
            axes[0].set_yticks(range(len(sets)), labels)
        else:
            left_out = f" ({hidden:,} flagged)" if hidden else ""
            figure.supylabel(f"groups by mean{left_out}", fontsize="medium")
    figure.supxlabel(f"posterior mean and {100 * level:g}% interval", fontsize="medium")
    return figure


def _prior(fit: "Fit", own: int, terms: list[int]) -> Any:
    found = curves.densities(fit, own, terms)
    figure, axes = _panels(len(terms))
    for panel, j, (grid, posterior, prior, remark) in zip(axes, terms, found, strict=True):
        panel.fill_between(grid, posterior, color=_BLUE, alpha=0.5, linewidth=0, label="posterior")
        if prior is not None:
            panel.plot(grid, prior, color=_ORANGE, label="prior")
        panel.set(xlabel=_text(fit.terms[j], 32), ylim=(0, None))
        panel.set_title(remark, fontsize="small", color=_GREY)
    figure.supylabel(f"density: {_text(reports.set_names(fit)[own], 28)}", fontsize="medium")
    _legend(figure)
    return figure


def _inclusion(fit: "Fit", sets: list[int], terms: Any) -> Any:
    """Bars for one data set, and a grid for several. The likeliest terms come first."""
    known, names = list(choosing.first_columns(fit)), reports.set_names(fit)
    found = fit.inclusion()["probability"].to_numpy().reshape(-1, len(known))[sets]
    if np.isnan(found).all():
        raise InputError("Every fit is flagged, so there is nothing to plot.")
    likeliest = np.argsort(-np.nanmean(found, 0), kind="stable").tolist()
    order = _places(terms, known) if terms else _first(likeliest, "terms", _LABELLED)
    labels = [_text(known[j], 32) + " (always)" * (known[j] in fit.prior.always) for j in order]
    found, title = found[:, order], "posterior probability of inclusion"
    if len(sets) == 1:
        figure, (panel,) = _panels(1, height=0.3 * len(order))
        clear = {"facecolor": "white", "linewidth": 0, "pad": 1}
        bars = panel.barh(range(len(order)), found[0], 0.7, color=_BLUE)
        panel.bar_label(bars, fmt="%.2f", padding=3, fontsize="small", bbox=clear)
        panel.set(xlim=(0, 1.1), xlabel=title, ylim=(len(order) - 0.4, -0.6))
        panel.set_yticks(range(len(order)), labels)
        if (share := choosing.prior_share(fit)) is not None:
            panel.axvline(share, color=_ORANGE, linestyle="--", label="prior")
            _legend(figure)
        return figure
    labelled = len(sets) <= _LABELLED
    height = 1 + 0.28 * len(sets) if labelled else 5
    figure, (panel,) = _panels(1, 3.5 + 0.45 * len(order), height)
    found = found if labelled else found[np.argsort(-found.sum(1))]
    colours = {"cmap": "Blues", "vmin": 0, "vmax": 1}
    figure.colorbar(
        panel.imshow(found, aspect="auto", interpolation="none", **colours), label=title
    )
    panel.set_xticks(range(len(order)), labels, rotation=30, ha="right", rotation_mode="anchor")
    panel.spines[:].set_visible(False)
    if not labelled:
        panel.set_ylabel("groups, by the expected number of terms")
        return figure
    flags = (" (flagged)" * bool(fit.posterior.status[own]) for own in sets)
    panel.set_yticks(range(len(sets)), [_text(names[own], 32) + next(flags) for own in sets])
    for row, column in np.argwhere(~np.isnan(found)):
        share, place = found[row, column], {"ha": "center", "va": "center", "fontsize": "small"}
        panel.text(column, row, f"{share:.2f}", color="white" if share > 0.6 else "black", **place)
    return figure


def _calibration(fit: "Fit", data: Any) -> Any:
    from scipy.stats import binom

    ranks, origin = curves.predictive_ranks(fit, data)
    if not (n := len(ranks)):
        raise InputError("No row has both a response and a prediction.")
    figure, (left, right) = _panels(2, 4, 3.2)
    bins = int(np.clip(n // 15, 5, 20))
    left.hist(ranks, bins, range=(0, 1), color=_BLUE, alpha=0.7, edgecolor="white")
    left.axhspan(*binom.interval(0.95, n, 1 / bins), color=_GREY, alpha=0.15, linewidth=0)
    left.set(xlabel="predictive CDF at the response", ylabel="rows")
    levels = np.linspace(0, 1, 101)
    covered = np.searchsorted(np.sort(np.abs(2 * ranks - 1)), levels, side="right") / n
    chance = np.array(binom.interval(0.95, n, levels)) / n
    right.fill_between(
        levels, *chance, color=_GREY, alpha=0.15, linewidth=0, label="95% if calibrated"
    )
    right.plot(levels, covered, color=_BLUE, label=f"{n:,} {origin}")
    right.set(xlabel="probability of the predictive interval", ylabel="share of rows inside")
    _legend(figure)
    return figure
