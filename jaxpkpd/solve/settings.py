"""What a user can say about how the equations are solved."""

import dataclasses
import numbers

import diffrax

from ..errors import InputError, suggest

WAYS = ("auto", "exact", "fused", "stiff", "diffrax")


@dataclasses.dataclass(frozen=True)
class Solver:
    """How to advance between events.

    Args:
        way: `"exact"` for linear models, `"fused"` for small ones, `"stiff"` for small stiff ones, `"diffrax"`
            for any. `"auto"` chooses, and moves subjects that turn out stiff to an implicit solver.
        rtol, atol: The error allowed in one step, for the states and their derivatives. `atol` shrinks in
            proportion for a subject whose smallest dose or initial value is below 1, and so that the
            smallest value with a log-normal or purely proportional error is resolved.
        max_steps: The most steps between two records or doses.
        method: A diffrax solver, such as `diffrax.Kvaerno5()`.
        adjoint: A diffrax adjoint, in place of forward sensitivities.
    """

    way: str = "auto"
    _: dataclasses.KW_ONLY
    rtol: float = 1e-7
    atol: float = 1e-8
    max_steps: int = 100_000
    method: diffrax.AbstractSolver | None = None
    adjoint: diffrax.AbstractAdjoint | None = None

    def __post_init__(self) -> None:
        if self.way not in WAYS:
            raise InputError(f'there is no way "{self.way}"{suggest(self.way, WAYS)}')
        for name, low, high in (("rtol", 1e-15, 0.1), ("atol", 1e-300, 1e300), ("max_steps", 1, 1e9)):
            if not isinstance(value := getattr(self, name), numbers.Real) or not low <= float(value) <= high:
                raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        if not isinstance(self.method, diffrax.AbstractSolver | None):
            raise InputError(f"method must be a diffrax solver, such as diffrax.Kvaerno5(), not {self.method!r}")
        if not isinstance(self.adjoint, diffrax.AbstractAdjoint | None):
            raise InputError(
                f"adjoint must be a diffrax adjoint, such as diffrax.DirectAdjoint(), not {self.adjoint!r}"
            )
        if (self.method or self.adjoint) and self.way not in ("auto", "diffrax"):
            raise InputError(f'a diffrax method or adjoint does not go with the way "{self.way}"')
