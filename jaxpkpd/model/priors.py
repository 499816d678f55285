"""Priors that a parameter can be given. Each is cut off at the parameter's bounds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import as_float, is_traced
from ..errors import ModelError


def require_positive(what: str, value: Any) -> None:
    if not is_traced(value) and not np.all((np.asarray(value) > 0) & np.isfinite(value)):
        raise ModelError(f"{what} must be a number above 0, not {value}")


@dataclasses.dataclass(frozen=True)
class Prior:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in ("mean", "centre", "lower", "upper"):
                require_positive(f"the {name} of a {type(self).__name__}", value)
            elif not is_traced(value) and not np.all(np.isfinite(value)):
                raise ModelError(f"the {name} of a {type(self).__name__} must be a finite number, not {value}")

    def support(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def numbers(self) -> list[Any]:
        return jax.tree.leaves(list(vars(self).values()))


@dataclasses.dataclass(frozen=True)
class NormalPrior(Prior):
    """The parameter is normal."""

    mean: Any
    sd: Any


@dataclasses.dataclass(frozen=True)
class StudentTPrior(Prior):
    """The parameter has heavy tails. With `df` 1 it is Cauchy, and half-Cauchy if it is positive and `centre` is 0."""

    centre: Any
    scale: Any
    df: Any = 1.0


@dataclasses.dataclass(frozen=True)
class LogNormalPrior(Prior):
    """The parameter's logarithm is normal around log(median). As with `omega`, the MAP is the mode on that scale."""

    median: Any
    sd: Any

    def support(self) -> tuple[float, float]:
        return 0.0, np.inf


@dataclasses.dataclass(frozen=True)
class GammaPrior(Prior):
    """The density is proportional to θ^(shape − 1) exp(−rate × θ)."""

    shape: Any
    rate: Any

    def support(self) -> tuple[float, float]:
        return 0.0, np.inf


@dataclasses.dataclass(frozen=True)
class PrecisionPrior(Prior):
    """For an SD: 1/SD² is Gamma. A sampler can then draw an error's only SD by a Gibbs step."""

    shape: Any
    rate: Any

    def support(self) -> tuple[float, float]:
        return 0.0, np.inf


@dataclasses.dataclass(frozen=True)
class BetaPrior(Prior):
    """The density is proportional to θ^(a − 1) (1 − θ)^(b − 1)."""

    a: Any
    b: Any

    def support(self) -> tuple[float, float]:
        return 0.0, 1.0


@dataclasses.dataclass(frozen=True)
class UniformPrior(Prior):
    """All values between two closed bounds are equally likely."""

    lower: float
    upper: float

    def support(self) -> tuple[float, float]:
        return self.lower, self.upper


@dataclasses.dataclass(frozen=True, eq=False)
class JointNormalPrior(Prior):
    """Several parameters are normal together, or with `log` their logarithms are. Give it to each as its `prior`.

    Args:
        centre: Their means by name, or with `log` their medians.
        covariance: In the order of `centre`.
    """

    centre: Mapping[str, Any]
    covariance: Any
    log: bool = False

    def __post_init__(self) -> None:
        for value in self.centre.values():
            (LogNormalPrior if self.log else NormalPrior)(value, 1.0)
        if is_traced(self.covariance):
            return
        try:
            matrix = as_float(self.covariance).reshape(len(self.centre), len(self.centre))
            usable = np.allclose(matrix, matrix.T, atol=0) and np.linalg.eigvalsh(matrix).min() > 0
        except ValueError:
            usable = False
        if not usable:
            raise ModelError(
                "a joint prior's covariance must be symmetric and positive definite, with a row for each name"
            )

    def support(self) -> tuple[float, float]:
        return 0.0 if self.log else -np.inf, np.inf
