"""One column of a table, read as numbers, dates or labels."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

import dateutil.parser
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from jaxblr.tables.problems import InputError, Notes, quoted

# A saved fit of format 1 does not say whether an "amount" was a number or a duration.
Kind = Literal["number", "duration", "amount", "date", "factor"]

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
# An amount, a percentage, a range, or a date that starts with a figure.
_LIKE_A_NUMBER = r"^([A-Z]{3}[\s\pZ]|[A-Z]{1,2}\$)?[^\pL\pN]*\pN"
_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_INSTANT = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d[\d:.]*(Z|[+-]\d\d:?\d\d)")
_SPACES = re.compile("[ \0\xa0\u2000-\u200b\u202f\ufeff]+")
_DAY = pd.Timedelta(days=1)


class Style(NamedTuple):
    """How numbers and dates are spelled in text."""

    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    points_may_group: bool = False
    """Whether the file is of a kind in which 1.234 often means 1234."""


def _text(column: pd.Series) -> pa.Array:
    """Trimmed text, null where it is blank."""
    if not isinstance(column.dtype, pd.ArrowDtype) or not types.is_string_dtype(column.dtype):
        try:
            column = column.astype("string")
        except (UnicodeError, pa.ArrowException) as error:
            raise InputError(
                f"Column {quoted(column.name)} holds bytes that are not text."
            ) from error
    text = pc.utf8_trim_whitespace(pa.array(column))
    blank = pc.equal(text, "")
    return pc.if_else(blank, None, text) if pc.any(blank).as_py() else text


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.fill_null(pc.match_substring_regex(text, pattern), False))


def _is_date(column: pd.Series) -> bool:
    return column.dtype.kind == "M"


def _is_number(column: pd.Series) -> bool:
    return column.dtype.kind in "iufbm"


def missing(column: pd.Series) -> np.ndarray:
    if _is_number(column) or _is_date(column):
        return np.asarray(pd.isna(column.array))
    return np.asarray(_text(column).is_null())


def cell(column: pd.Series, position: int) -> str:
    """The words that locate one value for the user."""
    value = quoted(column.iloc[position])
    return f"Column {quoted(column.name)}, row {column.index[position]}: {value}"


def _are_plain_numbers(text: pa.Array) -> bool:
    """The usual case, which a cast tells several times faster than a pattern."""
    try:
        return bool(np.isfinite(pc.cast(text, pa.float64())).all())
    except pa.ArrowInvalid:
        return False


def _look_numeric(text: pa.Array) -> bool:
    """Whether half of the values do, or half of the distinct ones."""
    return any(_matches(some, _LIKE_A_NUMBER).mean() >= 0.5 for some in (text, text.unique()))


def _names_a_month(value: str) -> bool:
    """Whether this is a date such as `Jan 2020`, which has a figure and the name of a month."""
    if not (re.search(r"\d", value) and re.search(r"[A-Za-z]{3}", value)):
        return False
    with contextlib.suppress(ValueError, OverflowError):
        months = {
            dateutil.parser.parse(value, default=datetime(2000, k, 1), ignoretz=True).month
            for k in (1, 3)
        }
        return len(months) == 1
    return False


def kind_of(column: pd.Series, style: Style, may_be_factor: bool) -> Kind | None:
    """What a column holds, or None if it is empty.

    Text is a factor only if most of it looks nothing like a number, so that a slip in a column of
    numbers is reported and does not become a level for each value.
    """
    if column.dtype.kind == "c":
        raise InputError(f"Column {quoted(column.name)} holds complex numbers.")
    if missing(column).all():
        return None
    if _is_date(column):
        return "date"
    if may_be_factor and (column.dtype.kind == "b" or column.dtype == "category"):
        return "factor"
    if _is_number(column):
        return "duration" if column.dtype.kind == "m" else "number"
    text = _text(column)
    filled = text.drop_null()
    if _matches(filled[:100], _ISO_DATE).mean() > 0.5:
        return "date"
    if style.date_format and _parse_dates(filled[:100], style).notna().mean() > 0.5:
        return "date"
    if may_be_factor:
        are_dates = np.mean([_names_a_month(x) for x in filled[:3].to_pylist()]) > 0.5
        if not (are_dates or _are_plain_numbers(filled) or _look_numeric(filled)):
            return "factor"
        codes = pc.any(pc.and_(pc.starts_with(filled, "0"), pc.ascii_is_decimal(filled))).as_py()
        if codes and (padded := _matches(text, r"^0\d+$")).any():
            raise InputError(
                f"{cell(column, int(padded.argmax()))} may be a code or a number. Write "
                f"C({column.name}) for a factor, or I({column.name}) for a number."
            )
    if style.points_may_group and style.decimal is None and style.thousands is None:
        grouped = _matches(text, r"^-?[1-9]\d{0,2}(\.\d{3})+$")
        if grouped.any() and grouped.sum() == _matches(text, r"\.").sum():
            raise InputError(
                f"{cell(column, int(grouped.argmax()))} may have a decimal point or a thousands "
                'mark. Say which, with --decimal "." or with --decimal "," --thousands ".".'
            )
    return "number"


def numbers(column: pd.Series, kind: Kind, style: Style) -> np.ndarray:
    """Float64 values, NaN where missing. Dates count days from 1970, and durations are in days."""
    is_unlike = kind == ("number" if column.dtype.kind == "m" else "duration")
    if is_unlike and (filled := ~missing(column)).any():
        what = "durations, with their unit" if kind == "duration" else "plain numbers"
        where = cell(column, int(filled.argmax()))
        raise InputError(f"{where} is unlike the column that was fitted. Give {what}.")
    if kind != "date" and column.dtype == np.float64:
        return column.to_numpy()
    if kind == "date":
        return _days(column, style)
    if column.dtype.kind == "m":
        column = column / _DAY
    if _is_number(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    text = _text(column)
    if style.decimal in (None, ".") and not style.thousands:
        try:
            return np.asarray(pc.cast(text, pa.float64()))
        except pa.ArrowInvalid:
            pass  # The slower reading below names the value.
    values = parse_numbers(text, style)
    if (bad := np.asarray(values.is_null()) & np.asarray(text.is_valid())).any():
        position = int(bad.argmax())
        remedy = _remedy(str(column.iloc[position]).strip(), str(column.name))
        raise InputError(f"{cell(column, position)} is not a number. {remedy}")
    return np.asarray(values)


def parse_numbers(text: pa.Array, style: Style) -> pa.Array:
    """The number that each text spells, and null where it spells none."""
    text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
    decimal = style.decimal or "."
    if style.thousands:
        mark, point = (rf"\x{{{ord(sign):x}}}" for sign in (style.thousands, decimal))
        grouped = _matches(text, rf"^[+-]?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}({point}|$)")
        text = pc.if_else(grouped, pc.replace_substring(text, style.thousands, ""), text)
    stray = np.zeros(len(text), bool) if decimal == "." else _matches(text, r"\.")
    text = pc.replace_substring(text, decimal, ".")
    valid = _matches(text, _NUMBER) & ~stray
    return pc.cast(pc.utf8_ltrim(pc.if_else(valid, text, None), "+"), pa.float64())


def numbers_among(marks: Sequence[str], style: Style) -> list[float]:
    """The values of those marks that are numbers, in a file's spelling or in the plain one."""
    text = pa.array([mark for mark in marks if re.search(r"\d", mark)], pa.string())
    if not len(text):
        return []
    return (
        pc.coalesce(parse_numbers(text, style), parse_numbers(text, Style()))
        .drop_null()
        .to_pylist()
    )


def _remedy(value: str, name: str) -> str:
    if _names_a_month(value) or re.fullmatch(r"\d{1,4}([./-])\w{1,3}\1(\d{1,2}|\d{4})\b.*", value):
        return (
            "If it is a date, give its form, such as --date-format %d/%m/%Y or --date-format "
            f"'%b %Y'. If it is a level, write C({name})."
        )
    if re.fullmatch(r"[+−-]?\d[\d.,'’\s]*\d", value):
        return (
            'Name its marks: --decimal "," for 1,5; --thousands "," for 1,234.5; '
            '--decimal "," --thousands "." for 1.234,5.'
        )
    return f"Correct it, list it with --missing, or write C({name}) if the column is a factor."


def _parse_dates(text: pa.Array, style: Style) -> pd.Series:
    try:
        form = style.date_format or "ISO8601"
        return pd.to_datetime(text.to_pandas(), format=form, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"--date-format cannot be used: {error}") from error


def _days(column: pd.Series, style: Style) -> np.ndarray:
    if _is_date(column):
        dates = pd.to_datetime(column, utc=True)
    else:
        text = _text(column)
        dates = _parse_dates(text, style)
        if (bad := dates.isna().to_numpy() & np.asarray(text.is_valid())).any():
            raise InputError(
                f"{cell(column, int(bad.argmax()))} is not a date of the form "
                f"{style.date_format or 'YYYY-MM-DD'}. Correct it, or give --date-format."
            )
        if "%y" in (style.date_format or ""):
            _check_century(column, dates)
    return (dates.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def _check_century(column: pd.Series, dates: pd.Series) -> None:
    """Two-digit years up to 68 are read as 20xx, though those far ahead are mostly 19xx."""
    ahead = (dates.dt.year > datetime.now().year + 10).to_numpy()
    if ahead.any():
        year = int(dates.iloc[ahead.argmax()].year)
        raise InputError(
            f"{cell(column, int(ahead.argmax()))} may be in {year - 100} or in {year}. Write the "
            "years with four digits."
        )


def label(value: Any) -> str:
    """The text by which a group or level is known, whatever type it came in."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", _SPACES.sub(" ", value).strip())
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00")


def labels(column: pd.Series, notes: Notes) -> tuple[np.ndarray, list[str]]:
    """The position of each row's label, -1 where it is missing, and the distinct labels."""
    if column.dtype == object:
        # Equal values of different types, such as 1 and True, are different labels.
        column = column.map(lambda v: v if isinstance(v, str) else label(v), na_action="ignore")
    array = column.array
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        # Joining frames leaves text in many pieces, and Arrow gives each piece all the labels.
        array = pd.arrays.ArrowExtensionArray(pa.table([pa.array(array)], [""]).combine_chunks()[0])
    codes, uniques = pd.factorize(array)
    values = uniques.tolist()
    if column.dtype.kind in "iu":
        return codes, list(map(str, values))
    places: dict[str, int] = {}
    moved = np.full(len(values) + 1, -1)
    for code, value in enumerate(values):
        if text := label(value):
            if text in places:
                remark = f"labels that differ from {quoted(text)} only in spacing count as one."
                notes.add(f"spaces {column.name}", f"In column {quoted(column.name)}, {remark}")
            moved[code] = places.setdefault(text, len(places))
    return (codes if len(places) == len(values) else moved[codes]), list(places)


def respelled(texts: list[str], known: Iterable[str]) -> list[str]:
    """Labels, with each instant spelled as it was first seen, whatever its time zone now."""
    if not (texts and _INSTANT.fullmatch(texts[0])):
        return texts
    known = dict.fromkeys(known)
    instants = {
        text: pd.to_datetime(text, errors="coerce")
        for text in (*known, *texts)
        if _INSTANT.fullmatch(text)
    }
    first = {instant: text for text, instant in reversed(instants.items()) if instant is not pd.NaT}
    return [text if text in known else first.get(instants.get(text), text) for text in texts]


def ranks(texts: Sequence[str]) -> np.ndarray:
    """Keys that sort labels: as numbers if they all are, and otherwise as text."""
    try:
        return np.array(texts, np.float64)
    except ValueError:
        return np.unique(np.array(texts, object), return_inverse=True)[1]


def mention_lookalikes(name: str, texts: Iterable[str], notes: Notes) -> None:
    """Point out labels that may be one label typed in two ways."""
    seen: dict[str, str] = {}
    for text in texts:
        key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        if (twin := seen.setdefault(key.removesuffix(".0").rstrip("."), text)) != text:
            pair = f"{quoted(twin)} and {quoted(text)}"
            notes.add(
                f"lookalikes {name}",
                f"In column {quoted(name)}, {pair} differ only in case or spelling and are kept "
                "apart. If they mean the same, correct the table.",
            )
            return
