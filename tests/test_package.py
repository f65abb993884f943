"""The layers, the imports and the caller's settings."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxblr

LAYERS = ["numerics", "exact", "mcmc", "selection", "parallel", "interop", "tables", "cli"]
PACKAGE = Path(jaxblr.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_layer_imports_only_from_those_before_it():
    for path in PACKAGE.glob("*/*.py"):
        allowed = LAYERS[: LAYERS.index(path.parent.name) + 1]
        for name in imports(path):
            assert not name.startswith("jax._src"), f"{path} imports {name}"
            if name.startswith("jaxblr.") and name != "jaxblr.__version__":
                assert name.split(".")[1] in allowed, f"{path} imports {name}"


def test_the_core_loads_no_heavy_package_and_sets_no_flag():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxblr as blr
blr.update(blr.reference_prior(1), [[1.0], [1.0]], [1.0, 2.0]).mean, blr.run_mcmc, blr.fit_prior
assert not {"pandas", "numpyro", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
