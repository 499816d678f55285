"""One subject's search for its MAP, by single or multiple shooting.

In multiple shooting the states at the records are unknowns too, and join up only as the search converges. Each
Gauss-Newton step eliminates them through the linearised joins, so it costs no more than one of single shooting.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import select, total
from ..optimise.inequalities import Backtracking
from ..optimise.levenberg import LevenbergMarquardt
from ..optimise.search import Optimiser, Search
from ..status import Status, first_of
from .appraisal import Appraisal, appraise
from .objective import InputObjective, Path, Setup

MOST_ITERATIONS = 500
_CLOSED = 1e-6  # the largest gap at convergence, relative to the state's size


def optimiser_for(setup: Setup) -> Optimiser:
    if setup.limits is not None:
        return Backtracking(tolerance=1e-8, max_iterations=MOST_ITERATIONS)
    return LevenbergMarquardt(tolerance=1e-8, max_iterations=MOST_ITERATIONS, damping=1e-4)


class Solved(NamedTuple):
    point: Any
    status: Any
    out_of_steps: Any
    seen: Appraisal


@dataclasses.dataclass(frozen=True)
class Shooting:
    objective: InputObjective
    lifted: bool  # whether the states are unknowns too

    def __call__(self, problem: Any, integrated: Array, most: Array) -> Solved:
        point, setup = problem.space.start, problem.data
        shapes = jax.eval_shape(self.objective.predict, point, setup).values
        values = self.objective.predict(point, setup).values if self.lifted else [jnp.zeros(it.shape) for it in shapes]
        path = Path(values, [jnp.zeros((len(it), len(point))) for it in values], jnp.int32(Status.OK))
        search, path = jax.lax.while_loop(
            lambda carry: (carry[0].status == Status.RUNNING) & (carry[0].iterations < most),
            lambda carry: self.step(*carry, problem),
            (optimiser_for(problem.data).start(point, True), path),
        )
        seen = appraise(self.objective, search.point, integrated, setup, path)
        status = first_of((search.status == Status.RUNNING, Status.NOT_CONVERGED), otherwise=search.status)
        return Solved(search.point, status, search.out_of_steps, seen)

    def step(self, search: Search, best: Path, problem: Any) -> tuple[Search, Path]:
        """`best` is the path at the best point, with its shots joined to first order."""
        starts, step = None, search.trial - search.point
        if self.lifted:
            pairs = list(zip(best.values, best.slopes))[: len(self.objective.solve.program.states)]
            starts = [(state + slope @ step)[:-1] for state, slope in pairs]
        path = self.objective.path(search.trial, problem.data, starts)
        found = self.objective.along(search.trial, problem, path)
        gaps = total(jnp.sum(gap**2) / (jnp.max(it**2) + 1e-300) for gap, it in zip(path.gaps or (), path.values))
        # Joining the shots to first order leaves an error of about this size, so it counts against the trial.
        found = found._replace(value=found.value + gaps * (10 + abs(found.value)))
        search = optimiser_for(problem.data).update(search, found, problem.space, ~problem.space.held)
        unjoined = (search.status == Status.OK) & search.accepted & (gaps > _CLOSED**2)
        search = search._replace(status=jnp.where(unjoined, Status.RUNNING, search.status).astype(jnp.int32))
        return search, select(search.accepted, path._replace(gaps=None), best)
