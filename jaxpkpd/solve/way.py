"""What the event loop asks of a way to advance."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..tracing import Across, Field, any_lane, flow


class Control(NamedTuple):
    """A stepper's memory from one interval to the next."""

    status: Array
    steps_left: Array
    step: Array
    atol: Array


class Motion(NamedTuple):
    """Where a solution has got to."""

    t: Array
    y: list[Array]
    control: Control
    cache: Any  # the way's own


@dataclasses.dataclass(frozen=True)
class Way:
    """A way that takes steps, and gets its derivatives from the sensitivity equations (see `tracing.flow`).

    A subject may take `max_steps` steps without an event, and each event gives back up to `steps_per_event`.
    """

    name: ClassVar[str]
    rtol: float
    max_steps: int
    steps_per_event: int

    @property
    def precision(self) -> float:
        """The relative error to expect in a prediction."""
        return self.rtol

    @property
    def has_adjoint(self) -> bool:
        """Whether JAX differentiates the solve itself."""
        return False

    def forward(self) -> "Way":
        """This way, with forward sensitivities."""
        return self

    def reporting(self, states: Collection[int]) -> "Way":
        """This way, for a solve whose results include these states."""
        return self

    def empty_cache(self, field: Field, t: Array, y: list[Array]) -> Any:
        return ()

    def advance(self, field: Field, motion: Motion, until: Array) -> Motion:
        y, control = flow(self.integrate, field, motion.t, until, motion.y, motion.control)
        return Motion(until, y, control, ())

    def integrate(
        self,
        field: Field,
        t0: Array,
        t1: Array,
        y: list[Array],
        control: Control,
        owners: tuple[int, ...],
        across: Across | None,
    ) -> tuple[list[Array], Control]:
        raise NotImplementedError

    def refill(self, control: Control, wanted: Array) -> Control:
        topped_up = jnp.minimum(control.steps_left + self.steps_per_event, self.max_steps)
        return control._replace(steps_left=jnp.where(wanted, topped_up, control.steps_left))

    def loop(self, going: Callable[[Any], Any], body: Callable[[Any], Any], start: Any) -> Any:
        """A `while` loop that this way's derivatives can pass through."""
        return jax.lax.while_loop(going, body, start)

    def if_needed(self, needed: Array, work: Callable[[Any], Any], value: Any) -> Any:
        """`work(value)`, skipped if no subject of the batch needs it. It must do nothing to those that do not."""
        return jax.lax.cond(any_lane(needed), work, lambda value: value, value)
