import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("cyclopts")
from jaxblr.cli import execute

CONFIGS = Path(__file__).parents[2] / "configs"
FORMULA = "invest ~ value + capital"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.read_csv(CONFIGS / "data" / "grunfeld.csv")
    frame.to_csv("t.csv", index=False)
    return frame


def fit(*flags):
    return execute(["fit", "t.csv", FORMULA, "--by", "firm", *flags])


def least_squares(rows):
    X = np.column_stack([np.ones(len(rows)), rows.value, rows.capital])
    return X, np.linalg.lstsq(X, rows.invest)[0]


def test_help_needs_no_numerical_package():
    command = [sys.executable, "-X", "importtime", "-m", "jaxblr.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=CONFIGS.parent)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "predict" in done.stdout and not loaded & {"jax", "numpy", "pandas"}


@pytest.mark.parametrize("ending", ["csv", "tsv", "json", "parquet"])
def test_fit_writes_each_format(table, ending):
    path = f"out.{ending}"
    assert fit("--out", path) == 0
    readers = {"csv": pd.read_csv, "tsv": pd.read_table, "json": pd.read_json}
    found = readers.get(ending, pd.read_parquet)(path)
    expected = np.concatenate([least_squares(rows)[1] for _, rows in table.groupby("firm")])
    np.testing.assert_allclose(found["mean"], expected, rtol=1e-9)


def test_predict_keeps_every_row_and_column(table, capsys):
    assert fit("--save", "fit.jaxblr") == 0
    rows = table[table.firm == "IBM"]
    new = rows.drop(columns="invest").assign(mean="007", value=rows.value.mask(rows.year == 1935))
    new.to_csv("new.csv", index=False)
    capsys.readouterr()
    assert execute(["predict", "fit.jaxblr", "new.csv", "--format", "json"]) == 0
    out, err = capsys.readouterr()
    found, (X, beta) = json.loads(out), least_squares(rows)
    assert found[0]["mean"] is None and found[0]["input_mean"] == "007" and "1 row with" in err
    np.testing.assert_allclose([row["mean"] for row in found[1:]], (X @ beta)[1:], rtol=1e-9)


def test_flagged_groups_have_their_own_exit_code(table, capsys):
    table.assign(firm=table.firm.mask(table.index == 0, "Lonely")).to_csv("t.csv")
    assert fit() == 3
    out, err = capsys.readouterr()
    assert "Westinghouse" in out and "'Lonely'" in err and "Add rows" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "frim"], "Did you mean 'firm'"),
        (["--out", "t.csv"], "is an input"),
        (["--out", "out.txt"], "must end in"),
        (["--out", "nowhere/out.csv"], "does not exist"),
        (["--level", "95"], "between 0 and 1"),
        (["--prior", "rigde"], "Did you mean 'ridge'"),
        (["--models", "m.csv"], "need --average"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_input_exits_with_2(table, capsys, flags, message):
    before = Path("t.csv").read_bytes()
    assert fit(*flags) == 2
    assert message in capsys.readouterr().err and Path("t.csv").read_bytes() == before


def test_a_failed_run_leaves_earlier_output_whole(table, tmp_path):
    assert fit("--out", "out.csv", "--save", "fit.jaxblr") == 0
    table.assign(firm="Unseen").to_csv("new.csv")
    table.assign(turn=table.year % 3).to_csv("turns.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert execute(["predict", "fit.jaxblr", "new.csv", "--out", "out.csv"]) == 2
    # The summary is written before the plot turns out to be impossible.
    flags = ["--out", "out.csv", "--plot", "p.png", "--plot-kind", "line"]
    assert execute(["fit", "turns.csv", "invest ~ C(turn)", "--by", "firm", *flags]) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_labels_stay_text(table, capsys):
    labels = {"IBM": "=1+1", "Chrysler": "[red]x\x1b[0m", "Goodyear": "-3", "US Steel": "a\r@b"}
    table.replace({"firm": labels}).to_csv("t.csv", quoting=csv.QUOTE_ALL)
    assert fit() == fit("--out", "out.csv") == fit("--out", "out.json") == 0
    assert r"[red]x\x1b[0m" in capsys.readouterr().out
    assert {"'=1+1", "-3", "a\r@b"} <= set(pd.read_csv("out.csv").firm)
    assert set(labels.values()) <= set(pd.read_json("out.json").firm)


def test_grunfeld_config_sets_metropolis_beside_the_exact_answer(table):
    assert execute(["run", str(CONFIGS / "grunfeld.toml")]) == 0
    (folder,) = Path("results").iterdir()
    found, record = (
        pd.read_csv(folder / "summary.csv"),
        json.loads((folder / "run.json").read_text()),
    )
    assert (
        len(found) == 33
        and (abs(found.metropolis_mean - found["mean"]) < 0.15 * found["std"]).all()
    )
    np.testing.assert_allclose(found.metropolis_std, found["std"], rtol=0.1)
    assert record["config"]["model"]["by"] == ["firm"] and record["seed"] == 0
    assert record["versions"]["numpy"] == np.__version__ and record["device"]["platform"]


@pytest.mark.slow
def test_batch_config_covers_the_truth(table):
    assert execute(["run", str(CONFIGS / "batch.toml"), "--out", "batch"]) == 0
    found = pd.read_csv("batch/summary.csv").iloc[0]
    assert found.data_sets == 100_000 and found.fits_per_second > 0
    assert found.coverage == pytest.approx(0.95, abs=0.002)


@pytest.mark.slow
def test_student_t_config_gives_the_posterior_of_importance_sampling(table, rng):
    from scipy import stats

    assert execute(["run", str(CONFIGS / "student_t.toml"), "--out", "out"]) == 0
    found, data = pd.read_csv("out/summary.csv"), pd.read_csv(CONFIGS / "data" / "stackloss.csv")
    y, X = data.pop("stack_loss").to_numpy(), np.column_stack([np.ones(21), data])
    betas = stats.multivariate_t(np.linalg.lstsq(X, y)[0], 10 * np.linalg.inv(X.T @ X), 4)
    beta, log_sigma = betas.rvs(100_000, rng), rng.normal(0.9, 0.4, 100_000)
    log_weight = stats.t.logpdf(y, 4, beta @ X.T, np.exp(log_sigma)[:, None]).sum(1)
    log_weight -= betas.logpdf(beta) + stats.norm.logpdf(log_sigma, 0.9, 0.4)
    expected = np.average(beta, 0, np.exp(log_weight - log_weight.max()))
    assert (abs(found["mean"] - expected) < 0.1 * found["std"]).all()


@pytest.mark.slow
def test_laplace_config_shrinks_the_slopes(table):
    assert execute(["run", str(CONFIGS / "laplace.toml"), "--out", "out"]) == 0
    data = pd.read_csv(CONFIGS / "data" / "stackloss.csv")
    y, X = data.pop("stack_loss"), (data - data.mean()) / data.std()
    slopes = pd.read_csv("out/summary.csv")["mean"][1:]
    assert 0.85 < slopes.abs().sum() / np.abs(np.linalg.lstsq(X, y)[0]).sum() < 0.99


def test_compare_config_agrees_with_the_command(table, capsys):
    assert execute(["run", str(CONFIGS / "compare.toml"), "--out", "out"]) == 0
    found, rows = pd.read_csv("out/comparison.csv"), pd.read_csv("out/loo.csv")
    assert list(rows.row[:2]) == [2, 3]
    scores = rows.log_predictive.groupby(table.firm).sum()
    np.testing.assert_allclose(found[found.model == FORMULA].score, scores)
    command = ["compare", "t.csv", *found.model[:3], "--by", "firm"]
    assert execute([*command, "--prior", "g", "--out", "c.csv"]) == execute(command) == 0
    pd.testing.assert_frame_equal(pd.read_csv("c.csv"), found)
    assert "Bayes factors undefined" in capsys.readouterr().err and execute(command[:3]) == 2


@pytest.mark.slow
def test_average_config_agrees_with_the_command(table, capsys):
    assert execute(["run", str(CONFIGS / "average.toml"), "--out", "out"]) == 0
    assert "most probable models" in capsys.readouterr().out
    flags = ["--by", "firm", "--average", "uniform", "--models", "m.csv", "--save", "fit"]
    assert execute(["fit", "t.csv", FORMULA + " + year", *flags]) == 0
    assert execute(["predict", "fit", "t.csv", "--out", "p.csv"]) == 0
    models, summary = pd.read_csv("m.csv"), pd.read_csv("out/summary.csv")
    pd.testing.assert_frame_equal(models, pd.read_csv("out/models.csv"))
    shares = models[models.model.str.contains("year")].groupby("firm").probability.sum()
    np.testing.assert_allclose(summary[summary.term == "year"].inclusion, shares)
    means = pd.read_csv("p.csv").groupby("firm")[["mean", "invest"]].mean()
    np.testing.assert_allclose(means["mean"], means.invest)


@pytest.mark.slow
def test_horseshoe_config_keeps_only_the_air_flow(table):
    assert execute(["run", str(CONFIGS / "horseshoe.toml"), "--out", "out"]) == 0
    found = pd.read_csv("out/summary.csv")
    assert found.lower[1] > 3 and (found["mean"][3:].abs() < 1).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nformla = 'y ~ x'", "'model.formla'. Did you mean 'formula'"),
        ("[simulate]\nseed = 1", "Did you mean 'seed'"),
        ("[modle]", "Did you mean 'model'"),
        ("[data]\nsep = ';'", "lacks the key 'data.path'"),
        ("seed = '1'", "must be a whole number"),
        ("seed = 1", "either"),
        ("seed = ", "not valid TOML"),
        ("[output]\nplots = ['lines']", "Did you mean 'line'"),
        ("[simulate]\ndata_sets = 1\nrows = 1\ncolumns = 1000000", "limit is 2,000"),
        ("[data]\npath = 't.csv'\n[model]\nformula = 'invest ~ print(year)'", "not allowed"),
    ],
)
def test_config_mistakes_are_named(table, capsys, text, message):
    Path("c.toml").write_text(text)
    assert execute(["run", "c.toml"]) == 2
    assert message in capsys.readouterr().err and not Path("results").exists()


def test_predict_reads_as_the_fit_did(table, capsys):
    table.assign(value=table.value.mask(table.index == 3, -999)).to_csv(
        "t.csv", sep=";", decimal=","
    )
    assert fit("--decimal", ",", "--missing", "-999", "--save", "fit") == 0
    assert execute(["predict", "fit", "t.csv", "--out", "p.csv"]) == 0
    assert pd.read_csv("p.csv")["mean"].isna().tolist() == list(table.index == 3)
    assert "Read as the fitted file was" in capsys.readouterr().err


def test_a_second_run_sets_aside_what_it_does_not_replace(table):
    config = f'[data]\npath = "t.csv"\n[model]\nformula = "{FORMULA}"\n'
    Path("out").mkdir()
    Path("out/mine.txt").touch()
    for more in ("[output]\nsave = true", ""):
        Path("c.toml").write_text(config + more)
        assert execute(["run", "c.toml", "--out", "out"]) == 0
    files = {path.name for path in Path("out").iterdir() if path.is_file()}
    assert files == {"mine.txt", "run.json", "summary.csv"}
    assert len(list(Path("out").glob("earlier-*/fit.jaxblr"))) == 1


def test_sigterm_leaves_no_partial_file(table, monkeypatch):
    def write_and_be_stopped(frames, path):
        path.write_text("half")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("jaxblr.cli.commands.write_table", write_and_be_stopped)
    with pytest.raises(SystemExit, match="143"):
        fit("--out", "out.csv")
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


@pytest.mark.thorough
def test_another_hash_seed_compiles_nothing_anew(tmp_path):
    cache, listings = tmp_path / "cache", []
    for seed in "12":
        settings = {"PYTHONHASHSEED": seed, "JAX_COMPILATION_CACHE_DIR": str(cache)}
        command = ["-m", "jaxblr.cli", "run", CONFIGS / "laplace.toml", "--out", tmp_path / seed]
        subprocess.run(
            [sys.executable, *command], check=True, env=os.environ | settings, cwd=CONFIGS.parent
        )
        listings.append(sorted(path.name for path in cache.iterdir()))
    assert listings[0] == listings[1] and listings[0]
