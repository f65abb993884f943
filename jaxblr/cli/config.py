"""The TOML file of a run, checked key by key."""

import dataclasses
import tomllib
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from jaxblr.cli.options import Model, Plot, Reading
from jaxblr.tables import InputError
from jaxblr.tables.problems import quoted, suggestion

_MAX_BYTES = 2**20
_WORDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(kw_only=True)
class Data(Reading):
    path: str


@dataclass(kw_only=True)
class FormulaModel(Model):
    formula: str
    compare: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Metropolis:
    chains: int = 4
    draws: int = 2000


@dataclass(kw_only=True)
class Output:
    format: Literal["csv", "tsv", "json", "parquet"] = "csv"
    save: bool = False
    loo: bool = False
    plots: list[Plot] = field(default_factory=list)


@dataclass(kw_only=True)
class Simulate:
    data_sets: int
    rows: int
    columns: int
    level: float = 0.95
    dtype: Literal["float32", "float64"] = "float64"


@dataclass(kw_only=True)
class Config:
    seed: int = 0
    data: Data | None = None
    model: FormulaModel | None = None
    metropolis: Metropolis | None = None
    simulate: Simulate | None = None
    output: Output = field(default_factory=Output)


def read_config(path: Path) -> Config:
    try:
        with path.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InputError(f"{quoted(path)} is too large for a config: the limit is 1 MB.")
        raw = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {quoted(path)}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{quoted(path)} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{quoted(path)} is not valid TOML: {error}.") from error
    config = _section(Config, raw, "")
    of_fit = config.data or config.model or config.metropolis
    if (config.simulate and of_fit) or not (config.simulate or (config.data and config.model)):
        raise InputError("A config has either [data] and [model], or [simulate].")
    if config.simulate and (config.output.save or config.output.loo or config.output.plots):
        raise InputError("In [output], save, loo and plots go with [data], not with [simulate].")
    return config


def _without_none(kind: Any) -> Any:
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return typing.get_args(kind)[0] if is_union else kind


def _all_keys() -> list[str]:
    keys = []
    for name, kind in typing.get_type_hints(Config).items():
        section = _without_none(kind)
        fields = dataclasses.fields(section) if dataclasses.is_dataclass(section) else ()
        keys += [name, *(f"{name}.{part.name}" for part in fields)]
    return keys


def _section(kind: Any, raw: dict[str, Any], prefix: str) -> Any:
    hints = typing.get_type_hints(kind)
    for key in raw:
        if key not in hints:
            elsewhere = [name for name in _all_keys() if name.rpartition(".")[2] == key]
            hint = f"Did you mean {quoted(elsewhere[0])}?" if elsewhere else suggestion(key, hints)
            raise InputError(f"The config has an unknown key {quoted(prefix + key)}. {hint}")
    for part in dataclasses.fields(kind):
        if part.name not in raw and part.default is part.default_factory is dataclasses.MISSING:
            raise InputError(f"The config lacks the key {quoted(prefix + part.name)}.")
    return kind(**{key: _value(hints[key], value, prefix + key) for key, value in raw.items()})


def _value(kind: Any, value: Any, key: str) -> Any:
    kind = _without_none(kind)
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if key == "model.prior" and isinstance(value, dict):
        value = [f"{term}={name}" for term, name in value.items()]
    if origin is list:
        return [_value(args[0], item, key) for item in (value if type(value) is list else [value])]
    if origin is Literal:
        if value not in args:
            raise InputError(f"{key} cannot be {quoted(value)}. {suggestion(str(value), args)}")
    elif dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise InputError(f"In the config, {key} must be a section: [{key}].")
        return _section(kind, value, f"{key}.")
    elif type(value) is not kind and (type(value), kind) != (int, float):
        raise InputError(f"In the config, {key} must be {_WORDS[kind]}, not {quoted(value)}.")
    return value
