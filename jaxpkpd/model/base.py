"""The class that every model derives from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array

from .parameter import Parameterised

State = Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Dosing:
    """What a compartment does to the doses given into it.

    Args:
        lag: The time from a dose record to the dose's arrival.
        bioavailability: The fraction of the amount that arrives.
        duration, rate: Used by records with `RATE` −2 and −1.
        release: The duration of zero-order absorption, for records that would otherwise be a bolus.
    """

    lag: Any = None
    bioavailability: Any = None
    duration: Any = None
    rate: Any = None
    release: Any = None


class Covariates:
    """The data's columns at the present moment: `covariates["WT"]`, or `covariates["sex"] == "male"`.

    `linear`, `previous` and `next` say how a column runs between the records that have a value.
    """

    def __init__(self, look_up: Callable[[str, str | None], Any]) -> None:
        self.look_up = look_up  # (column, rule) -> value

    def __getitem__(self, name: str) -> Any:
        return self.look_up(name, None)

    def linear(self, name: str) -> Any:
        return self.look_up(name, "linear")

    def previous(self, name: str) -> Any:
        return self.look_up(name, "previous")

    def next(self, name: str) -> Any:
        return self.look_up(name, "next")


class Model(Parameterised):
    """A PK/PD model for one subject: an Equinox module whose array fields are its parameters.

    States are named scalars. Compartments are numbered from 1 in the order of `initial`. Override what applies;
    a model may have no states. A comparison with `t` in `rates` becomes an event by itself.
    """

    def initial(self, covariates: Covariates) -> Mapping[str, Any]:
        """Each state's value at the start, and after a reset."""
        return {}

    def rates(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        """Each state's derivative by time, without the infusions."""
        return {}

    def outputs(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        """Named quantities to report or observe, beside the states."""
        return {}

    def dosing(self, t: Array, covariates: Covariates) -> Mapping[str, Dosing]:
        """Lags, bioavailabilities and modelled infusions by compartment, for a dose record at time `t`."""
        return {}

    def breakpoints(self, covariates: Covariates) -> Sequence[Any]:
        """Times at which `rates` jumps in a way that no plain comparison with `t` shows."""
        return ()
