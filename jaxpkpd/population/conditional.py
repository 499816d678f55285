"""What is computed for one subject: its likelihood at a point, and the mode of its random effects.

One compiled function does both, and so serves every method. The algebra around it is NumPy's, on rows of subjects.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import dot, outer, select
from ..batch.task import put, take
from ..objective.likelihood import Likelihood, Problem
from ..objective.space import LOG, Space
from ..optimise.levenberg import LevenbergMarquardt
from ..status import Status, failed
from ..tracing import jacobian
from .algebra import precision_of, solved, times, turned
from .problem import Population

_ATTEMPTS, _MOST_AXES, _TAIL = 3, 12, 2.5
_COMMON = 0.02  # a share of the subjects
Found: TypeAlias = Any  # an `Evaluation` with a row for each subject or group, in NumPy arrays


class Visit(NamedTuple):
    """A subject's likelihood, without the prior of z, at `point`."""

    z: Any
    point: Any
    found: Found
    out_of_steps: Any

    def joint(self) -> np.ndarray:
        """Minus the log-density of the data and z; infinite where the subject failed."""
        return np.where(failed(self.found.status), np.inf, self.found.value + (self.z * self.z).sum(axis=-1) / 2)


def _inner(a: Any, b: Array) -> Array:
    """aᵀb, as a loop: one reduction over so many numbers would keep the search out of one kernel."""
    return lax.scan(lambda sums, rows: (sums + outer(*rows), None), jnp.zeros((a.shape[1], b.shape[1])), (a, b))[0]


@dataclasses.dataclass(frozen=True)
class _Visit:
    likelihood: Likelihood

    def __call__(self, problem: Problem, centre: Array, factor: Array, z: Array, searches: Array) -> Visit:
        size = len(z)
        optimiser = LevenbergMarquardt(
            max_iterations=100, damping=1e-3, tolerance=max(self.likelihood.program.way.precision / 10, 1e-10)
        )
        # As on a log scale, a step is kept within 2: here, SDs of the population.
        space = Space(np.full(size, LOG), 1.0, None, None, -np.inf, np.inf, None, None, None, None)

        def step(carry: Any) -> Any:
            search, best = carry
            found = self.likelihood.evaluate(centre + dot(factor, search.trial), problem)

            def onwards() -> Any:
                whitened = found._replace(
                    gradient=dot(factor.T, found.gradient),
                    fisher=_inner(factor, _inner(found.fisher, factor)),
                    collapsed=jnp.array(False),
                )
                joint = whitened.plus(dot(search.trial, search.trial) / 2, search.trial, jnp.eye(size))
                return optimiser.update(search, joint, space, jnp.ones(size, bool))

            def stop() -> Any:
                return search._replace(status=found.status, out_of_steps=found.status == Status.TOO_MANY_STEPS)

            new = lax.cond(searches > 0, onwards, stop)
            return new, select(new.accepted | (search.iterations == 0), found, best)

        carry = optimiser.start(z, with_fisher=True), optimiser.start(centre, with_fisher=True).best
        search, best = lax.while_loop(lambda carry: carry[0].status == Status.RUNNING, step, carry)
        gave_up = search.out_of_steps & (search.status != Status.OK)
        status = jnp.where(gave_up, np.int32(Status.TOO_MANY_STEPS), best.status)
        return Visit(search.point, centre + dot(factor, search.point), best._replace(status=status), gave_up)


@dataclasses.dataclass(frozen=True)
class _Bend:
    """The likelihood's Hessian times a direction, from second-order sensitivities."""

    likelihood: Likelihood

    def __call__(self, problem: Problem, point: Array, direction: Array, _: Array) -> tuple[Array, Array]:
        def gradient(length: list[Array]) -> tuple[Array, Array]:
            found = self.likelihood.evaluate(point + length[0] * direction, problem)
            return found.gradient, found.status

        (_, status), (slope, _) = jacobian(gradient, [jnp.zeros(())], jnp.ones(1))
        return slope[:, 0], status == Status.TOO_MANY_STEPS


class Predicted(NamedTuple):
    """For each output, arrays along the records. `location` and `scale` are the law's, given the earlier values."""

    misfit: Any
    prediction: list[Any]
    location: list[Any]
    scale: list[Any]
    residual: list[Any]
    out_of_steps: Any


@dataclasses.dataclass(frozen=True)
class _Predict:
    likelihood: Likelihood

    def __call__(self, problem: Problem, point: Array, _: Array) -> Predicted:
        likelihood, measured = self.likelihood, problem.measured
        values = likelihood.values_at(point, problem)
        predicted, status = likelihood.predict(values, problem.subject)
        laws = likelihood.laws(values, predicted, measured)
        return Predicted(
            likelihood.misfit(values, laws, measured),
            predicted[: len(measured)],
            [law[0] for law in laws],
            [law[min(1, len(law) - 1)] for law in laws],
            [model.residual(data, law) for model, data, law in zip(likelihood.models(values), measured, laws)],
            status == Status.TOO_MANY_STEPS,
        )


@dataclasses.dataclass(frozen=True)
class _Constants:
    likelihood: Likelihood

    def __call__(self, problem: Problem, point: Array, _: Array) -> tuple[Array, Array]:
        return self.likelihood.constants(point, problem)


class Conditional:
    """Arguments have a row for each of `subjects`. Rows on which the solver gives up go on to the next way.

    A `trial` that is so wild is simply rejected, until `patient` says that a stiff solver is worth compiling.
    """

    def __init__(self, population: Population) -> None:
        self.population, self.patient = population, False
        self.used = np.zeros(len(population.data), np.int8)  # the last way that each subject has needed
        self._functions: dict[Any, list[Any]] = {}

    def functions(self, kind: Any) -> list[Any]:
        if kind not in self._functions:
            self._functions[kind] = [kind(likelihood) for likelihood in self.population.likelihoods]
        return self._functions[kind]

    def _map(self, kind: Any, subjects: np.ndarray, *args: Any, option: int = 0, trial: bool = False) -> Any:
        """`kind(likelihood)` for each row. Its results end with whether the solver gave up."""
        (first, *others), resident = self.functions(kind), self.population.subjects
        results = resident.map(first, subjects, *args, option=option)
        for position, function in enumerate(
            others[: max(int(self.used.max()), int(self.patient))] if trial else others, 1
        ):
            if not len(rows := np.flatnonzero(results[-1])):
                break
            put(results, rows, resident.map(function, subjects[rows], *take(args, rows), option=option))
            self.used[subjects[rows]] = np.maximum(self.used[subjects[rows]], position)
        return results

    def at(self, subjects: np.ndarray, points: np.ndarray, trial: bool = False) -> Found:
        nothing = np.zeros((*points.shape, self.population.cells.effects))
        return self._map(_Visit, subjects, points, nothing, nothing[:, 0], trial=trial).found

    def modes(self, subjects: np.ndarray, centre: Any, factor: Any, start: Any, trial: bool = False) -> Visit:
        return self._map(_Visit, subjects, centre, factor, start, option=1, trial=trial)

    def bend(self, subjects: np.ndarray, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._map(_Bend, subjects, points, directions)[0]

    def predict(self, subjects: np.ndarray, points: np.ndarray, trial: bool = False) -> Predicted:
        return self._map(_Predict, subjects, points, trial=trial)

    def constants(self, subjects: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The model's outputs that are constant in time, and their derivatives."""
        if not self.population.likelihoods[0].program.constants:
            return points[:, :0], points[:, None][:, :0]
        return self.population.subjects.map(self.functions(_Constants)[0], subjects, points)

    def best_modes(self, subjects: np.ndarray, centre: Any, factor: Any, known: Visit) -> Visit:
        """`known`, or a better mode where another start finds one.

        The starts are z = 0, and the known mode with one effect moved far into either tail: a subject whose lag is
        beyond a sample is cut off from the typical one by a plateau. Random starts follow for those whom they help,
        and for all if they help many.
        """
        size, rng = factor.shape[-1], np.random.default_rng(0)
        moved = np.r_[np.ones((1, size)), np.eye(size)[:_MOST_AXES].repeat(2, axis=0)]
        targets = _TAIL * np.r_[0, np.tile([1, -1], len(moved) // 2)][:, None]
        tried = np.arange(len(subjects))
        for attempt in range(_ATTEMPTS):
            starts = np.where(moved > 0, targets, np.nan_to_num(known.z[tried])[:, None])
            if attempt:
                starts = np.concatenate([starts, 1.5 * rng.normal(size=(len(tried), 8, size))], axis=1)
            rows = tried.repeat(count := starts.shape[1])
            others = self.modes(subjects[rows], centre[rows], factor[rows], np.concatenate(starts), trial=True)
            best = take(others, others.joint().reshape(-1, count).argmin(axis=1) + np.arange(len(tried)) * count)
            better = best.joint() < (known.joint() - 1e-3 - np.nan_to_num(known.found.noise))[tried]
            put(known, tried[better], take(best, np.flatnonzero(better)))
            if better.mean() < _COMMON and not len(tried := tried[better | np.isinf(known.joint()[tried])]):
                break
        return known


def predicted_mode(near: Visit, centre: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """The mode under another population, if the likelihood were quadratic around `near`."""
    fisher = near.found.fisher
    pull = times(turned(factor), times(fisher, near.point - centre) - near.found.gradient)
    return np.nan_to_num(times(solved(precision_of(factor, fisher)), pull), posinf=0, neginf=0)
