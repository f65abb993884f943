"""Fit a frame to one mode of a posterior."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxblr.core.floats import einsum, matvec, nonzero
from jaxblr.core.status import Status, first_failure
from jaxblr.linalg.solve import is_singular
from jaxblr.mcmc.frame import Frame, product
from jaxblr.mcmc.modes import Mode
from jaxblr.mcmc.problem import guess
from jaxblr.mcmc.target import LogDensity

_MAX_ROUNDS = 40
# The two offsets of log σ whose curvatures tell the share of the data from that of the prior.
_NUDGE = 0.1


@functools.cache
def _probes(d: int) -> np.ndarray:
    """Normal-looking points with a mean of exactly zero and a covariance of exactly I."""
    half = np.linalg.qr(np.random.default_rng(0).standard_normal((2 * d + 8, d)))[0].T
    return np.sqrt(2 * d + 8) * np.concatenate([half, -half], 1)


def _smoothed_derivatives(target: LogDensity, frame: Frame) -> tuple[Array, ...]:
    """The mean gradient and curvature over the frame, and their rates of change with 1/σ².

    Regressing gradients on points gives a curvature even for a prior with a kink.
    """
    probes = _probes(len(frame.share)).astype(target.dtype)
    m = probes.shape[1]
    nudges = np.array([-_NUDGE, _NUDGE] if frame.has_sigma else [0], target.dtype)
    to_log_sigma = jnp.asarray(np.repeat(nudges, m))
    gradients = jax.grad(lambda along: target.at(frame.assemble(along, to_log_sigma)).sum())(
        np.tile(probes, len(nudges))
    )
    growth = np.expm1(-2 * nudges.astype(float))
    fit = np.linalg.inv(np.vander(growth, increasing=True)) if frame.has_sigma else np.eye(2, 1)
    # Rows: the mean and the slopes at the frame's own σ, then their rates of change.
    weights = np.kron(fit, np.concatenate([np.ones((1, m)), -probes]) / m).astype(target.dtype)
    found = einsum("km,dm->kd", weights, gradients).reshape(2, -1, len(probes))
    return found[0, 0], found[0, 1:], found[1, 0], found[1, 1:]


def _newton(target: LogDensity, frame: Frame, power: Array) -> tuple[Frame, Array, Array]:
    """Refit the conditional given σ. Also gives the size of the change, and of the log volume's."""
    derivatives = _smoothed_derivatives(target, frame)
    finite = jnp.isfinite(sum(part.sum() for part in derivatives))
    # Probes that overflow are too far out, and the frame only shrinks.
    gradient, hessian, drift, share = (jnp.where(finite, part, 0) for part in derivatives)
    curvature, axes = jnp.linalg.eigh(hessian)
    floor = jnp.maximum(1 / 16, 100 * jnp.finfo(target.dtype).eps * curvature[-1])
    step = matvec(axes, matvec(axes.T, gradient) / jnp.maximum(jnp.abs(curvature), floor))
    root = jnp.where(finite, jnp.maximum(curvature, floor) ** (power / 2), 8)

    # The smoothed optimum is not the peak, so the longest step that is nearly the best is taken.
    lengths = np.append(0.5 ** np.arange(15), 0).astype(target.dtype)
    offsets = frame.assemble(step[:, None] * lengths[None], jnp.zeros_like(lengths))
    values = _or_impossible(target.at(offsets))
    good = (values >= values.max() - 1 - len(step) / 4) & (values > -jnp.inf)
    chosen = jnp.argmax(good | (lengths == 0))
    step *= jnp.asarray(lengths)[chosen]

    change, back = axes / root[None], axes.T * root[:, None]
    drift, shares = drift - matvec(share, step), frame.share
    if frame.has_sigma:
        shares, turn = jnp.linalg.eigh(product(change.T, product(share, change)))
        change, back = product(change, turn), product(turn.T, back)
    frame = frame._replace(
        origin=frame.origin + offsets[:, chosen],
        basis=product(frame.basis, change),
        inverse=product(back, frame.inverse),
        share=jnp.clip(shares, 0, 1),
        drift=matvec(change.T, drift),
    )
    moved = jnp.maximum(2 * jnp.abs(jnp.log(root)).max(), jnp.abs(matvec(back, step)).max())
    return frame, moved, -jnp.log(root).sum()


def _or_impossible(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, -jnp.inf)


def off_centre(target: LogDensity, frame: Frame) -> Float[Array, " size"]:
    """Where to take the height of a frame. Its very centre may sit on a spike of the prior."""
    if target.prior.beta.is_log_concave:
        return jnp.zeros_like(frame.origin)
    along = jnp.asarray(0.05 * _probes(len(frame.share))[:, :1], target.dtype)
    return frame.assemble(along, jnp.zeros_like(frame.origin[:1]))[:, 0]


def _marginal(target: LogDensity, frame: Frame, old: Array) -> tuple[Frame, Array, Array]:
    """Refit log σ to its marginal on a grid. Also gives the change's size and the log mass."""
    since = (frame.origin - old + off_centre(target, frame))[:, None]
    if not frame.has_sigma:
        return frame, jnp.zeros_like(frame.shift), _or_impossible(target.at(since))[0]
    x = np.linspace(-4.5, 4.5, 48).astype(target.dtype)
    unit = jnp.minimum(frame.spread, 0.2)
    grid, cell = unit * np.sinh(x), unit * (np.cosh(x) * (x[1] - x[0]))
    mean, precision = frame.conditional(grid)
    values = target.at(since + frame.assemble(mean, grid)) - jnp.log(precision).sum(0) / 2
    values = _or_impossible(values + jnp.log(cell))
    log_mass = jax.nn.logsumexp(values)
    weights = jnp.where(log_mass > -jnp.inf, jnp.exp(values - log_mass), 1 / len(x))
    # Mass on one node says only that the marginal is no wider than its cell.
    new = frame.matching(grid, weights, weights * cell**2 / 12)
    moved = jnp.abs(new.shift / new.spread) + jnp.abs(jnp.log(new.spread / frame.spread))
    return new, moved, log_mass


def refine(target: LogDensity, start: Mode) -> Mode:
    """Refit a frame until it settles."""

    def iterate(carry: tuple[Mode, Array, Array]) -> tuple[Mode, Array, Array]:
        (old, log_volume, _), rounds, _ = carry
        near = target.around(old.origin)
        # Full steps come first. Damped ones then settle what would oscillate.
        power = jnp.where((rounds < 4) | (rounds % 4 == 0), 1, 0.5).astype(target.dtype)
        frame, moved, growth = _newton(near, old, power)
        frame, shifted, log_mass = _marginal(near, frame, old.origin)
        log_volume += growth
        log_mass += log_volume + near.anchor.level
        log_volume -= jnp.log(frame.conditional(frame.shift[None])[1]).sum() / 2
        return Mode(frame.centred(), log_volume, log_mass), rounds + 1, moved + shifted > 0.4

    def unsettled(carry: tuple[Mode, Array, Array]) -> Array:
        return carry[2] & (carry[1] < _MAX_ROUNDS) & (target.status == 0)

    return lax.while_loop(unsettled, iterate, (start, jnp.int32(0), jnp.array(True)))[0]


def first_frame(target: LogDensity) -> Frame:
    """The frame of least squares, for a target that is anchored where it was built."""
    rough, sigma = guess(target.least_squares), jnp.exp(target.anchor.log_sigma)
    d = target.beta_size + (target.prior.df is not None)
    basis, inverse = (k * jnp.eye(d, dtype=target.dtype) for k in (0.25, 4.0))
    if target.prior.beta.transform is None:
        p = target.beta_size
        basis = basis.at[:p, :p].set(rough.basis * sigma)
        inverse = inverse.at[:p, :p].set(rough.inverse / sigma)
    zero, zeros = jnp.zeros_like(sigma), jnp.zeros(d, target.dtype)
    spread = lax.rsqrt(2 * jnp.maximum(target.least_squares.count - d, 1))
    return Frame(target.initial_position, basis, inverse, zeros, zeros, zero, spread, zero)


def judge(target: LogDensity, mode: Mode) -> Int[Array, ""]:
    """Whether the posterior exists, and whether the floating type can hold it."""
    frame, squares, eps = mode.frame, target.least_squares, jnp.finfo(target.dtype).eps
    point = target.point(jnp.stack([frame.origin, target.initial_position], 1))
    log_priors = target.log_prior(point)
    spread = jnp.linalg.norm(frame.basis, axis=1)[: target.beta_size]
    lost = unbounded = jnp.zeros((), bool)
    if target.prior.beta.transform is None:
        spread *= jnp.exp(target.beta_walls.forward(frame.origin[: target.beta_size])[1])
        reach = spread * jnp.exp(-point.log_sigma[0])
        # Rounding in the triangle is information that the data do not have, if the prior has less.
        norms = jnp.linalg.norm(squares.factor, axis=0)
        centred = jnp.linalg.norm(squares.factor[1:], axis=0)
        lost = is_singular((norms * reach).max()) | ((centred * reach).max() * eps > 1 / 100)
        unbounded = ~((nonzero(norms) * reach).max() < 1e14)
    coarse = (spread < eps * jnp.abs(point.beta[: len(spread), 0])).any()
    coarse |= jnp.abs(log_priors[0]) * eps > 0.25
    deficient = guess(squares).deficient | (squares.count <= len(squares.target) + 1)
    return first_failure(
        (target.status != 0, target.status),
        (~jnp.isfinite(log_priors[1]) & ~jnp.isfinite(mode.log_mass), Status.BAD_PRIOR),
        (deficient & (lost | unbounded), Status.IMPROPER),
        (lost | coarse, Status.IMPRECISE),
    )
