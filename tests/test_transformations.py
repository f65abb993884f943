"""Each public array function is an ordinary JAX function: transformed, it equals a plain loop."""

import contextlib
import re
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxblr as blr
from tests.calls import FUNCTIONS, ITERATIVE, arrays_of, call, random_inputs
from tests.oracles import assert_close, least_squares, regression

SHARDINGS = ["automatic", "explicit", "manual"]
# These take no array, or give a function or a prior's description.
WITHOUT_ARRAYS = {"reference_prior", "bounded", "independent", "horseshoe", "lasso"}
COSTLY = {
    "run_mcmc",
    "posterior_mode",
    "independence_proposal",
    "loo_score",
    "average_models",
    "loo",
    "fit_prior",
    "logdensity",
    "log_predictives",
    "evidence_between",
}


def sharded(kind, function, split, shared, enter=False):
    """`function(split, shared)`, as a lowered program and its arguments, on four devices."""
    axis = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("sets",), (axis,))
    if kind == "manual":
        specs = {"in_specs": (jax.P("sets"), jax.P()), "out_specs": jax.P("sets")}
        function = jax.shard_map(function, mesh=mesh, **specs)
    split = jax.device_put(split, jax.NamedSharding(mesh, jax.P("sets")))
    with jax.set_mesh(mesh) if enter else contextlib.nullcontext():
        return jax.jit(function).lower(split, shared), (split, shared)


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, 1e-8)


def inputs_used(name, inputs, optional):
    used = set()

    class Recording(dict):
        def __getitem__(self, key):
            used.add(key)
            return super().__getitem__(key)

    jax.eval_shape(lambda inputs: arrays_of(call(name, Recording(inputs), optional)), inputs)
    return sorted(used)


def check_against_a_loop(name):
    """On a 4 x 2 grid of calls, where each input varies along a random subset of the two axes."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    optional = [option for option in ("precision", "mask") if rng.random() < 0.5]
    # The derivative of a draw of σ² is not the finite difference at a fixed key.
    optional += ["sigma2"] * (name == "sample")
    grid = random_inputs(rng, 9, 2, (4, 2))
    used = inputs_used(name, {key: x[0, 0] for key, x in grid.items()}, optional)
    outer, inner = (rng.choice(used, rng.integers(len(used)) + 1, False).tolist() for _ in "oi")

    def pick(inputs, keys, at):
        return {key: x[at] if key in keys else x for key, x in inputs.items()}

    given = pick(grid, grid.keys() - inner, np.s_[:, 0])
    given = {key: x for key, x in pick(given, grid.keys() - outer, 0).items() if key in used}
    plain = jax.jit(lambda inputs: arrays_of(call(name, inputs, optional)))

    def loop(inputs):
        found = [plain(pick(pick(inputs, outer, i), inner, j)) for i, j in np.ndindex(4, 2)]
        return [np.reshape(x, (4, 2, *x[0].shape)) for x in zip(*found, strict=True)]

    def nested(split, shared):
        axes = {key: 0 if key in inner else None for key in used}
        return jax.vmap(lambda split: jax.vmap(plain, (axes,))(split | shared))(split)

    def parts(inputs):
        return [{k: x for k, x in inputs.items() if (k in outer) == side} for side in (True, False)]

    expected = loop(given)
    assert any(np.isfinite(x).all() for x in expected)
    for kind in SHARDINGS:
        program, arguments = sharded(kind, nested, *parts(given), rng.random() < 0.3)
        assert [x.shape for x in program.out_info] == [x.shape for x in expected]
        # Compiling is most of the cost, so the functions take turns at the kinds that are run.
        if name == "update" or kind == SHARDINGS[FUNCTIONS.index(name) % 3]:
            assert_all_close(program.compile()(*arguments), expected)
    if name in ITERATIVE:
        return

    weights = [rng.normal(size=x.shape) * np.isfinite(x) for x in expected]
    direction = {key: rng.normal(size=x.shape) for key, x in given.items() if x.dtype == float}

    def scalar(results):
        return sum(
            (w * jnp.where(w != 0, x, 0)).sum() for w, x in zip(weights, results, strict=True)
        )

    def moved(step):
        return given | {key: given[key] + step * change for key, change in direction.items()}

    slope = jax.jit(jax.grad(lambda step: scalar(nested(*parts(moved(step))))))(0.0)
    difference = (scalar(loop(moved(1e-5))) - scalar(loop(moved(-1e-5)))) / 2e-5
    np.testing.assert_allclose(slope, difference, 1e-4, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name in COSTLY))
        for name in FUNCTIONS
        if name not in WITHOUT_ARRAYS
    ],
)
def test_vmap_sharding_and_grad_equal_a_loop(name, on_four_devices):
    on_four_devices(check_against_a_loop, name)


@pytest.mark.parametrize("name", ["loo", "predict"])
@pytest.mark.thorough
def test_the_gradient_of_a_vmap_over_any_one_input_is_well_typed(name, rng):
    """A derivative rule goes wrong here if it depends on more than its function does."""
    inputs = jax.tree.map(jnp.asarray, random_inputs(rng, 9, 2))
    plain = jax.jit(lambda inputs: arrays_of(call(name, inputs)))

    def total(inputs, key):
        found = jax.vmap(lambda x: plain(inputs | {key: x}))(jnp.stack([inputs[key]] * 5))
        return sum(x.sum() for x in found)

    for key in inputs_used(name, inputs, ()):
        with jax.enable_checks(True):
            gradient = jax.eval_shape(jax.grad(partial(total, key=key), allow_int=True), inputs)
        assert gradient[key].shape == inputs[key].shape


def check_large_batch(kind):
    X, y = regression(np.random.default_rng(0), 100, 8, (8000,), np.float32)
    X[7001, :, 2] = X[7001, :, 1] + 0.01 * X[7001, :, 2]

    def fit(data, V):
        return blr.update(blr.nig(jnp.zeros(8, "f"), V, -4, 0), *data).mean

    program, arguments = sharded(kind, fit, (X, y), np.float32(1e12))
    program = program.compile()
    assert not re.search("all-reduce|all-gather|all-to-all|collective-", program.as_text())
    for mean in [program(*arguments)] + [fit(*arguments)] * (kind != "manual"):
        assert mean.sharding.shard_shape(mean.shape) == (2000, 8)
        for k in (0, 3999, 7001):
            assert_close(np.asarray(mean)[k], least_squares(X[k], y[k]).mean, 1e-3)


@pytest.mark.parametrize("kind", SHARDINGS)
def test_a_sharded_batch_needs_no_communication(kind, on_four_devices):
    on_four_devices(check_large_batch, kind)
