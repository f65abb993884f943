"""What `run_mcmc` asks of a sampler. It does the batching, retrying and reporting for them all."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxblr.core.batching import Shape, chunk_elements
from jaxblr.core.rows import Rows
from jaxblr.mcmc.chains import Record, Schedule
from jaxblr.mcmc.diagnostics import MIN_ESS
from jaxblr.mcmc.draws import Draws


class Settings(NamedTuple):
    """The arguments of `run_mcmc` that shape the program."""

    num_chains: int
    num_draws: int
    num_warmup: int | None
    thin: int | None
    method: str
    keep_draws: bool
    row_precision: bool
    resumed: bool
    progress: float = 0.0

    @property
    def could_converge(self) -> bool:
        return self.num_chains * self.num_draws >= 4 * MIN_ESS

    @property
    def num_kept(self) -> int:
        """How many draws of each chain are held at once."""
        return self.num_draws if self.keep_draws else min(self.num_draws, 1000)

    @property
    def retries(self) -> bool:
        """Whether a data set that does not converge is run again."""
        return self.method == "auto" and self.could_converge and not self.resumed

    def thinning(self, size: int) -> int:
        return self.thin or (2 * size + 2 if self.method == "random_walk" else 1)

    def warmup(self, default: int) -> int:
        return 0 if self.resumed else default if self.num_warmup is None else self.num_warmup

    def schedule(self, dropped: int, numbers_a_step: int, tunes: bool = False) -> Schedule:
        """A kernel that `tunes` warms up in the first six blocks, so that it is compiled once."""
        block = max(8, min(2048, chunk_elements() // (self.num_chains * numbers_a_step)))
        if tunes:
            block = min(block, max(dropped // 6, 8) if dropped else 50)
        return Schedule(self.num_draws, dropped, block, self.keep_draws, self.progress)


class Pace(NamedTuple):
    """How to run a sampler's `sample`."""

    label: str
    steps: int
    """About how many steps make a draw."""
    in_unison: bool
    """Whether all data sets take equally long, so that even a CPU gains by running many at once."""
    attempts: int
    most_thinning: int
    worst_rhat: float
    """Chains with a larger R-hat are taken to be stuck, and are not run again."""


class Sampler(ABC):
    """A prepared batch, as a pytree. Each method is for one data set, numbered as if it were flat.

    Its state has a `position` with the chains on the last axis, an `extra_thinning` and a `status`.
    """

    pace: ClassVar[Pace]

    @property
    @abstractmethod
    def batch_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def cost(self) -> int:
        """How many numbers a step of one chain works on."""

    @abstractmethod
    def begin(
        self, key: PRNGKeyArray, number: Int[Array, ""], state: Any, settings: Settings
    ) -> Draws:
        """Start or resume, and give any draws that are cheap."""

    def takes(self, state: Any) -> Bool[Array, "..."]:
        """Which data sets need `sample`."""
        return state.status == 0

    def in_turn(self) -> "list[Sampler]":
        """This sampler, and the one that it hands data sets over to if there is one."""
        return [self]

    @abstractmethod
    def sample(
        self, key: PRNGKeyArray, number: Array, attempt: Array, state: Any, settings: Settings
    ) -> Draws:
        """Warm up and run the chains, thinned by `state.extra_thinning` beyond the settings."""

    def holding(self, rows: Rows | None) -> "Sampler":
        """The same with these rows, if it reads any. Between programs it holds no copy of them."""
        return self

    def complain(self) -> None:  # noqa: B027
        """Outside `jit`, raise an error for a mistake that a status would not explain."""


def resume(state: Any, size: int, dtype: jnp.dtype, status: Array) -> Any:
    """An earlier state, for data that have this status and `size` parameters."""
    if (len(state.position), state.position.dtype) != (size, dtype):
        raise ValueError("state comes from a run with other parameters or another dtype")
    return state._replace(status=jnp.where(status != 0, status, state.status))


def report(
    record: Record, p: int, usable: Array, status: Array, state: Any, keep_draws: bool, last: str
) -> Draws:
    """A record of p coefficients, σ² and perhaps the field `last`. NaN unless it is `usable`."""
    values, mean, std, diagnostics, rates = jax.tree.map(
        lambda x: jnp.where(usable, x, jnp.nan), record
    )
    kept: dict[str, Any] = dict.fromkeys(["beta", "sigma2", "df", "row_precision"])
    if keep_draws:
        kept["beta"] = jnp.moveaxis(values[:p], 0, -1)
        kept |= zip(["sigma2", last], values[p:], strict=False)
    return Draws(
        **kept,
        mean=mean,
        std=std,
        **diagnostics._asdict(),
        acceptance_rate=rates[0],
        divergence_rate=rates[1],
        status=status,
        state=state,
    )


def least_ess(draws: Draws) -> Array:
    """The effective draws of each data set's worst quantity, in the bulk or in the tails."""
    return jnp.minimum(draws.ess_bulk, draws.ess_tail).min(-1)
