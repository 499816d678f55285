"""Priors that a parameter can be given."""

import dataclasses
from typing import Any

import numpy as np

from ..arrays import is_traced
from ..errors import ModelError


@dataclasses.dataclass(frozen=True)
class NormalPrior:
    """The parameter is normal with this mean and SD, cut off at its bounds."""

    mean: Any
    sd: Any

    def __post_init__(self) -> None:
        require_positive("a normal prior's sd", self.sd)
        if not is_traced(self.mean) and not np.all(np.isfinite(self.mean)):
            raise ModelError(f"a normal prior's mean must be a finite number, not {self.mean}")


@dataclasses.dataclass(frozen=True)
class LogNormalPrior:
    """The parameter's logarithm is normal around log(median), with this SD. The MAP is the mode on that scale."""

    median: Any
    sd: Any

    def __post_init__(self) -> None:
        require_positive("a log-normal prior's median", self.median)
        require_positive("a log-normal prior's sd", self.sd)


Prior = NormalPrior | LogNormalPrior


def require_positive(what: str, value: Any) -> None:
    if not is_traced(value) and not np.all((np.asarray(value) > 0) & np.isfinite(value)):
        raise ModelError(f"{what} must be a number above 0, not {value}")
