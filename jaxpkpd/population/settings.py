"""The options of a population fit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, listed, suggest
from ..individual.problem import MAX_STARTS
from ..model.priors import Prior, require_positive
from ..solve.settings import Solver

METHODS = ("focei", "foce", "fo", "laplace", "saem")
STRUCTURE = ("correlated", "occasion", "omega_occasion", "correlated_occasion")  # what a simulation needs too
HIERARCHY = (*STRUCTURE, "fixed", "starts", "priors")  # what hierarchical Bayes takes
INFORMATION = ("sandwich", "observed", "expected", "none")
_WHOLE = {"max_iterations": (0, 10**6), "starts": (1, MAX_STARTS), "chains": (2, 1000), "seed": (0, 2**63 - 1)}


@dataclasses.dataclass(frozen=True)
class Settings:
    """See `fit_population`."""

    method: str = "focei"
    interaction: bool | None = None
    correlated: Any = ()
    occasion: str | None = None
    omega_occasion: Mapping[str, float] | None = None
    correlated_occasion: Any = ()
    fixed: Sequence[str] = ()
    priors: Mapping[str, Prior] | None = None
    information: str = "sandwich"
    starts: int | None = None
    max_iterations: int | None = None
    tolerance: float | None = None
    chains: int | None = None
    seed: int = 0
    solver: Solver | None = None
    cores: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name, allowed in (("method", METHODS), ("information", INFORMATION)):
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f'there is no {name} "{value}" for a population fit{suggest(value, allowed)}')
        for name, (least, most) in _WHOLE.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
        if self.tolerance is not None and not (isinstance(self.tolerance, int | float) and self.tolerance > 0):
            raise InputError(f"tolerance must be a number above 0, not {self.tolerance!r}")
        if self.method != "laplace" and self.interaction not in (None, self.interacts):
            raise InputError(
                f'the method "{self.method}" is {"with" if self.interacts else "without"} interaction; '
                'only "laplace" can be either, and "foce" is "focei" without it'
            )
        if isinstance(self.fixed, str):
            object.__setattr__(self, "fixed", [self.fixed])
        if not isinstance(self.priors or {}, Mapping) or not all(
            isinstance(it, Prior) for it in (self.priors or {}).values()
        ):
            raise InputError('priors must give a prior by name, as {"omega(CL)": LogNormalPrior(0.3, 0.5)}')
        self._check_occasions()

    def _check_occasions(self) -> None:
        if not isinstance(self.omega_occasion or {}, Mapping) or not isinstance(self.occasion or "", str):
            raise InputError('occasions are given as occasion="OCC", omega_occasion={"CL": 0.2}')
        for name, sd in (self.omega_occasion or {}).items():
            if not isinstance(sd, int | float):
                raise InputError(f"omega_occasion of {name} must be a number above 0, not {sd!r}")
            require_positive(f"omega_occasion of {name}", sd)
        if self.occasion and not self.omega_occasion:
            raise InputError(f'nothing varies between the occasions in "{self.occasion}"; give omega_occasion')

    def require_occasion(self) -> None:
        """New subjects can do without the column, and then have one occasion each. A fit cannot."""
        if self.omega_occasion and not self.occasion:
            raise InputError(f"to vary {listed(self.omega_occasion)} between occasions, name their column as occasion")

    @property
    def interacts(self) -> bool:
        """Whether the error's size follows the subject's own prediction, rather than the typical subject's."""
        return self.interaction is not False if self.method == "laplace" else self.method not in ("foce", "fo")

    @property
    def estimates(self) -> bool:
        return self.max_iterations != 0

    @property
    def title(self) -> str:
        if self.method != "laplace":
            return self.method.upper()
        return f"Laplace {'with' if self.interacts else 'without'} interaction"
