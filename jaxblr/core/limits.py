"""The sizes of an MCMC run that are refused before anything is compiled."""

import operator
from typing import Any

from jaxblr.core.memory import device_memory

MAX_CHAINS = 100_000
MAX_DRAWS = 500_000_000
MAX_THIN = 10_000
# The numbers in the draws of one data set, and in the steps that make one draw of all its chains.
MAX_KEPT, MAX_AT_ONCE = 10**8, 10**7
# The diagnostics hold several series for each quantity, and their Fourier transforms.
_BYTES_A_NUMBER = 150


def check_count(name: str, value: Any, least: int, most: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, and static under jit, not {value!r}") from None
    if not least <= count <= most:
        raise ValueError(f"{name} must be at least {least} and at most {most:,}, not {count:,}")
    return count


def most_kept() -> int:
    """How many numbers the draws of one data set may hold on this machine."""
    return int(min(MAX_KEPT, device_memory() / _BYTES_A_NUMBER))


def check_kept(chains: int, draws: int, quantities: int) -> None:
    if chains * draws * quantities > 10**6 and chains * draws * quantities > most_kept():
        raise ValueError(
            f"num_chains × num_draws × {quantities} quantities is {chains * draws * quantities:,} "
            f"numbers, and the limit is {most_kept():,}. Take fewer draws, or thin them."
        )


def check_steps(chains: int, thin: int, quantities: int) -> None:
    if chains * thin * quantities > MAX_AT_ONCE:
        raise ValueError(
            f"num_chains × thin × {quantities} quantities is {chains * thin * quantities:,}, and "
            f"the limit is {MAX_AT_ONCE:,}. Run fewer chains, or thin them less."
        )
