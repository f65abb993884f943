"""Bayesian linear regression on JAX: exact, batched and accurate in float32."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxblr.exact import *  # noqa: F403
    from jaxblr.mcmc import *  # noqa: F403
    from jaxblr.parallel import *  # noqa: F403
    from jaxblr.selection import *  # noqa: F403
    from jaxblr.tables import *  # noqa: F403

__version__ = "0.1.0"

# Names load on first use, so that the command starts without JAX and the core without pandas.
_CORE = ("exact", "mcmc", "selection", "parallel")
_TABLES = ("Fit", "compare", "fit", "load")

# This module adds to `jit`'s cache key. Loaded during a trace, it would make that compile twice.
if "jax" in sys.modules:
    import_module("jaxblr.core.platforms")


def _public() -> list[str]:
    layers = (import_module(f"jaxblr.{layer}") for layer in _CORE)
    return sorted([*(name for layer in layers for name in layer.__all__), *_TABLES])


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return _public()
    if not name.startswith("_"):
        for layer in ("tables",) if name in _TABLES else _CORE:
            module = import_module(f"jaxblr.{layer}")
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'jaxblr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return _public()
