"""`objective`: what a fit minimises, as one number for a user's own optimiser."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from ..arrays import namespace
from ..batch.driver import with_retries
from ..data.dataset import Data
from ..model.base import Model
from ..model.parameter import require_values, take_apart
from ..objective.observation import Observation
from ..solve.settings import Solver
from ..status import Status
from .problem import Settings, assemble


def _penalty(space: Any, counted: Array) -> Array:
    return space.penalty(space.start, counted)[0]


def objective(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
) -> Any:
    """Minus the log-likelihood of all subjects at the model's values, less the log priors without their constants.

    A prior counts once for each subject, or once in all if its parameter is shared. The result is NaN if a
    subject cannot be solved; `simulate` says why. Works under `jit`, `vmap`, `grad`, `jvp` and `hessian`, and
    gives the true derivative for every value, fixed or not.

    >>> import jaxpkpd as pk
    >>> model, data = pk.from_equations("y = mean", mean=85.0), pk.read_data({"TIME": [0], "DV": [84]})
    >>> round(float(pk.objective(model, data, observe={"y": pk.Normal(additive=4.0)})), 6)
    2.336483
    """
    require_values(take_apart(model))
    study = assemble(model, data, observe, Settings(solver=solver, cores=cores, progress=progress))
    (misfit, _), _ = with_retries(
        lambda likelihood, problem: study.driver.map(likelihood, *problem),
        study.likelihoods,
        study.problem[:3],
        stalled=lambda results: results[1] == Status.TOO_MANY_STEPS,
    )
    if all(study.parts.settings[i].omega is None and study.parts.settings[i].prior is None for i in study.estimated):
        return misfit.sum()
    space = study.problem.space
    counted = namespace(study.counts).where(space.shared, np.arange(len(data))[:, None] == 0, study.counts[:, None] > 0)
    return misfit.sum() + dataclasses.replace(study.driver, native_derivatives=True).map(_penalty, space, counted).sum()
