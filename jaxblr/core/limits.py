"""The sizes of an MCMC run that are refused before anything is compiled."""

import operator
from typing import Any

from jaxblr.core.memory import device_memory

MAX_CHAINS = 100_000
MAX_DRAWS = 500_000_000
MAX_THIN = 10_000
# The numbers in one data set's draws, in its chains' matrices, and in the steps of one draw.
_MAX_KEPT, _MAX_FACTORS, _MAX_STEPS = 10**8, 10**8, 10**7
# The diagnostics hold several series for each quantity, and their Fourier transforms.
_BYTES_A_NUMBER = 200


class TooLargeError(ValueError):
    """A run is past one of these limits."""


def check_count(name: str, value: Any, least: int, most: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, and static under jit, not {value!r}") from None
    if not least <= count <= most:
        raise ValueError(f"{name} must be at least {least} and at most {most:,}, not {count:,}")
    return count


def check_run(chains: int, draws: int, thin: int, quantities: int, factor: int) -> None:
    """For one data set. Each chain keeps `draws`, and may hold a matrix of `factor` numbers."""
    most_kept = int(min(_MAX_KEPT, device_memory() / _BYTES_A_NUMBER))
    for what, numbers, limit, remedy in (
        (f"draws × {quantities} quantities", draws * quantities, most_kept, "chains or draws"),
        (f"thin × {quantities} quantities", thin * quantities, _MAX_STEPS, "chains or steps"),
        (f"a matrix of {factor:,} numbers", factor, _MAX_FACTORS, "chains or columns"),
    ):
        if chains * numbers > limit:
            raise TooLargeError(
                f"The run is too large: chains × {what} is {chains * numbers:,}, and the limit "
                f"is {limit:,}. Take fewer {remedy}."
            )
