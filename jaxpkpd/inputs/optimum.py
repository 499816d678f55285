"""The MAP at given weights, within the bounds."""

import dataclasses

import numpy as np

from ..batch.nested import map_chunks
from ..batch.task import Common
from ..individual.optimum import Finder
from ..objective.space import LINEAR
from ..posterior.modes import Search, search_space
from ..status import Status, failed
from .objective import Setup
from .problem import InputProblem
from .shooting import MOST_ITERATIONS, Shooting, Solved, optimiser_for

_FEASIBLE = 1e-4  # how far a bound may be passed, relative to the size of what it bounds


@dataclasses.dataclass(frozen=True)
class Maximiser:
    """Rows are subjects, or copies of them. The weights and the SDs stay as they are given."""

    problem: InputProblem
    lifted: bool  # whether the states are unknowns too

    def __call__(self, setup: Setup, start: np.ndarray, jointly: bool = True, most: int = MOST_ITERATIONS) -> Solved:
        """Unless `jointly`, the shared parameters are held too. `most` limits the iterations."""
        problem, driver = self.problem, self.problem.study.driver.quiet()
        hyper, priors = problem.is_sd | problem.is_weight, setup.posed.priors
        joint = jointly and bool((problem.shared & ~hyper).any())
        plain = np.ones(start.shape, bool)
        plain[:, : problem.objective.parameters] = (priors.space.scale == LINEAR) & np.isinf(
            priors.space.upper - priors.space.lower
        )
        for form, at in zip(problem.objective.forms, problem.objective.spans()):
            plain[:, at] = not form.is_parametric
        space = search_space(start, plain | (setup.limits is not None), problem.shared & joint)
        search = Search(space._replace(held=space.held | hyper | (problem.shared & (not joint))), setup)
        if joint:
            point, _, status, _, out_of_steps = Finder(
                driver, problem.objective, optimiser_for(setup), True, len(start), False
            )(search)
            search = Search(space._replace(start=point, held=np.ones_like(space.held)), setup)
        found = map_chunks(
            Shooting(problem.objective, self.lifted),
            search,
            Common(~(hyper | problem.shared)),
            Common(most),
            cores=driver.cores,
            lanes=8 if len(problem.start) > 1 else 4,
        )
        found = found._replace(status=status, out_of_steps=out_of_steps) if joint else found
        if setup.limits is not None:
            size = np.nan_to_num(abs(found.seen.limited)).max(axis=1, keepdims=True)
            size[..., : len(problem.objective.solve.own)] = 1
            beyond = (setup.limits.excess(found.seen.limited) > _FEASIBLE * size).any(axis=(1, 2))
            found.status[beyond & ~failed(found.status)] = Status.BEYOND_BOUNDS
        return found
