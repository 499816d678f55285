"""A solve whose derivatives are taken record by record, for a model with some values that hold for one record only.

An input with a hundred coefficients would need a hundred sensitivities. But between two records it is a polynomial
with four, so each step needs only the derivatives by its own start, by those four and by the model's parameters.
The chain rule then gives the rest, forwards or backwards, without touching the equations again.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import total
from ..tracing import hoisted, jacobian
from .events import EventLoop, Place
from .program import Program, Subject


class Steps(NamedTuple):
    """Lists have an entry for each state, then for each reported name. Arrays run along the records."""

    initial: list[Array]  # the states before the first record
    values: list[Array]  # the states after each record's dose, and what is reported before it
    initial_slopes: Any  # by the parameters
    slopes: Any  # by the states after the record before, by the parameters, and by the record's own values
    status: Array

    def reported(self) -> list[Array]:
        return self.values[len(self.initial) :]

    def forwards(self, parameters: Array, own: Array, gaps: Sequence[Array] | None = None) -> list[Array]:
        """The (records, directions) changes of `values`, for changes of the parameters and of the records' own values.

        `gaps` are further changes of the states, (records, directions), between each record and the one before.
        """
        states = len(self.initial)

        def step(changes: list[Array], record: Any) -> tuple[list[Array], list[Array]]:
            slopes, own, gaps = record
            changes = changes if gaps is None else [a + b for a, b in zip(changes, gaps)]
            found = [total(slope[j] * it for j, it in enumerate([*changes, *parameters, *own])) for slope in slopes]
            return found[:states], found

        first = [
            total([jnp.zeros(own.shape[2]), *(a * b for a, b in zip(it, parameters))]) for it in self.initial_slopes
        ]
        return lax.scan(step, first, (self.slopes, own, gaps))[1]

    def backwards(self, weights: Sequence[Array]) -> tuple[Array, Array]:
        """The gradient of Σ weights × reported, by the parameters and by the records' own values."""
        states, count = len(self.initial), self.initial_slopes.shape[1]

        def step(carry: tuple[Array, Array], record: Any) -> Any:
            pulled = total(weight * slope for weight, slope in zip([*carry[0], *record[1]], record[0]))
            return (pulled[:states], carry[1] + pulled[states : states + count]), pulled[states + count :]

        start = jnp.zeros(states), jnp.zeros(count)
        (costate, gradient), own = lax.scan(step, start, (self.slopes, list(weights)), reverse=True)
        return total([gradient, *(a * b for a, b in zip(costate, self.initial_slopes))]), own


@dataclasses.dataclass(frozen=True)
class Stepwise:
    program: Program
    names: tuple[str, ...]  # to report
    estimated: tuple[int, ...]  # positions of the parameters among the model's values
    own: tuple[int, ...]  # of the values that each record has for itself, and that have derivatives
    given: tuple[int, ...]  # and of those that have none

    def __call__(
        self,
        values: Sequence[Any],
        subject: Subject,
        own: Array,
        given: Array,
        amount: Array,
        sizes: tuple[Array, Array] | None = None,
        starts: Sequence[Array] | None = None,
        slope_tolerance: float = 0.0,
    ) -> Steps:
        """`own` and `given` are (records, values), and `amount` is about how much the input brings.

        With `sizes`, natural changes of the parameters and of the own values, there are derivatives. With `starts`,
        each record but the first is reached from those states, instead of from where the record before left them.
        The derivatives are held to the way's tolerance, or to `slope_tolerance` if that is looser.
        """
        states, estimates = len(self.program.states), [values[i] for i in self.estimated]

        def loop_at(estimates: Sequence[Array], own: Sequence[Any] = (), given: Sequence[Any] = ()) -> EventLoop:
            new = dict(zip(self.estimated, estimates)) | dict(zip(self.own, own)) | dict(zip(self.given, given))
            return EventLoop(self.program, [new.get(i, it) for i, it in enumerate(values)], subject, self.names)

        def with_states(place: Place, y: Sequence[Array]) -> Place:
            return place._replace(motion=place.motion._replace(y=list(y)))

        def step(place: Place, row: Any) -> tuple[Place, Any]:
            record, own, given, start = row
            y = place.motion.y if start is None else start

            def visit(moved: list[Array]) -> tuple[list[Array], Place]:
                loop = loop_at(moved[states : states + len(estimates)], moved[states + len(estimates) :], list(given))
                after, reported = loop.visit(with_states(place, moved[:states]), record)
                return [*after.motion.y, *reported], after

            if sizes is None:
                found, after = visit([*y, *estimates, *own])
                return after, (found, None)
            size = jnp.concatenate([*((abs(it) + place.motion.control.atol)[None] for it in y), *sizes])
            size *= min(1.0, self.program.way.rtol / (slope_tolerance or 1e-300))  # smaller changes are judged less
            (found, after), (slopes, _) = jacobian(visit, [*y, *estimates, *own], size)
            return after, (found, [jnp.zeros(len(size)) if it is None else it / size for it in slopes])

        loop = loop_at(estimates)
        place = loop.first_place()
        control = place.motion.control._replace(atol=jnp.minimum(place.motion.control.atol, self.program.atol * amount))
        place = jax.tree.map(jnp.asarray, place._replace(motion=place.motion._replace(control=control)))
        if starts is not None:
            starts = [jnp.concatenate([first[None], later]) for first, later in zip(place.motion.y, starts)]
        rows = (subject.time, subject.kind, loop.dynamics.rows), own, given, starts
        end, (found, slopes) = lax.scan(hoisted(step, place, jax.tree.map(lambda it: it[0], rows)), place, rows)

        first = None
        if sizes is not None:
            none = np.zeros(len(sizes[0]))
            moved = (
                jacobian(lambda it: loop_at(it).first_place().motion.y, estimates, jnp.ones(len(none)))[1]
                if estimates
                else []
            )
            first = jnp.asarray([none if it is None else it for it in moved or [None] * states]).reshape(
                states, len(none)
            )
        return Steps(place.motion.y, found, first, slopes, end.motion.control.status)
