"""What `jaxblr run` does: results in a folder, beside a record of how they were made."""

import dataclasses
import hashlib
import itertools
import json
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

import jaxblr
from jaxblr.cli import commands, terminal
from jaxblr.cli.commands import Targets, Writers
from jaxblr.cli.config import Config, read_config
from jaxblr.cli.metropolis import beside_metropolis
from jaxblr.cli.simulate import simulate
from jaxblr.tables import InputError, blocks
from jaxblr.tables.fitting import Sampling
from jaxblr.tables.problems import listed, quoted

_PACKAGES = ("jax", "jaxlib", "numpy", "numpyro", "pandas", "pyarrow", "formulaic")


def run(path: Path, out: Path | None) -> int:
    config = read_config(path)
    Sampling(config.seed)
    folder = out or _new_folder(Path("results"), path.stem)
    made = [place for place in (folder, *folder.parents) if not place.exists()]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the folder {quoted(folder)}: {error.strerror}."
            ) from error
        return _simulation(config, folder) if config.simulate else _fit(config, path, folder)
    finally:
        for place in made:
            if place.is_dir() and not any(place.iterdir()):
                place.rmdir()


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    places = (parent / (stem + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
    return next(place for place in places if not place.exists())


def _simulation(config: Config, folder: Path) -> int:
    assert config.simulate
    target = folder / f"summary.{config.output.format}"
    Targets(target).check([])
    found = simulate(config.simulate, config.seed)
    _write({target: commands.table_writer(found)}, config, folder, jax.devices()[0])
    terminal.show([found], "table")
    return commands.FLAGGED if found["flagged"].any() else 0


def _fit(config: Config, path: Path, folder: Path) -> int:
    assert config.data and config.model
    data, model, output = path.parent / config.data.path, config.model, config.output
    targets = Targets(
        folder / f"summary.{output.format}",
        folder / "fit.jaxblr" if output.save else None,
        {kind: folder / f"{kind}.png" for kind in output.plots},
        folder / f"loo.{output.format}" if output.loo else None,
        folder / f"models.{output.format}" if model.average else None,
    )
    beside = folder / f"comparison.{output.format}" if model.compare else None
    targets.check([path, data])
    Targets(beside).check([path, data])
    formulas = model.formula, *model.compare
    fits = [commands.fitted(data, formula, model, config.data, config.seed) for formula in formulas]
    result, summary = fits[0], fits[0].summary(model.level)
    if config.metropolis:
        sampling = Sampling(config.seed, config.metropolis.chains, config.metropolis.draws)
        summary = beside_metropolis(result, summary, sampling)
    with data.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    writers = targets.writers(result, summary, model.level)
    if beside:
        writers[beside] = commands.table_writer(comparison := commands.comparison(fits))
    _write(writers, config, folder, blocks.device(), data_sha256=digest, notes=result.notes)
    commands.show(result, summary, model.level, "table")
    if beside:
        print()
        terminal.show([comparison], "table", len(model.by))
    code = commands.report(fits)
    if config.metropolis and summary["metropolis_status"].any():
        terminal.say("Metropolis did not converge for some fits. Raise metropolis.draws.")
        return commands.FLAGGED
    return code


def _write(writers: Writers, config: Config, folder: Path, device: Any, **facts: Any) -> None:
    versions = {"jaxblr": jaxblr.__version__, "python": platform.python_version()}
    record: dict[str, Any] = {
        "config": dataclasses.asdict(config),
        "seed": config.seed,
        "versions": versions | {name: version(name) for name in _PACKAGES},
        "device": {"platform": device.platform, "kind": device.device_kind},
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": [path.name for path in writers],
    }
    text = json.dumps(record | facts, indent=2) + "\n"
    stale = _earlier_results(folder) - {
        *record["files"],
        Path(config.data.path).name if config.data else "",
    }
    commands.write_all(writers | {folder / "run.json": lambda path: path.write_text(text, "utf-8")})
    if stale:
        aside = _new_folder(folder, "earlier")
        aside.mkdir()
        for name in stale:
            (folder / name).rename(aside / name)
        terminal.say(f"Moved {listed(sorted(stale))}, of an earlier run, to {aside}")


def _earlier_results(folder: Path) -> set[str]:
    """The files in a folder that its record says were written by a run."""
    try:
        names = json.loads((folder / "run.json").read_bytes())["files"]
        return {path.name for path in folder.iterdir() if path.name in names}
    except (OSError, ValueError, LookupError, TypeError):
        return set()
