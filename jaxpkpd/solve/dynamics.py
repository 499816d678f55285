"""One subject's model with its covariates filled in: the functions that the event loop calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import total
from ..model.base import Covariates, Dosing, Model
from ..tracing import Field, hoisted, switch_times, trace
from .covariates import Course, course, present
from .program import Program, Subject

Row = list[Course]  # the varying covariates at one record


class Dynamics:
    def __init__(self, program: Program, model: Model, subject: Subject, longest_leg: Array | None = None) -> None:
        self.longest_leg = longest_leg
        self.program, self.model, self.baseline_factor = program, model, subject.baseline_factor
        self.constant = {use: subject.columns[use.column] for use in program.uses if use.rule == "constant"}
        self.varying = [use for use in program.uses if use.rule != "constant"]
        self.rows = [course(use.rule, subject.columns[use.column], subject.time, subject.kind) for use in self.varying]
        self.first_row: Row = jax.tree.map(lambda column: column[0], self.rows)
        self.example: tuple[Array, Row, Any] = subject.start, self.first_row, [np.float64(0)] * len(program.states)
        self.rates = hoisted(self._rates, *self.example)
        self.graph, _ = trace(self.rates, *self.example)
        self.jumps = bool(self._candidates(subject.start, self.first_row))

    def _covariates(self, values: Sequence[Array]) -> Covariates:
        return present(self.constant | dict(zip(self.varying, values)))

    def at_record(self, row: Row) -> Covariates:
        return self._covariates([covariate.at for covariate in row])

    def _rates(self, t: Array, row: Row, y: list[Array]) -> list[Array]:
        covariates = self._covariates([covariate.value(t) for covariate in row])
        rates = self.model.rates(t, dict(zip(self.program.states, y)), covariates)
        return _floats(rates, self.program.states)

    def initial(self, row: Row) -> list[Array]:
        y, factor = _floats(self.model.initial(self.at_record(row)), self.program.states), self.baseline_factor
        return [
            value * factor if factor is not None and i in self.program.assumed else value for i, value in enumerate(y)
        ]

    def report(self, names: Sequence[str], t: Array, row: Row, y: list[Array]) -> list[Array]:
        state = dict(zip(self.program.states, y))
        return _floats({**state, **self.model.outputs(t, state, self.at_record(row))}, names)

    def curve(self, name: str, row: Row) -> Callable[[Array, list[Array]], Array]:
        """A state or output on the way to a record."""

        def curve(t: Array, y: list[Array]) -> Array:
            state, covariates = dict(zip(self.program.states, y)), self._covariates([it.value(t) for it in row])
            return _floats({**state, **self.model.outputs(t, state, covariates)}, [name])[0]

        return curve

    def dosing(self, t: Array, row: Row) -> dict[int, Dosing]:
        """By compartment code."""
        given = self.model.dosing(t, self.at_record(row))
        names = [self.program.states[target] for target in self.program.targets]
        return {code: given[name] for code, name in enumerate(names) if name in given}

    def add_by_compartment(self, vector: list[Array], amounts: Sequence[Array]) -> list[Array]:
        targets = self.program.targets
        return [total([x, *(a for a, target in zip(amounts, targets) if target == i)]) for i, x in enumerate(vector)]

    def give(self, y: list[Array], compartment: Array, amount: Array) -> list[Array]:
        codes = range(len(self.program.targets))
        return self.add_by_compartment(y, [jnp.where(compartment == code, amount, 0.0) for code in codes])

    def field(self, row: Row, infusions: Sequence[Array] = (), window: tuple[Array, Array] | None = None) -> Field:
        """dy/dt on the way to a record. Time is kept inside `window`, on one side of each jump."""

        def field(t: Array, y: list[Array]) -> list[Array]:
            if window is not None:
                inside = jnp.clip(t, *window)
                t = lax.stop_gradient(inside) + (t - lax.stop_gradient(t))
            return self.add_by_compartment(self.rates(t, row, y), infusions)

        return field

    def _candidates(self, t: Array, row: Row) -> list[Array]:
        declared = [
            time
            for times in self.model.breakpoints(self.at_record(row))
            for time in jnp.ravel(jnp.asarray(times, float))
        ]
        if self.longest_leg is not None:
            declared.append((jnp.floor(t / self.longest_leg) + 1) * self.longest_leg)
        return [*declared, *switch_times(self.graph, t, jax.tree.leaves(row))]

    def next_jump(self, t: Array, row: Row) -> Array:
        """The first time after `t` at which the rates jump, or infinity."""

        def earlier(best: Array, time: Array) -> Array:
            return jnp.where((time > t) & (time < best), time, best)

        return functools.reduce(earlier, self._candidates(t, row), jnp.full((), np.inf, float))


def _floats(values: Any, names: Sequence[str]) -> list[Array]:
    return [lax.convert_element_type(values[name], np.float64) for name in names]
