"""One subject's objective: its value, gradient and Fisher matrix."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import dot, outer, select, total
from ..model.parameter import Skeleton
from ..solve.dynamics import Dynamics
from ..solve.events import solve
from ..solve.program import Program, Subject
from ..status import Status, failed, flag
from ..tracing import jacobian
from .observation import Law, Measured, Observation
from .space import Space


class Problem(NamedTuple):
    """The arrays of one subject's objective."""

    subject: Subject
    measured: list[Measured]
    values: list[Any]  # the model's parameters, each observation model's, and perhaps the factor on the baseline
    space: Space
    aim: tuple[Any, Any] | None = None  # weights and targets: ½ (weight × (constant − target))² joins the objective


class Evaluation(NamedTuple):
    """The objective, minus the log posterior, at one point of a `Space`."""

    value: Array
    gradient: Array
    fisher: Array | None  # None where it would cost too much
    noise: Array  # how much of `value` the solver's error can account for
    collapsed: Array  # whether an SD has fallen to the level of that error, and would fall further
    status: Array

    def plus(self, value: Array, gradient: Array, information: Array) -> "Evaluation":
        fisher = None if self.fisher is None else self.fisher + information
        return self._replace(value=self.value + value, gradient=self.gradient + gradient, fisher=fisher)


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The static half of a subject's objective."""

    program: Program
    names: tuple[str, ...]  # the observed outputs
    observations: tuple[Skeleton, ...]
    estimated: tuple[int, ...]  # positions in `Problem.values`
    free_sds: tuple[bool, ...]  # for each output, whether an SD of it is estimated
    empirical: bool = False  # sum the scores' outer products, in place of the Fisher information

    @property
    def has_fisher(self) -> bool:
        return not self.program.way.has_adjoint

    def forward(self) -> "Likelihood":
        """This, with forward sensitivities, and so with a Fisher matrix."""
        return dataclasses.replace(self, program=dataclasses.replace(self.program, way=self.program.way.forward()))

    def _spans(self) -> list[range]:
        """Where in the values the model's parameters lie, and then each observation model's."""
        counts = [len(skeleton.places) for skeleton in (self.program.skeleton, *self.observations)]
        return [range(*edges) for edges in itertools.pairwise(itertools.accumulate(counts, initial=0))]

    def models(self, values: Sequence[Any]) -> list[Observation]:
        return [it.build([values[i] for i in span]) for it, span in zip(self.observations, self._spans()[1:])]

    def split(self, theta: Array, values: Sequence[Any]) -> list[Array]:
        """The estimated parameters, in their own shapes."""
        shapes = [jnp.shape(values[i]) for i in self.estimated]
        edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return [theta[a:b].reshape(shape) for (a, b), shape in zip(edges, shapes)]

    def merge(self, estimates: Sequence[Array], values: Sequence[Any]) -> list[Any]:
        return [dict(zip(self.estimated, estimates)).get(i, value) for i, value in enumerate(values)]

    def values_at(self, point: Array, problem: Problem) -> list[Any]:
        return self.merge(self.split(problem.space.natural(point)[0], problem.values), problem.values)

    def predict(self, values: Sequence[Any], subject: Subject) -> tuple[list[Array], Array]:
        spans = self._spans()
        if len(values) > spans[-1].stop:
            subject = subject._replace(baseline_factor=values[-1])
        return solve(self.program, values[: spans[0].stop], subject, self.names)[:2]

    def constants(self, point: Array, problem: Problem) -> tuple[Array, Array]:
        """The model's outputs that are constant in time, and their derivatives by `point`."""
        program, (theta, slope) = self.program, problem.space.natural(point)

        def report(estimates: list[Array]) -> Array:
            values = self.merge(estimates, problem.values)[: len(program.skeleton.places)]
            dynamics = Dynamics(program, program.skeleton.build(values), problem.subject)
            return jnp.stack(dynamics.report(program.constants, *dynamics.example))

        found, rows = (
            jacobian(report, self.split(theta, problem.values), slope) if program.constants else (jnp.zeros(0), None)
        )
        return found, jnp.zeros((len(found), len(point))) if rows is None else rows

    def laws(self, values: Sequence[Any], predictions: Sequence[Array], measured: Sequence[Measured]) -> list[Law]:
        """For each output, the law of each record's value given the earlier ones."""
        laws = []
        for model, prediction, data in zip(self.models(values), predictions, measured):
            law = model.given_earlier(model.law(jnp.where(jnp.isnan(data.value), 0.5, prediction)), data)
            laws.append(tuple(jnp.broadcast_to(part, prediction.shape) for part in law))
        return laws

    def misfit(self, values: Sequence[Any], laws: Sequence[Law], measured: Sequence[Measured]) -> Array:
        """Minus the log-likelihood."""

        def add(loss: Array, row: Any) -> tuple[Array, None]:
            for model, law, data in zip(self.models(values), *row):
                present, data = filled(data)
                loss += jnp.where(present, model.term(data, law).loss, 0.0)
            return loss, None

        return lax.scan(add, jnp.zeros(()), (list(laws), list(measured)))[0]

    def __call__(self, subject: Subject, measured: list[Measured], values: list[Any]) -> tuple[Array, Array]:
        """Minus the log-likelihood at `values`, and a status."""
        predictions, status = self.predict(values, subject)
        loss = self.misfit(values, self.laws(values, predictions, measured), measured)
        status = flag(status, ~jnp.isfinite(loss), Status.ZERO_LIKELIHOOD)
        return jnp.where(failed(status), jnp.nan, loss), status

    def evaluate(self, point: Array, problem: Problem) -> Evaluation:
        """The objective, without the priors of shared parameters: those count once for all subjects."""
        theta, slope = problem.space.natural(point)
        values = self.values_at(point, problem)

        def laws_at(estimates: list[Array]) -> tuple[list[Law], Array]:
            values = self.merge(estimates, problem.values)
            predictions, status = self.predict(values, problem.subject)
            return self.laws(values, predictions, problem.measured), status

        def loss(theta: Array) -> tuple[Array, Any]:
            laws, status = laws_at(self.split(theta, values))
            return self.misfit(values, laws, problem.measured), (laws, status)

        if self.program.way.has_adjoint:
            (_, (laws, status)), gradient = jax.value_and_grad(loss, has_aux=True)(theta)
            found = self._summed(values, laws, [()] * len(laws), problem.measured, 0)
            found = found._replace(gradient=gradient * slope, fisher=None)
        else:
            (laws, status), (slopes, _) = jacobian(laws_at, self.split(theta, values), slope)
            found = self._summed(values, laws, slopes, problem.measured, len(point))
        found = found.plus(*problem.space.penalty(point, ~problem.space.shared))
        if problem.aim is not None:
            (weight, target), (constants, rows) = problem.aim, self.constants(point, problem)
            z, rows = (
                jnp.where(weight > 0, weight * (constants - target), 0.0),
                jnp.where(weight[:, None] > 0, weight[:, None] * rows, 0.0),
            )
            found = found.plus(dot(z, z) / 2, dot(rows.T, z), jnp.sum(rows[:, :, None] * rows[:, None, :], axis=0))
        finite = jnp.isfinite(found.value) & jnp.all(jnp.isfinite(found.gradient))
        return found._replace(status=flag(status, ~finite, Status.ZERO_LIKELIHOOD))

    def _summed(self, values: Sequence[Any], laws: Any, slopes: Any, measured: list[Measured], size: int) -> Evaluation:
        """Add up the terms. With J the derivatives of an observation's law, the Fisher matrix is Σ Jᵀ I J."""
        way = self.program.way
        floor = max(10 * way.precision, 1e-10)

        def chain(weights: Sequence[Any], rows: Sequence[Array | None]) -> Array | None:
            products = [weight * row for weight, row in zip(weights, rows) if weight is not None and row is not None]
            return total(products) if products else None

        def add(sums: Any, model: Observation, row: Any, least: Array | None) -> Any:
            (value, gradient, fisher, noise, pressure), (law, rows, data) = sums, row
            present, data = filled(data)
            term, magnitude = model.term(data, law), model.size(data, law)
            if (score := chain(term.slopes, rows)) is not None:
                gradient += score
            for vector in [score] if self.empirical else (chain(factor, rows) for factor in term.factors):
                fisher = fisher if vector is None else fisher + outer(vector, vector)
            noise += way.precision * abs(term.slopes[0]) * magnitude + 1e-15 * abs(term.loss)
            if least is not None:
                pressure += jnp.where(law[1] < floor * jnp.maximum(magnitude, least), term.slopes[1] * law[1], 0.0)
            return select(present, (value + term.loss, gradient, fisher, noise, pressure), sums)

        zero = jnp.zeros(())
        sums = zero, jnp.zeros(size), jnp.zeros((size, size)), zero, zero
        for model, law, rows, data, free_sd in zip(self.models(values), laws, slopes, measured, self.free_sds):
            least = _least_above_zero(model.size(data, law)) if free_sd else None

            def visit(sums: Any, row: Any, model: Observation = model, least: Array | None = least) -> Any:
                return way.if_needed(~jnp.isnan(row[2].value), lambda sums: add(sums, model, row, least), sums), None

            sums, _ = lax.scan(visit, sums, (law, rows, data))
        value, gradient, fisher, noise, pressure = sums
        return Evaluation(value, gradient, fisher, noise, pressure > 0, jnp.int32(Status.OK))


def filled(data: Measured) -> tuple[Array, Measured]:
    """Whether there is a value, and the data with a harmless one if not: a NaN would reach reverse-mode gradients."""
    present = ~jnp.isnan(data.value)
    value, extra = jax.tree.map(lambda it: jnp.where(present, it, 1.0), (data.value, data.extra))
    return present, data._replace(value=value, extra=extra)


def _least_above_zero(sizes: Array) -> Array:
    def lower(least: Array, size: Array) -> tuple[Array, None]:
        return jnp.where((size > 0) & (size < least), size, least), None

    least, _ = lax.scan(lower, jnp.full((), np.inf, float), sizes)
    return jnp.where(least < np.inf, least, 1.0)
