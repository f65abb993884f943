"""The layers, the imports and the caller's settings."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxblr
from jaxblr.linalg.triangle import Triangle

LAYERS = [
    "core",
    "special",
    "linalg",
    "exact",
    "mcmc",
    "selection",
    "parallel",
    "interop",
    "tables",
    "cli",
]
PACKAGE = Path(jaxblr.__file__).parent
FILES = {path: path.relative_to(PACKAGE).parts[0] for path in PACKAGE.glob("*/**/*.py")}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_layer_imports_only_from_those_before_it():
    assert len(FILES) == len(list(PACKAGE.rglob("*.py"))) - len(list(PACKAGE.glob("*.py")))
    for path, layer in FILES.items():
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for name in imports(path):
            assert not name.startswith("jax._src"), f"{path} imports {name}"
            if name.startswith("jaxblr.") and name != "jaxblr.__version__":
                assert name.split(".")[1] in allowed, f"{path} imports {name}"


def test_only_linalg_reads_or_sets_the_fields_of_a_triangle():
    for path in (path for path, layer in FILES.items() if layer != "linalg"):
        names = {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)}
        names |= {node.arg for node in nodes(path) if isinstance(node, ast.keyword)}
        assert not names & set(Triangle._fields), path


def test_kernels_know_nothing_of_triangles():
    for path in PACKAGE.glob("linalg/kernels/*.py"):
        for name in (name for name in imports(path) if name.startswith("jaxblr")):
            assert name.startswith(("jaxblr.core", "jaxblr.linalg.kernels")), path


def test_the_core_loads_no_heavy_package_sets_no_flag_and_spoils_no_cache():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxblr as blr
traces = []
first_use = jax.jit(lambda: traces.append(blr.reference_prior(1)))
first_use(), first_use()
assert len(traces) == 1
blr.update(blr.reference_prior(1), [[1.0], [1.0]], [1.0, 2.0]).mean, blr.run_mcmc, blr.fit_prior
assert not {"pandas", "numpyro", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
