"""What every way of sampling is given, and what it gives back."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..batch.nested import map_chunks
from ..errors import InputError, suggest
from ..mcmc.diagnostics import mixing
from ..mcmc.frame import Frame
from ..mcmc.kernels import KERNELS
from ..mcmc.moves import Modes, Precisions
from ..mcmc.walls import Walls

APPROXIMATIONS = ("laplace", "variational", "smc")
MOST_NUMBERS = 2**29  # in all draws together: 4 GB


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to sample. See `sample`."""

    sampler: str = "hmc"
    chains: int = 4
    draws: int | None = None
    warmup: int = 200
    ess: float = 1000
    max_iterations: int = 16_000
    gibbs: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sampler not in (known := (*KERNELS, *APPROXIMATIONS)):
            raise InputError(f'there is no sampler "{self.sampler}"{suggest(self.sampler, known)}')
        if not (isinstance(self.ess, int | float) and 0 <= self.ess <= 1e6):
            raise InputError(f"ess must be a number from 0 to 1,000,000, not {self.ess!r}")
        if self.draws is None and isinstance(self.chains, int) and self.chains > 0:
            object.__setattr__(self, "draws", 100 * max(2, int(np.ceil(max(self.ess, 1000) / self.chains / 50))))
        ranges = {"chains": (1, 1024), "draws": (100, 10**7), "warmup": (0, 10**7), "max_iterations": (1, 10**9)}
        for name, (low, high) in (ranges | {"seed": (0, 2**63 - 1)}).items():
            if not (isinstance(value := getattr(self, name), int | np.integer) and low <= value <= high):
                raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")

    def shape(self, groups: int, size: int) -> tuple[int, int, int, int]:
        """Of the draws."""
        shape = groups, self.chains, int(self.draws or 0), size
        if np.prod(shape, dtype=float) > MOST_NUMBERS:
            raise InputError(
                f"the draws would be more than {MOST_NUMBERS:,} numbers; keep fewer draws, or take fewer subjects"
            )
        return shape


class Start(NamedTuple):
    """What the search for modes has found, with groups on the first axis."""

    frame: Frame  # the normal approximation at the best mode
    value: Any  # the log-density there
    modes: Modes | None = None  # if some unit has several
    precisions: Precisions | None = None
    others: Any = None  # (groups, optima, size): where chains start, if the modes of a whole group are several
    walls: Walls | None = None  # if the density drops to 0 at any bounds: those of each subject that are linear
    prior: Frame | None = None  # a normal approximation of the prior, for SMC to start from


class Draws(NamedTuple):
    """With groups on the first axis. A figure that a way of sampling does not have is NaN."""

    position: Any  # (groups, chains, draws, size)
    log_density: Any  # (groups, chains, draws)
    divergent: Any  # the same
    values: Any  # (groups, chains, draws, quantities): what `Watch` makes of the positions
    mixing: Any  # (groups, quantities, 3): bulk ESS, tail ESS and R-hat
    status: Any
    stalled: Any  # whether a stiff solver may do better
    figures: dict[str, Any]  # by the names of `FIGURES`


FIGURES = (
    *("iterations", "thinning", "acceptance", "step_size", "evaluations", "divergences", "failed_solves"),
    *("pareto_k", "efficiency", "log_evidence"),
)
Watch = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (positions, their groups) -> the quantities of interest


def figures_of(groups: int, **known: Any) -> dict[str, np.ndarray]:
    return {name: np.full(groups, known.get(name, np.nan), float) for name in FIGURES}


def mixing_of(values: np.ndarray, cores: int | None) -> np.ndarray:
    """NaN for a quantity that never varies."""
    groups, chains, draws, count = values.shape
    series = np.moveaxis(values, 3, 1).reshape(-1, chains, draws)
    found, varies = np.full((len(series), 3), np.nan), np.flatnonzero((series != series[:, :1, :1]).any(axis=(1, 2)))
    if len(varies):
        found[varies] = map_chunks(mixing, series[varies], cores=cores, lanes=2)
    return found.reshape(groups, count, 3)
