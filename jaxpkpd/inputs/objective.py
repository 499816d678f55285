"""One subject's objective with unknown inputs.

Its point holds the estimated parameters, without bounds as a posterior has them; then the logarithm of each curve's
weight; then each curve's coefficients.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import total
from ..batch.nested import in_kernel
from ..mcmc.density import Local, Order
from ..objective.likelihood import Evaluation, Likelihood, filled
from ..optimise.inequalities import within_bounds
from ..posterior.density import Posed
from ..solve.stepwise import Steps, Stepwise
from ..status import Status, flag
from .curves import Curve, Form

# A sampler's gradient only steers its proposals, which the density then judges, so it need not be accurate.
_SAMPLED_SLOPES = 3e-3


class Limits(NamedTuple):
    """Bounds on the curves' Bernstein values and on the bounded states, at every record: (records, quantities)."""

    lower: Any
    upper: Any

    def excess(self, values: Any) -> Any:
        return abs(values - values.clip(self.lower, self.upper))


class Setup(NamedTuple):
    """The arrays of one subject."""

    posed: Posed
    curves: list[Curve]
    clock: Any  # (records, 2)
    amount: Any  # about how much the least of the inputs brings
    limits: Limits | None = None


class Path(NamedTuple):
    """For each state, then each observed output, then each bounded name: (records,) values and their slopes."""

    values: list[Array]
    slopes: Any  # (records, entries)
    status: Array
    gaps: Any = None  # in multiple shooting, each state's gap from the shot before


class Rows(NamedTuple):
    """The observations of all outputs, as seen by a Gauss-Newton step. An absent one is 0 throughout."""

    location: Array  # (observations, entries): the slopes of the prediction, in SDs
    scale: Array  # (observations, entries): those of the logarithm of the SD
    residual: Array  # in SDs


@dataclasses.dataclass(frozen=True)
class InputObjective:
    model: Likelihood
    solve: Stepwise
    forms: tuple[Form, ...]
    parameters: int  # how many entries are the model's and the errors'
    has_fisher = True

    def spans(self) -> list[slice]:
        """Of each curve's coefficients."""
        edges = itertools.accumulate((form.size for form in self.forms), initial=self.parameters + len(self.forms))
        return [slice(*it) for it in itertools.pairwise(edges)]

    def _by_input(self, parts: Sequence[Array]) -> Array:
        """The curves of an input run at different times, so their parts add up. Inputs go along the second axis."""
        groups = itertools.groupby(zip(self.forms, parts), lambda it: it[0].name)
        return jnp.concatenate([total(part for _, part in group) for _, group in groups], axis=1)

    def nodes(self, x: Array, setup: Setup) -> Array:
        return self._by_input([form.values(x[at], it) for form, at, it in zip(self.forms, self.spans(), setup.curves)])

    def node_slopes(self, x: Array, setup: Setup) -> Array:
        parts = zip(self.forms, self.spans(), setup.curves)
        return self._by_input(
            [jnp.pad(form.slopes(x[at], it), [(0, 0), (0, 0), (at.start, len(x) - at.stop)]) for form, at, it in parts]
        )

    def theta(self, x: Array, setup: Setup) -> tuple[Array, Array]:
        """The parameters, and their slopes."""
        head = x[: self.parameters]
        return jax.jvp(setup.posed.priors.natural, (head,), (jnp.ones_like(head),))

    def _solving(self, x: Array, setup: Setup) -> "_Solving":
        levels = self._by_input([(curve.level * curve.on)[:, None] for curve in setup.curves])
        given = jnp.concatenate([setup.clock, levels], axis=1)
        return _Solving(*self.theta(x, setup), self.nodes(x, setup), given, setup.amount, setup.posed.problem)

    def predict(self, x: Array, setup: Setup) -> Path:
        return in_kernel(_Predict(self), self._solving(x, setup))

    def path(self, x: Array, setup: Setup, starts: Sequence[Array] | None = None) -> Path:
        return in_kernel(_Linearise(self), (self._solving(x, setup), self.node_slopes(x, setup), starts))

    def values(self, theta: Array, problem: Any) -> list[Any]:
        return self.model.merge(self.model.split(theta, problem.values), problem.values)

    def observed(self, everything: Sequence[Any]) -> list[Any]:
        """The part of a path that is observed."""
        return list(everything[len(self.solve.program.states) :][: len(self.model.names)])

    def limited(self, nodes: Array, everything: Sequence[Array]) -> Array:
        """What `Limits` bounds, or its slopes."""
        bounded = everything[len(self.solve.program.states) + len(self.model.names) :]
        return jnp.concatenate([nodes, *(it[:, None] for it in bounded)], axis=1)

    def misfit(self, x: Array, setup: Setup, path: Path) -> tuple[Evaluation, Rows]:
        """Minus the log-likelihood along a path."""
        problem, rows = setup.posed.problem, []

        def laws_at(x: Array, predictions: list[Array]) -> Any:
            return self.model.laws(self.values(self.theta(x, setup)[0], problem), predictions, problem.measured)

        laws, along = jax.linearize(laws_at, x, self.observed(path.values))
        slopes = jax.vmap(along, (0, 1), 1)(jnp.eye(len(x)), self.observed(path.slopes))
        value, noise, gradient, fisher = jnp.zeros(()), jnp.zeros(()), jnp.zeros(len(x)), jnp.zeros((len(x), len(x)))
        errors = self.model.models(self.values(self.theta(x, setup)[0], problem))
        for error, law, slope, measured in zip(errors, laws, slopes, problem.measured):
            present, data = filled(measured)
            term = jax.vmap(error.term)(data, law)

            def chained(weights: Sequence[Any], slope: Any = slope, present: Array = present) -> Array:
                products = (it * weight[:, None] for weight, it in zip(weights, slope) if weight is not None)
                return jnp.where(present[:, None], total(products), 0.0)

            factors = [chained(it) for it in term.factors]
            value += jnp.sum(jnp.where(present, term.loss, 0.0))
            noise += jnp.sum(jnp.where(present, abs(term.slopes[0]) * error.size(data, law), 0.0))
            gradient, fisher = gradient + chained(term.slopes).sum(axis=0), fisher + total(it.T @ it for it in factors)
            information = term.factors[0][0]
            residual = jnp.where(present & (information > 0), -term.slopes[0] / information, 0.0)
            scale = chained((None, 1 / law[1])) if error.sds else 0 * factors[0]
            rows.append(Rows(chained((information,)), scale, residual))
        status = flag(path.status, ~(jnp.isfinite(value) & jnp.all(jnp.isfinite(gradient))), Status.ZERO_LIKELIHOOD)
        noise = noise * self.solve.program.way.precision + 1e-14 * abs(value)
        found = Evaluation(value, gradient, fisher, noise, jnp.array(False), status)
        return found, jax.tree.map(lambda *it: jnp.concatenate(it), *rows)

    def prior(self, x: Array, setup: Setup, order: Order) -> Local:
        """The log prior given the weights."""
        size, head = len(x), np.arange(self.parameters)
        parts = [(head, setup.posed.priors.local(x[: self.parameters], order))]
        for k, (form, at, curve) in enumerate(zip(self.forms, self.spans(), setup.curves), self.parameters):
            parts.append((np.r_[k, at], form.prior(x[k], x[at], curve, order)))
        back = np.argsort(np.concatenate([places for places, _ in parts]))
        value, gradient, metric = zip(*(local for _, local in parts))
        return Local(
            total(value),
            None if order < Order.GRADIENT else jnp.concatenate(gradient)[back],
            None if order < Order.METRIC else jax.scipy.linalg.block_diag(*metric).reshape(size, size)[back][:, back],
        )

    def along(self, x: Array, problem: Any, path: Path) -> Evaluation:
        """Minus the log posterior, for a search within the bounds."""
        setup, space, prior = problem.data, problem.space, self.prior(x, problem.data, Order.METRIC)
        found = self.misfit(x, setup, path)[0].plus(-prior.value, -prior.gradient, prior.metric)
        if setup.limits is not None:
            values = self.limited(self.nodes(x, setup), path.values).ravel()
            slopes = self.limited(self.node_slopes(x, setup), path.slopes).reshape(len(values), -1)
            found = within_bounds(found, ~space.held & ~space.shared, values, slopes, *map(jnp.ravel, setup.limits))
        return found._replace(status=flag(found.status, ~jnp.isfinite(found.value), Status.ZERO_LIKELIHOOD))

    def evaluate(self, point: Array, problem: Any) -> Evaluation:
        return self.along(point, problem, self.path(point, problem.data))

    def likelihood(self, x: Array, setup: Setup, order: Order) -> Local:
        """For a sampler, which rejects what is beyond the bounds. A gradient alone comes from the backward pass."""
        if order == Order.METRIC:
            found = self.misfit(x, setup, path := self.path(x, setup))[0]
            local, values, status = Local(-found.value, -found.gradient, found.fisher), path.values, found.status
        else:
            solving = self._solving(x, setup)
            value, pulled, values, status = in_kernel(_Misfit(self, order), solving)
            local = Local(-value)
            if pulled is not None:
                (gradient,) = jax.vjp(lambda x: (self.theta(x, setup)[0], self.nodes(x, setup)), x)[1](pulled)
                local = Local(-value, -gradient)
        if setup.limits is not None:
            beyond = jnp.any(setup.limits.excess(self.limited(self.nodes(x, setup), values)) != 0)
            status = jnp.where(beyond, Status.BEYOND_BOUNDS, status)
        return local.unless(status)


class _Solving(NamedTuple):
    theta: Array
    slope: Array  # of that, by the point
    nodes: Array
    given: Array
    amount: Array
    problem: Any


@dataclasses.dataclass(frozen=True)
class _Predict:
    objective: InputObjective

    def steps(self, it: _Solving, derivatives: bool, starts: Any = None, slope_tolerance: float = 0.0) -> Steps:
        solve, values = self.objective.solve, self.objective.values(it.theta, it.problem)
        count = sum(values[i].size for i in solve.estimated)
        sizes = (jnp.maximum(abs(it.slope[:count]), 1e-200), jnp.ones(len(solve.own))) if derivatives else None
        own = values[: len(solve.program.skeleton.places)]
        return solve(own, it.problem.subject, it.nodes, it.given, it.amount, sizes, starts, slope_tolerance)

    def __call__(self, it: Any) -> Any:
        steps = self.steps(it, False)
        return Path(steps.values, None, steps.status)


@dataclasses.dataclass(frozen=True)
class _Linearise(_Predict):
    def __call__(self, arguments: Any) -> Path:
        it, node_slopes, starts = arguments
        steps, size = self.steps(it, True, starts), node_slopes.shape[2]
        count = steps.initial_slopes.shape[1]
        if starts is None:
            return Path(
                steps.values, steps.forwards(np.eye(count, size) * it.slope[:count, None], node_slopes), steps.status
            )
        # One more direction carries the gaps between the shots forward, which closes them to first order.
        gaps = [jnp.pad((a[:-1] - b)[:, None], [(1, 0), (size, 0)]) for a, b in zip(steps.values, starts)]
        wider = jnp.pad(node_slopes, [(0, 0), (0, 0), (0, 1)])
        changes = steps.forwards(np.eye(count, size + 1) * it.slope[:count, None], wider, gaps)
        values = [value + change[:, size] for value, change in zip(steps.values, changes)]
        return Path(values, [change[:, :size] for change in changes], steps.status, [gap[:, size] for gap in gaps])


@dataclasses.dataclass(frozen=True)
class _Misfit(_Predict):
    order: Order

    def __call__(self, it: Any) -> Any:
        model, measured, steps = (
            self.objective.model,
            it.problem.measured,
            self.steps(it, self.order > Order.VALUE, None, _SAMPLED_SLOPES),
        )

        def misfit(theta: Array, reported: list[Array]) -> Array:
            values = self.objective.values(theta, it.problem)
            return model.misfit(values, model.laws(values, reported[: len(measured)], measured), measured)

        if self.order == Order.VALUE:
            return misfit(it.theta, steps.reported()), None, steps.values, steps.status
        value, (direct, weights) = jax.value_and_grad(misfit, (0, 1))(it.theta, steps.reported())
        by_parameters, by_nodes = steps.backwards(weights)
        return (
            value,
            (direct + jnp.pad(by_parameters, (0, len(direct) - len(by_parameters))), by_nodes),
            steps.values,
            steps.status,
        )
