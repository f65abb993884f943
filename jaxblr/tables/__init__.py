"""Regressions on data frames and files: formulas, groups, summaries, plots and saved fits."""

from jaxblr.tables.choosing import compare
from jaxblr.tables.files import File
from jaxblr.tables.problems import DataWarning, InputError
from jaxblr.tables.result import Fit, fit
from jaxblr.tables.saving import load

__all__ = ["DataWarning", "File", "Fit", "InputError", "compare", "fit", "load"]
