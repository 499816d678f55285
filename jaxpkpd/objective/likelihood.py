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

from ..arrays import outer, select, total
from ..model.parameter import Skeleton
from ..solve.events import solve
from ..solve.program import Program, Subject
from ..status import Status, failed, flag
from ..tracing import jacobian
from .observation import Measured, Observation
from .space import Space


class Problem(NamedTuple):
    """The arrays of one subject's objective."""

    subject: Subject
    measured: list[Measured]
    values: list[Any]  # the model's parameters, then each observation model's
    space: Space


class Evaluation(NamedTuple):
    """The objective, minus the log posterior, at one point of a `Space`."""

    value: Array
    gradient: Array
    fisher: Array | None  # None where it would cost too much
    noise: Array  # how much of `value` the solver's error can account for
    collapsed: Array  # whether an SD has fallen to the level of that error, and would fall further
    status: Array


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The static half of a subject's objective."""

    program: Program
    names: tuple[str, ...]  # the observed outputs
    observations: tuple[Skeleton, ...]
    estimated: tuple[int, ...]  # positions in `Problem.values`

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

    def predict(self, values: Sequence[Any], subject: Subject) -> tuple[list[Array], Array]:
        return solve(self.program, values[: len(self._spans()[0])], subject, self.names)[:2]

    def distributions(
        self, values: Sequence[Any], predictions: Sequence[Array], measured: Sequence[Measured]
    ) -> list[Any]:
        """For each output, the (location, scale) along the records."""
        pairs = []
        for model, prediction, data in zip(self.models(values), predictions, measured):
            pair = model.distribution(jnp.where(jnp.isnan(data.value), 1.0, prediction))
            pairs.append(tuple(jnp.broadcast_to(part, prediction.shape) for part in pair))
        return pairs

    def misfit(self, values: Sequence[Any], pairs: Sequence[Any], measured: Sequence[Measured]) -> Array:
        """Minus the log-likelihood."""

        def add(loss: Array, row: Any) -> tuple[Array, None]:
            for model, pair, data in zip(self.models(values), *row):
                present, data = _filled(data)
                loss += jnp.where(present, model.term(data, *pair).loss, 0.0)
            return loss, None

        return lax.scan(add, jnp.zeros(()), (list(pairs), list(measured)))[0]

    def __call__(self, subject: Subject, measured: list[Measured], values: list[Any]) -> tuple[Array, Array]:
        """Minus the log-likelihood at `values`, and a status."""
        predictions, status = self.predict(values, subject)
        loss = self.misfit(values, self.distributions(values, predictions, measured), measured)
        status = flag(status, ~jnp.isfinite(loss), Status.ZERO_LIKELIHOOD)
        return jnp.where(failed(status), jnp.nan, loss), status

    def evaluate(self, point: Array, problem: Problem) -> Evaluation:
        """The objective, without the priors of shared parameters: those count once for all subjects."""
        theta, slope = problem.space.natural(point)
        found = (self._by_adjoint if self.program.way.has_adjoint else self._by_sensitivities)(theta, slope, problem)
        found = with_prior(found, problem.space, point, ~problem.space.shared)
        finite = jnp.isfinite(found.value) & jnp.all(jnp.isfinite(found.gradient))
        return found._replace(status=flag(found.status, ~finite, Status.ZERO_LIKELIHOOD))

    def _by_adjoint(self, theta: Array, slope: Array, problem: Problem) -> Evaluation:
        def loss(theta: Array) -> tuple[Array, Any]:
            values = self.merge(self.split(theta, problem.values), problem.values)
            predictions, status = self.predict(values, problem.subject)
            pairs = self.distributions(values, predictions, problem.measured)
            return self.misfit(values, pairs, problem.measured), (pairs, status)

        (_, (pairs, status)), gradient = jax.value_and_grad(loss, has_aux=True)(theta)
        return self._summed(pairs, [(None, None)] * len(pairs), status, problem)._replace(
            gradient=gradient * slope, fisher=None
        )

    def _by_sensitivities(self, theta: Array, slope: Array, problem: Problem) -> Evaluation:
        def distributions(estimates: list[Array]) -> Any:
            values = self.merge(estimates, problem.values)
            predictions, status = self.predict(values, problem.subject)
            return self.distributions(values, predictions, problem.measured), status

        (pairs, status), (slopes, _) = jacobian(distributions, self.split(theta, problem.values), slope)
        return self._summed(pairs, slopes, status, problem)

    def _summed(self, pairs: Any, slopes: Any, status: Array, problem: Problem) -> Evaluation:
        """Add up the terms. With J the derivatives of (location, scale), the Fisher matrix is Σ Jᵀ I J."""
        way, size = self.program.way, len(problem.space.start)
        floor = max(10 * way.precision, 1e-10)
        estimated = [not set(span).isdisjoint(self.estimated) for span in self._spans()[1:]]

        def chain(weights: Sequence[Any], rows: Sequence[Array | None]) -> Array | None:
            products = [weight * row for weight, row in zip(weights, rows) if weight is not None and row is not None]
            return total(products) if products else None

        def add(sums: Any, model: Observation, row: Any, least: Array | None) -> Any:
            pair, rows, data = row
            value, gradient, fisher, noise, pressure = sums
            present, data = _filled(data)
            term = model.term(data, *pair)
            if (score := chain(term.slopes, rows)) is not None:
                gradient += score
            for vector in (chain(factor, rows) for factor in term.factors):
                fisher = fisher if vector is None else fisher + outer(vector, vector)
            magnitude = model.size(data.value)
            noise += way.precision * abs(term.slopes[0]) * magnitude + 1e-15 * abs(term.loss)
            if least is not None:
                pressure += jnp.where(pair[1] < floor * jnp.maximum(magnitude, least), term.slopes[1] * pair[1], 0.0)
            return select(present, (value + term.loss, gradient, fisher, noise, pressure), sums)

        zero = jnp.zeros(())
        with_fisher = 0 if way.has_adjoint else size
        sums = zero, jnp.zeros(size), jnp.zeros((with_fisher, with_fisher)), zero, zero
        for model, *columns, is_estimated in zip(
            self.models(problem.values), pairs, slopes, problem.measured, estimated
        ):
            least = _least_above_zero(model.size(columns[2].value)) if is_estimated else None

            def visit(sums: Any, row: Any, model: Observation = model, least: Array | None = least) -> Any:
                return way.if_needed(~jnp.isnan(row[2].value), lambda sums: add(sums, model, row, least), sums), None

            sums, _ = lax.scan(visit, sums, columns)
        value, gradient, fisher, noise, pressure = sums
        return Evaluation(value, gradient, fisher, noise, pressure > 0, status)


def with_prior(found: Evaluation, space: Space, point: Array, counted: Array) -> Evaluation:
    value, gradient, information = space.penalty(point, counted)
    fisher = None if found.fisher is None else found.fisher + np.eye(len(point)) * information[None, :]
    return found._replace(value=found.value + value, gradient=found.gradient + gradient, fisher=fisher)


def _filled(data: Measured) -> tuple[Array, Measured]:
    """Whether there is a value, and the data with a harmless one if not: a NaN would reach reverse-mode gradients."""
    present = ~jnp.isnan(data.value)
    return present, data._replace(value=jnp.where(present, data.value, 1.0))


def _least_above_zero(sizes: Array) -> Array:
    least, _ = lax.scan(
        lambda low, x: (jnp.where((x > 0) & (x < low), x, low), None), jnp.full((), np.inf, float), sizes
    )
    return jnp.where(least < np.inf, least, 1.0)
