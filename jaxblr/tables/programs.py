"""`jit`, with a store of traced programs for a short-lived process.

JAX's compilation cache saves compiling, but a function must be traced and lowered to find its
entry, and that is a third of a small run of the command. Where `JAXBLR_PROGRAM_CACHE` names a
folder, each traced program is kept there. Like JAX's cache, that folder is trusted.
"""

import contextlib
import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jaxblr
from jaxblr.tables.problems import InputError
from jaxblr.tables.writing import replacing


def program(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a top-level function of arrays."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        folder = os.environ.get("JAXBLR_PROGRAM_CACHE")
        if not folder or not jax.config.jax_enable_compilation_cache:
            return jitted(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple(map(jax.typeof, leaves))
        flat, outputs = _stored(Path(folder), function, structure, types)
        return jax.tree.unflatten(outputs, flat(*leaves))

    return call


@functools.cache
def _edition() -> str:
    """Changes with any source file of the package, and with JAX."""
    files = sorted(Path(jaxblr.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return f"{digest} {jax.__version__} {jax.default_backend()}"


@functools.cache
def _stored(folder: Path, function: Any, structure: Any, types: tuple) -> tuple[Any, Any]:
    """The function of flat arguments, and the structure of its results."""
    key = f"{_edition()} {function.__module__} {function.__qualname__} {structure} {types}"
    path = folder / hashlib.sha256(key.encode()).hexdigest()
    try:
        outputs, serialised = pickle.loads(path.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        found = []

        def flat(*leaves: Any) -> list[Any]:
            results, outputs = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
            found.append(outputs)
            return results

        shapes = (jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types)
        serialised, outputs = jax.export.export(jax.jit(flat))(*shapes).serialize(), found[0]
        with contextlib.suppress(OSError, InputError):
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(pickle.dumps((outputs, serialised)))
    return jax.jit(jax.export.deserialize(serialised).call), outputs
