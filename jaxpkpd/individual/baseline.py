"""Whether a fit depends on the assumption that the response starts at its baseline."""

from typing import Any

import numpy as np
from scipy import special

from ..batch.task import take
from ..optimise.information import movable
from ..optimise.search import solve_free
from ..status import Status
from .optimum import Optimum, changed
from .problem import Study
from .summary import Summary

FALSE_ALARMS = 0.004  # of one check, over all the subjects of a fit


def _score_statistic(point: Any, gradient: Any, fisher: Any, space: Any) -> Any:
    free = movable(point, space._replace(held=space.shared))
    return (gradient * solve_free(fisher, gradient, free)[0]).sum()


def baseline_shift(study: Study, optimum: Optimum, summary: Summary, counts: Any, left: Any) -> np.ndarray:
    """By how many standard errors each estimate moves when the initial values are estimated too, through one factor.

    It is 0 for a subject whose data do not clearly reject the factor of 1. The score test, which the fit has already
    paid for, picks the subjects to fit again.
    """
    space, shift = study.problem.space, np.zeros_like(optimum.point[:, :-1])
    threshold = np.full(len(shift), special.chdtri(1, FALSE_ALARMS / len(shift)))
    if (study.is_sd & ~study.shared).any():  # the F test, as a likelihood ratio
        df = left[:-1] - 1
        threshold = counts[:-1] * np.log1p(special.stdtrit(df, FALSE_ALARMS / len(shift) / 2) ** 2 / df)
    score = study.driver.quiet().map(
        _score_statistic, optimum.point, optimum.found.gradient, optimum.found.fisher, space
    )
    rows = np.flatnonzero((optimum.status == Status.OK) & (score > np.minimum(threshold / 2, counts[:-1] / 3)))
    if len(rows):
        released = changed(take(study.problem, rows), start=optimum.point[rows], held=np.zeros_like(space.held[rows]))
        again = study.refit(released, joint=False, size=1)
        rejects = (again.status == Status.OK) & (2 * (optimum.found.value[rows] - again.found.value) > threshold[rows])
        moved = (again.point - optimum.point[rows]) / np.sqrt(np.diagonal(summary.covariance[rows], axis1=1, axis2=2))
        moved = np.where(study.is_error, 0.0, np.nan_to_num(moved, posinf=0, neginf=0))
        shift[rows] = np.where(rejects[:, None], moved, 0.0)[:, :-1]
    return shift
