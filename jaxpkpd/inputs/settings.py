"""What a user can say about an unknown input."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, suggest

PARAMETRIC = ("exponentials", "inverse-gaussians")
BASES = ("spline", "steps", "karhunen-loeve", *PARAMETRIC)
DERIVATIVES = {"first-derivative": 1, "second-derivative": 2}
KERNELS: dict[str, Callable[[Any], Any]] = {  # of the distance, in units of `length`
    "exponential": lambda r: np.exp(-r),
    "matern": lambda r: (1 + np.sqrt(3) * r) * np.exp(-np.sqrt(3) * r),
    "squared-exponential": lambda r: np.exp(-r * r / 2),
}
PRIORS = (*DERIVATIVES, "entropy", *KERNELS, "none")
RULES = ("sampled", "marginal", "discrepancy", "cross-validation", "generalised-cross-validation", "l-curve")
MOST_COEFFICIENTS = 400


@dataclasses.dataclass(frozen=True, kw_only=True)
class Input:
    """An unknown function of time, which the model reads by its name as it would a column.

    Args:
        compartment: A state that it flows into, for a model that does not read it, such as one from the library.
        dose: A number or a column. The input's total, divided by it, is reported as its bioavailability.
        where: A condition on the columns that picks the subjects or periods that have the input. In others it is 0.
        span: The times between which it is not 0. By default from a period's start to its last observation.
        basis: `"spline"`, `"steps"` (piecewise constant) or `"karhunen-loeve"`; or a sum of `"exponentials"` or of
            `"inverse-gaussians"`, which takes no prior, scale or weight.
        size: The number of equal intervals, of Karhunen-Loève terms (20), or of terms in the sum (2).
        breakpoints: Of a spline or steps. Without these or `size`, they are the times of the measurements.
        degree: Of a spline, from 1 to 3.
        prior: `"first-derivative"`, `"second-derivative"`, `"entropy"` or `"none"`. Or a Gaussian process, by its
            kernel: `"exponential"`, `"matern"` or `"squared-exponential"` with a `length`, or a function k(s, t).
        scale: `"log"` puts the basis and the prior on log u, so u is positive; `"linear"` puts them on u.
        weight: λ, where minus the log prior is λ/2 ∫ (derivative)² dt, or the covariance is kernel / λ. Or how to
            choose it: `"sampled"`, `"marginal"`, `"discrepancy"`, `"cross-validation"`,
            `"generalised-cross-validation"` or `"l-curve"`.
        weight_prior: The shape and rate of a sampled weight's Gamma prior, in units where the span and u are about 1.
        shared_weight: Whether all subjects have one weight, in those units.
        lower, upper: Bounds on u.
        start: A typical value of u, to start from. By default the best constant is searched for.
    """

    compartment: str | None = None
    dose: float | str | None = None
    where: str | None = None
    span: Sequence[float] | None = None
    basis: str = "spline"
    size: int | None = None
    breakpoints: Sequence[float] | None = None
    degree: int = 3
    prior: str | Callable[[Any, Any], Any] = "first-derivative"
    length: float | None = None
    scale: str = "log"
    weight: float | str = "sampled"
    weight_prior: Sequence[float] = (0.001, 0.001)
    shared_weight: bool = False
    lower: float | None = None
    upper: float | None = None
    start: float | None = None

    def __post_init__(self) -> None:
        choices: dict[str, Any] = {"basis": BASES, "prior": PRIORS, "scale": ("log", "linear"), "weight": RULES}
        for name, allowed in choices.items():
            value = getattr(self, name)
            given_otherwise = (name == "prior" and callable(value)) or (name == "weight" and _is_positive(value))
            if not given_otherwise and value not in allowed:
                raise InputError(f'there is no {name} "{value}"{suggest(value, allowed)}')
        for name in ("span", "breakpoints", "weight_prior"):
            if (given := getattr(self, name)) is not None:
                if np.ndim(given) != 1 or not all(
                    isinstance(it, numbers.Real) and np.isfinite(float(it)) for it in given
                ):
                    raise InputError(f"{name} must be a list of numbers, not {given!r}")
                object.__setattr__(self, name, tuple(map(float, given)))
        for problem, found in self._problems().items():
            if found:
                raise InputError(problem)

    def _problems(self) -> dict[str, Any]:
        smooth, sized = self.basis != "steps" and self.degree, self.size is not None
        lower, upper = self.bounds
        return {
            f"size must be a whole number from 1 to {MOST_COEFFICIENTS}": (
                sized and not (isinstance(self.size, int) and 1 <= self.size <= MOST_COEFFICIENTS)
            ),
            f"there can be at most {MOST_COEFFICIENTS} breakpoints": len(self.breakpoints or ()) > MOST_COEFFICIENTS,
            "breakpoints go with a spline or steps, and without size": (
                self.breakpoints is not None and (sized or self.basis not in ("spline", "steps"))
            ),
            'degree must be 1, 2 or 3; for 0, use the basis "steps"': self.degree not in (1, 2, 3),
            'a spline of degree 1 has no second derivative; use the prior "first-derivative"': self.prior
            == "second-derivative"
            and smooth == 1,
            "a Karhunen-Loève basis comes from a derivative or a kernel as its prior": (
                self.basis == "karhunen-loeve" and self.prior in ("entropy", "none")
            ),
            "a kernel by name needs a length above 0, and no other prior takes one": (
                not _is_positive(self.length) if self.prior in KERNELS else self.length is not None
            ),
            "span must be two times, the earlier first": self.span
            and (len(self.span) != 2 or self.span[0] >= self.span[1]),
            "weight_prior must be a shape and a rate above 0": len(self.weight_prior) != 2
            or min(self.weight_prior) <= 0,
            'a shared weight must be "sampled" or "marginal"': self.shared_weight and self.weight not in RULES[:2],
            "dose must be a column, or a number above 0": not (
                isinstance(self.dose, str | None) or _is_positive(self.dose)
            ),
            "start must be above 0": self.start is not None and not _is_positive(self.start),
            "lower must be below upper": not lower < upper,
            'a positive input cannot stay under 0; use scale = "linear"': self.is_positive and upper <= 0,
        }

    @property
    def bounds(self) -> tuple[float, float]:
        return -np.inf if self.lower is None else self.lower, np.inf if self.upper is None else self.upper

    @property
    def is_log(self) -> bool:
        return self.scale == "log" and self.basis not in PARAMETRIC

    @property
    def is_positive(self) -> bool:
        return self.scale == "log" or self.basis in PARAMETRIC

    @property
    def has_weight(self) -> bool:
        return self.prior != "none" and self.basis not in PARAMETRIC


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < np.inf


def check_inputs(inputs: Mapping[str, Input]) -> Mapping[str, Input]:
    if not isinstance(inputs, Mapping) or not inputs or not all(isinstance(it, Input) for it in inputs.values()):
        raise InputError('inputs must give an Input for each unknown function, as {"u": Input()}')
    return inputs
