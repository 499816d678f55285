"""What a solve is given: the static description of a model on a data set, and one subject's arrays."""

import dataclasses
from typing import Any, NamedTuple

from ..data.dataset import Doses
from ..model.parameter import Skeleton
from .covariates import Use
from .way import Way


class Subject(NamedTuple):
    """The arrays of one subject that a solve reads."""

    start: Any
    time: Any
    kind: Any
    doses: Doses | None
    columns: dict[str, Any]
    baseline_factor: Any = None  # on the initial values of `Program.assumed`
    smallest: Any = None  # the least observed value that is judged by its relative error


@dataclasses.dataclass(frozen=True)
class Program:
    """All that decides the compiled code of a solve, and nothing else."""

    skeleton: Skeleton
    states: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: tuple[str, ...]  # the outputs that do not change with time
    reads: tuple[frozenset[int], ...]  # for each output, the states that it is computed from
    uses: tuple[Use, ...]
    targets: tuple[int, ...]  # the state that each compartment label stands for
    has_resets: bool
    linear: bool
    smooth_in_time: bool  # whether the rates depend on t other than piecewise linearly
    lags: frozenset[int]  # the parameters that are a lag as they stand
    inert: frozenset[int]  # states that only accumulate, such as an AUC
    assumed: frozenset[int]  # states that start away from 0, but have no parameter of their own for it
    atol: float
    way: Way

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.states, *self.outputs)
