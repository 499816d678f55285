"""The MAP at given weights, within the bounds."""

import dataclasses

import jax
import numpy as np

from ..batch.nested import map_chunks
from ..batch.task import Common, put, take
from ..individual.optimum import Finder
from ..objective.space import LINEAR
from ..posterior.modes import Search, search_space
from ..status import Status, failed
from .objective import Setup
from .problem import InputProblem
from .shooting import OPTIMISER, Shooting, Solved

_FEASIBLE = 1e-7  # how far a bound may be passed, relative to the size of what it bounds
_ROUNDS = 25


@dataclasses.dataclass(frozen=True)
class Maximiser:
    """Rows are subjects, or copies of them. The weights and the SDs stay as they are given."""

    problem: InputProblem
    lifted: bool  # whether the states are unknowns too

    def _search(self, setup: Setup, start: np.ndarray, jointly: bool) -> Solved:
        problem, driver = self.problem, self.problem.study.driver.quiet()
        hyper, priors = problem.is_sd | problem.is_weight, setup.posed.priors
        joint = jointly and bool((problem.shared & ~hyper).any())
        plain = np.ones(start.shape, bool)
        plain[:, : problem.objective.parameters] = (priors.space.scale == LINEAR) & np.isinf(
            priors.space.upper - priors.space.lower
        )
        for form, at in zip(problem.objective.forms, problem.objective.spans()):
            plain[:, at] = not form.is_parametric
        space = search_space(start, plain, problem.shared & joint)
        search = Search(space._replace(held=space.held | hyper | (problem.shared & (not joint))), setup)
        if joint:
            point, _, status, _, out_of_steps = Finder(driver, problem.objective, OPTIMISER, True, len(start), False)(
                search
            )
            search = Search(space._replace(start=point, held=np.ones_like(space.held)), setup)
        found = map_chunks(
            Shooting(problem.objective, self.lifted),
            search,
            Common(~(hyper | problem.shared)),
            cores=driver.cores,
            lanes=8 if len(problem.start) > 1 else 4,
        )
        return found._replace(status=status, out_of_steps=out_of_steps) if joint else found

    def __call__(self, setup: Setup, start: np.ndarray, jointly: bool = True) -> Solved:
        """Unless `jointly`, the shared parameters are held too."""
        if (limits := setup.limits) is None:
            return self._search(setup, start, jointly)
        limits, solved = jax.tree.map(np.array, limits), self._search(setup, start, jointly)  # as yet without stiffness
        values = solved.seen.limited
        solved.point[failed(solved.status)] = start[failed(solved.status)]
        finite = np.where(np.isfinite([limits.lower, limits.upper]), abs(np.array([limits.lower, limits.upper])), 0)
        size = np.maximum(np.nan_to_num(abs(values)), finite.max(axis=0)).max(axis=1, keepdims=True)
        size[..., : len(self.problem.objective.solve.own)] = 1
        size, running = np.where(size > 0, size, 1.0), np.arange(len(start))
        for count in range(_ROUNDS):
            limits.stiffness[...] = min(3.0 ** (count + 1), 1e4) / size
            own = take(setup._replace(limits=limits), running)
            put(solved, running, found := self._search(own, solved.point[running], jointly))
            values = found.seen.limited
            shift = own.limits.excess(values)
            unsettled = (abs(shift - own.limits.shift) > _FEASIBLE * size[running]).any(axis=(1, 2)) & ~failed(
                found.status
            )
            # The multiplier is stiffness² × shift, and must not change as the stiffness grows.
            limits.shift[running] = shift * (min(3.0 ** (count + 1), 1e4) / min(3.0 ** (count + 2), 1e4)) ** 2
            far = (abs(values - values.clip(own.limits.lower, own.limits.upper)) > 1e-4 * size[running]).any(
                axis=(1, 2)
            )
            solved.status[running[far & unsettled]] = Status.BEYOND_BOUNDS
            if not unsettled.any():
                break
            running = running if jointly and self.problem.shared.any() else running[unsettled]
        return solved
