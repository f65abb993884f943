"""Leave-one-out, comparisons, model averages and shrinkage, through `fit`."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxblr as blr
from jaxblr.tables import DataWarning, InputError

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxblr.tables.DataWarning"),
]
DATA = Path(__file__).parents[2] / "configs" / "data"
FORMULA = "invest ~ value + capital"


@pytest.fixture
def firms():
    """The shapes of the configs, so that both share their compiled programs."""
    return pd.read_csv(DATA / "grunfeld.csv").sample(frac=1, random_state=0)


def refits(rows, columns):
    """The predictive of each row from least squares on the others."""
    X, y = np.column_stack([np.ones(len(rows)), rows[columns]]), rows.invest.to_numpy()
    laws = []
    for i, x in enumerate(X):
        rest = np.delete(X, i, 0)
        beta, (squares,), *_ = np.linalg.lstsq(rest, np.delete(y, i))
        spread = 1 + np.sum((x @ np.linalg.pinv(rest)) ** 2)
        laws.append((x @ beta, np.sqrt(spread * squares / (len(y) - 4))))
    return stats.t(len(y) - 4, *np.transpose(laws))


def test_loo_equals_refits_and_keeps_every_row(firms):
    firms.loc[3, "value"] = np.nan
    firms.loc[firms.firm == "Chrysler", "capital"] = 1.0 * (firms.year == 1940)
    fit = blr.fit(FORMULA, firms, by="firm")
    found, scores = fit.loo(level=0.9), fit.loo_score().set_index("firm")
    assert found.index.equals(firms.index) and found.status[3] == 1
    for firm in ("IBM", "General Motors"):
        rows = firms[firms.firm == firm].dropna()
        law, y = refits(rows, ["value", "capital"]), rows.invest
        expected = [law.mean(), law.std(), *law.interval(0.9), law.logpdf(y), law.cdf(y), 0 * y]
        np.testing.assert_allclose(found.loc[rows.index], np.transpose(expected), rtol=1e-7)
        error = law.logpdf(y).std(ddof=1) * len(y) ** 0.5
        np.testing.assert_allclose(scores.loc[firm], [law.logpdf(y).sum(), error, len(y), 0, 0])
    alone = found[(firms.firm == "Chrysler") & (firms.year == 1940)].iloc[0]
    assert np.isnan(alone["mean"]) and alone.status == 4 and scores.unscored["Chrysler"] == 1


def test_compare_gives_paired_scores_and_zellners_bayes_factors(firms, smf):
    others, rows = "invest ~ value + year", firms[firms.firm == "IBM"]
    with pytest.warns(DataWarning, match="Bayes factors undefined"):
        found = blr.compare([blr.fit(f, firms, by="firm") for f in (FORMULA, others)])
    found = found[found.firm == "IBM"]
    terms = np.array([refits(rows, ["value", c]).logpdf(rows.invest) for c in ("capital", "year")])
    gaps = terms - terms[terms.sum(1).argmax()]
    assert list(found.model) == [FORMULA, others] and found.probability.isna().all()
    np.testing.assert_allclose(found.difference, gaps.sum(1), atol=1e-7)
    np.testing.assert_allclose(found.difference_error, gaps.std(1, ddof=1) * 20**0.5, atol=1e-7)

    # A row that neither model uses may be in one table only.
    longer = pd.concat([firms[:1].assign(invest=np.nan), firms])
    fits = {"a": blr.fit(FORMULA, firms, "firm", prior="g")}
    fits["b"] = blr.fit(others, longer, "firm", prior="g")
    odds = [(21 - 20 * smf.ols(f, rows).fit().rsquared) ** -9.5 for f in (FORMULA, others)]
    found = blr.compare(fits).query("firm == 'IBM'")
    np.testing.assert_allclose(found.probability, odds / np.sum(odds), rtol=1e-7)


def test_other_rows_are_refused(firms):
    fit = blr.fit(FORMULA, firms, by="firm")
    for formula, table, message in [
        ("invest ~ value + year", firms.assign(year=firms.year.drop(7)), "only one has row 7"),
        ("log(invest) ~ value + year", firms, "different responses"),
        ("invest ~ value + year", firms.replace("IBM", "ICL"), "different groups"),
        (FORMULA, firms, "same formula and prior"),
    ]:
        with pytest.raises(InputError, match=message):
            blr.compare([fit, blr.fit(formula, table, by="firm")])
    with pytest.raises(InputError, match="list of fits"):
        blr.compare(fit)
    with pytest.raises(InputError, match="very rows"):
        fit.loo(firms[:100])
    with pytest.raises(InputError, match="Set average"):
        fit.inclusion()


class Subsets:
    """Each subset of the terms under the g-prior, by dense weighted least squares."""

    def __init__(self, rows, terms, share):
        X, y, w, n = self.design(rows), rows.u.to_numpy(), rows.w.to_numpy(), len(rows)
        centre, level, s = np.average(X, 0, w), np.average(y, 0, w), n / (n + 1)
        X, y = (X - centre) * w[:, None] ** 0.5, (y - level) * w**0.5
        self.held = np.array(list(itertools.product([False, True], repeat=len(terms))))
        back = np.eye(len(centre))
        back[0, 1:] = -centre[1:]
        self.df, self.means, self.scales, self.squares, factors = n - 1, [], [], [], []
        for held in self.held:
            at = [j for own in itertools.compress(terms.values(), held) for j in own]
            V = np.zeros_like(back)
            V[np.ix_(at, at)] = s * np.linalg.inv(X[:, at].T @ X[:, at])
            beta = V @ X.T @ y
            self.squares.append(squares := y @ y - beta @ X.T @ y)
            factors.append(-len(at) / 2 * np.log(1 + n) - (n - 1) / 2 * np.log(squares / (y @ y)))
            beta[0], V[0, 0] = level, 1 / w.sum()
            self.means.append(back @ beta)
            self.scales.append(back @ V @ back.T * squares / (n - 1))
        self.log_factors = np.array(factors)
        weight = np.exp(factors) * np.where(self.held, share, 1 - share).prod(1)
        self.weight = weight / weight.sum()

    @staticmethod
    def design(rows):
        sites = (rows.site == site for site in ("north", "south"))
        return np.column_stack([np.ones(len(rows)), rows.x, *sites, rows.z])

    def cdf(self, x, c, noise=0):
        variance = c @ self.scales @ c + noise * np.array(self.squares) / self.df
        return self.weight @ stats.t.cdf(x, self.df, self.means @ c, np.sqrt(variance) + 1e-100)

    def describe(self, c, noise=0):
        mean, variance = (
            self.means @ c,
            c @ self.scales @ c + noise * np.array(self.squares) / self.df,
        )
        spread = variance * self.df / (self.df - 2) + (mean - self.weight @ mean) ** 2
        bounds = (
            optimize.bisect(lambda x, q=q: self.cdf(x, c, noise) - q, -99, 101)
            for q in (0.025, 0.975)
        )
        return [self.weight @ mean, np.sqrt(self.weight @ spread), *bounds]


@pytest.fixture
def weak(frame):
    frame["u"] = frame.y - 1.9 * frame.x + 0.2 * frame.z + 0.5 * (frame.site == "north")
    table = pd.concat([frame, frame[:1].assign(kind="c")], ignore_index=True)
    options = {"by": "kind", "precision": "w", "average": "bernoulli(0.4)"}
    return table, lambda rows: blr.fit("u ~ x + site + z", rows, **options)


def test_an_average_is_the_mixture_over_subsets_of_terms(weak):
    table, fitted = weak
    fit, rows = fitted(table), table[table.kind == "b"]
    oracle = Subsets(rows, {"x": [1], "site": [2, 3], "z": [4]}, 0.4)

    def check(frame, columns, expected):
        frame = frame[frame.kind == "b"] if "kind" in frame else frame
        np.testing.assert_allclose(frame[columns], expected, rtol=1e-6, atol=1e-9)

    inclusion, shown = oracle.weight @ oracle.held, ["mean", "std", "lower", "upper"]
    check(fit.inclusion(), "probability", inclusion)
    check(fit.summary(), "inclusion", [1, *inclusion[[0, 1, 1, 2]]])
    check(fit.summary(), shown, [oracle.describe(c) for c in np.eye(5)])
    check(fit.probability_positive(), "probability", [oracle.cdf(-1e-50, -c) for c in np.eye(5)])
    check(fit.contrast({"x": 2, "z": 1}), shown, [oracle.describe(np.array([0, 2, 0, 0, 1]))])
    new = list(zip(oracle.design(rows[:3]), rows.w, strict=False))
    check(fit.predict(rows[:3]), shown, [oracle.describe(x, 1 / w) for x, w in new])
    check(fit.predict(rows[:3]), "mean_upper", [oracle.describe(x)[3] for x, _ in new])
    sigma = fit.noise().iloc[1][["lower", "median", "upper"]].to_numpy(float)[:, None]
    below = stats.chi2.sf(oracle.squares / sigma**2, oracle.df) @ oracle.weight
    np.testing.assert_allclose(below, [0.025, 0.5, 0.975], rtol=1e-6)

    best = np.argsort(-oracle.weight)
    check(fit.models(), "probability", oracle.weight[best])
    check(fit.models(), "log_bayes_factor", oracle.log_factors[best])
    names = [" + ".join(itertools.compress(["x", "site", "z"], own)) for own in oracle.held[best]]
    assert list(fit.models().query("kind == 'b'").model) == [name or "1" for name in names]
    assert list(fit.flagged().kind) == ["c"] and fit.summary()[-5:][shown].isna().all(axis=None)
    assert len(fit.models().query("kind == 'c'")) == 1 and "model average" in repr(fit)


def test_an_average_saves_loads_and_updates(weak, same, tmp_path):
    table, fitted = weak
    fit = fitted(table)
    fit.save(tmp_path / "fit")
    loaded = blr.load(tmp_path / "fit")
    for view in (blr.Fit.summary, blr.Fit.models, lambda one: one.predict(table)):
        same(view(loaded), view(fit))
    assert loaded.prior == fit.prior
    same(fitted(table[1:]).update(table[:1]).summary(), fit.summary())
    for refused in (lambda: loaded.update(table), fit.loo, fit.evidence):
        with pytest.raises(InputError, match=r"holds no rows|exact prior|conjugate prior"):
            refused()


def test_inclusion_is_drawn_as_bars_or_a_grid(weak, pyplot):
    table, fitted = weak
    fit = fitted(table)
    found = fit.inclusion().pivot(index="kind", columns="term", values="probability")
    panel = fit.plot("inclusion", groups="b").axes[0]
    bars = pd.Series([bar.get_width() for bar in panel.patches], panel.get_yticklabels())
    assert bars.rename(lambda label: label.get_text()).to_dict() == found.loc["b"].to_dict()
    assert bars.is_monotonic_decreasing and panel.lines[0].get_xdata()[0] == 0.4
    grid = fit.plot("inclusion", terms=["z", "site"]).axes[0].images[0].get_array()
    np.testing.assert_array_equal(grid.filled(np.nan), found[["z", "site"]])


@pytest.mark.slow
def test_the_horseshoe_spares_flat_terms_and_survives_saving(tmp_path, same, smf):
    table = pd.read_csv(DATA / "stackloss.csv")
    inputs = [f"scale({name})" for name in table.columns.drop("stack_loss")]
    formula = f"stack_loss ~ ({' + '.join(inputs)})**2"
    fit = blr.fit(formula, table, prior={"*": "horseshoe", inputs[0]: "flat"})
    given = blr.fit(formula, table, prior=blr.horseshoe(unpenalised=[0, 1]))
    same(fit.summary(), given.summary())
    ratio = fit.summary()["mean"] / smf.ols(formula, table).fit().params.to_numpy()
    assert not fit.flagged().size and (ratio[:2] > 0.95).all() and ratio[2:].abs().median() < 0.7
    fit.save(tmp_path / "fit")
    loaded = blr.load(tmp_path / "fit")
    same(loaded.predict(table), fit.predict(table))
    np.testing.assert_array_equal(loaded.posterior.global_scale, fit.posterior.global_scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average": "unifrom"}, "Did you mean 'uniform'"),
        ({"average": "bernoulli(1)"}, "below 1"),
        ({"average": True, "prior": "ridge"}, "'g' or 'hyper_g'"),
        ({"average": True, "prior": "hyper_g(2)"}, "above 2"),
        ({"average": True, "always": "valu"}, "Did you mean 'value'"),
        ({"average": True, "always": ["value", "capital"]}, "may be left out"),
        ({"average": True, "formula": "invest ~ 0 + value"}, "intercept"),
        ({"always": "value"}, "Set average"),
        ({"prior": "hyper_g"}, "Set average"),
        ({"prior": "lasso", "errors": "student_t"}, "normal errors"),
        ({"prior": blr.lasso(), "errors": "student_t"}, "normal errors"),
        ({"prior": {"value": "lasso", "capital": "horseshoe"}}, "only with flat terms"),
    ],
)
def test_bad_choices_are_named(firms, options, message):
    with pytest.raises(InputError, match=message):
        blr.fit(**{"formula": FORMULA, "data": firms} | options)
