"""Tables for a terminal and for a notebook, in which a user's text stays text."""

import html
from collections.abc import Iterable

import pandas as pd


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\u200c\u200d\xa0" else repr(c)[1:-1] for c in text)


def _shown(frame: pd.DataFrame, labels: int) -> pd.DataFrame:
    """All cells as text. The first `labels` columns are never rounded."""

    def cells(position: int, column: pd.Series) -> list[str]:
        if column.dtype.kind == "f" and position >= labels:
            return [f"{value:.6g}" for value in column]
        return [printable(text) for text in column.astype("string").fillna("")]

    text = pd.DataFrame({n: cells(n, column) for n, (_, column) in enumerate(frame.items())})
    return text.set_axis([printable(str(name)) for name in frame.columns], axis=1)


def plain_table(frame: pd.DataFrame, labels: int = 0) -> str:
    with pd.option_context("display.unicode.east_asian_width", True):
        return _shown(frame, labels).to_string(index=False)


def html_report(title: str, frame: pd.DataFrame, labels: int, footer: Iterable[str]) -> str:
    notes = "".join(f"<p>{html.escape(line)}</p>" for line in footer)
    with pd.option_context("display.max_colwidth", None):
        table = _shown(frame, labels).to_html(index=False, escape=True, border=0)
    body = f"<p><strong>{html.escape(title)}</strong></p>{table}{notes}"
    # Notebooks typeset text between dollar signs, unless each sign is an element of its own.
    body = body.replace("$", "<span>$</span>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
