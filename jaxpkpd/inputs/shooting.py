"""Multiple shooting: the states at the records are unknowns too, and join up only as the search converges.

Each Gauss-Newton step eliminates them through the linearised joins, so it costs no more than one of single shooting.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..arrays import select, total
from ..optimise.search import Optimiser, Search
from ..status import Status
from .objective import InputObjective

_CLOSED = 1e-6  # the largest gap at convergence, relative to the state's size


class _Shots(NamedTuple):
    """The states at the best point after each record, joined to first order, and their slopes."""

    search: Search
    states: list[Array]
    slopes: list[Array]

    @property
    def status(self) -> Array:
        return self.search.status


@dataclasses.dataclass(frozen=True)
class MultipleShooting:
    objective: InputObjective
    optimiser: Optimiser

    def init(self, problem: Any) -> _Shots:
        point, count = problem.space.start, len(self.objective.solve.program.states)
        states = self.objective.predict(point, problem.data).values[:count]
        return _Shots(self.optimiser.start(point, True), states, [jnp.zeros((len(it), len(point))) for it in states])

    def step(self, shots: _Shots, problem: Any) -> _Shots:
        search, space, count = shots.search, problem.space, len(shots.states)
        ends = [state + slope @ (search.trial - search.point) for state, slope in zip(shots.states, shots.slopes)]
        path = self.objective.path(search.trial, problem.data, [it[:-1] for it in ends])
        found = self.objective.along(search.trial, problem.data, path)
        gaps = total(jnp.sum(gap**2) / (jnp.max(it**2) + 1e-300) for gap, it in zip(path.gaps, path.values))
        # Joining the shots to first order leaves an error of about this size, so it counts against the trial.
        found = found._replace(value=found.value + gaps * (10 + abs(found.value)))
        search = self.optimiser.update(search, found, space, ~space.held)
        unjoined = (search.status == Status.OK) & search.accepted & (gaps > _CLOSED**2)
        search = search._replace(status=jnp.where(unjoined, Status.RUNNING, search.status).astype(jnp.int32))
        return _Shots(search, *select(search.accepted, (path.values[:count], path.slopes[:count]), shots[1:]))
