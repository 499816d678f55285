"""`fit`: maximum likelihood and MAP estimates, per subject or pooled."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import namespace
from ..batch.driver import with_retries
from ..batch.traced import in_float64
from ..data.dataset import Data
from ..errors import InputError, suggest
from ..model.base import Model
from ..objective.likelihood import Likelihood, Problem
from ..objective.observation import Observation
from ..optimise.lbfgs import LBFGS
from ..optimise.levenberg import LevenbergMarquardt
from ..optimise.search import Optimiser
from ..report.tables import describe_ways
from ..solve.settings import Solver
from ..status import Status, failed
from .implicit import differentiable
from .optimum import Finder, Optimum
from .problem import Study, assemble
from .result import Description, Fit
from .summary import Summary, degrees_of_freedom, summarise

METHODS, INFORMATION = ("individual", "pooled"), ("expected", "observed")
MAX_STARTS = 1_000


def fit(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    method: str = "individual",
    starts: int = 1,
    optimiser: Optimiser | None = None,
    information: str = "expected",
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
) -> Fit:
    """Estimate the parameters that are not fixed: by maximum likelihood, or as the MAP where they have priors.

    Args:
        observe: An error model for each observed output, in DVID order.
        method: `"individual"` gives each subject its own value of all that is not `shared`; `"pooled"` shares all.
        starts: How many starting points to try, keeping the best result. The first is the model's own values.
        optimiser: `LevenbergMarquardt()` or `LBFGS()`.
        information: Whether standard errors come from the `"expected"` or the `"observed"` information.
        solver, cores, progress: As for `simulate`.

    A subject that cannot be fitted gets NaN and a status. Works under `jit`, `vmap` and `grad`.

    >>> import jaxpkpd as pk
    >>> data = pk.read_data({"TIME": [0, 1, 2, 4], "DV": [10.2, 5.9, 3.8, 1.3]})
    >>> model = pk.from_equations("y = y0 * exp(-k * t)", y0=8.0, k=0.3)
    >>> pk.fit(model, data, observe={"y": pk.Normal(additive=0.2)})["k"].round(3)
    array([0.512])
    """
    for name, value, allowed in (("method", method, METHODS), ("information", information, INFORMATION)):
        if value not in allowed:
            raise InputError(f'there is no {name} "{value}"{suggest(value, allowed)}')
    if not isinstance(starts, int) or not 1 <= starts <= MAX_STARTS:
        raise InputError(f"starts must be a whole number from 1 to {MAX_STARTS}, not {starts!r}")
    if not isinstance(optimiser, Optimiser | None):
        raise InputError(f"optimiser must be LevenbergMarquardt() or LBFGS(), not {optimiser!r}")
    study = assemble(model, data, observe, solver, method == "pooled", cores, progress)
    joint = any(study.parts.settings[i].shared or method == "pooled" for i in study.estimated)

    def find_and_summarise(likelihood: Likelihood, problem: Problem) -> tuple[Optimum, Summary]:
        finder = Finder(study.driver, likelihood, _tuned(optimiser, likelihood), joint, starts, study.traced)
        optimum = differentiable(finder, problem) if study.traced else finder(problem)
        return optimum, summarise(study.driver.quiet(), likelihood, problem, optimum, joint, information == "observed")

    def run(likelihood: Likelihood, problem: Problem) -> tuple[Optimum, Summary]:
        return in_float64(lambda problem: find_and_summarise(likelihood, problem), problem)

    def stalled(results: tuple[Optimum, Summary]) -> Any:
        gave_up = results[0].out_of_steps & ((results[0].status == Status.NOT_CONVERGED) | failed(results[0].status))
        return gave_up | (joint & gave_up.any())

    with np.errstate(all="ignore"):  # a failed subject's NaNs are expected
        (optimum, summary), used = with_retries(run, study.likelihoods, study.problem, stalled)
        way = describe_ways([likelihood.program.way.name for likelihood in study.likelihoods], used)
        return _result(study, model, data, optimum, summary, way, method, joint)


def _tuned(optimiser: Optimiser | None, likelihood: Likelihood) -> Optimiser:
    way = likelihood.program.way
    if way.has_adjoint and isinstance(optimiser, LevenbergMarquardt):
        raise InputError(
            'Levenberg-Marquardt needs forward sensitivities, not an adjoint; use LBFGS(), or Solver("fused")'
        )
    optimiser = optimiser or (LBFGS() if way.has_adjoint else LevenbergMarquardt())
    return dataclasses.replace(optimiser, tolerance=optimiser.tolerance or way.precision)


def _result(
    study: Study, model: Model, data: Data, optimum: Optimum, summary: Summary, way: str, method: str, joint: bool
) -> Fit:
    """Apply what needs all subjects at once: the degrees of freedom, and each subject's last word."""
    xp, parts, space = namespace(optimum, summary), study.parts, study.problem.space
    shapes = [np.shape(value)[setting.per_subject :] for value, setting in zip(parts.values, parts.settings)]
    entries = [i for i in study.estimated for _ in range(math.prod(shapes[i]))]
    is_sd = np.array([study.is_sd[i] for i in entries], bool)
    shared = np.array([parts.settings[i].shared or method == "pooled" for i in entries], bool)
    own_sd, constants = bool((is_sd & ~shared).any()), study.likelihoods[0].program.constants

    counts, left = degrees_of_freedom(summary, study.counts, shared, is_sd)
    by_subject = np.append(~shared, [not shared.all()] * len(constants)).astype(bool) & own_sd
    n, df = (xp.where(by_subject, each[:-1, None], each[-1]) + 0 * summary.status for each in (counts, left))
    too_few = is_sd.any() & ((left[:-1] if own_sd else left[-1]) < 1e-6)
    status = optimum.status
    status = xp.where(
        too_few & (~failed(status) | (status == Status.SD_COLLAPSED)), Status.TOO_FEW_OBSERVATIONS, status
    )
    status = xp.where(study.counts == 0, Status.NO_OBSERVATIONS, status)
    row_status = xp.where(
        failed(status)[:, None] | (status == Status.NOT_CONVERGED)[:, None], status[:, None], summary.status
    )
    no_maximum = (row_status == Status.RUNS_TO_ZERO) | (row_status == Status.RUNS_AWAY)
    status = xp.where((status == Status.OK) & no_maximum.any(axis=1), Status.NO_MAXIMUM, status)

    def unless_failed(array: Any) -> Any:
        return xp.where(failed(status).reshape(-1, *[1] * (array.ndim - 1)), np.nan, array)

    inflation = xp.sqrt(n / df) if is_sd.any() else xp.ones_like(df)
    size, records = len(entries), data.time.shape[1]
    scaled = inflation[:, :size, None] * inflation[:, None, :size]
    return Fit(
        entries=unless_failed(summary.estimate),
        entry_se=xp.where(row_status == Status.OK, summary.se * inflation, np.nan),
        entry_status=row_status.astype(np.int32),
        df=df if is_sd.any() else xp.full_like(df, np.inf),
        covariance=jax.tree.map(lambda it: unless_failed(it * scaled), summary.covariance),
        status=status.astype(np.int32),
        log_likelihood=unless_failed(summary.log_likelihood),
        objective=unless_failed(optimum.found.value),
        iterations=optimum.iterations,
        predicted=[unless_failed(column[:, :records]) for column in summary.predicted],
        weighted_residual=[unless_failed(column[:, :records]) for column in summary.weighted_residual],
        measured=study.measured,
        bounds=(space.scale, space.low, space.high),
        values=parts.values,
        initial_model=model,
        data=data,
        description=Description(
            names=tuple(parts.names),
            shapes=tuple(shapes),
            estimated=study.estimated,
            shared=tuple(shared.tolist()),
            constants=constants,
            outputs=study.likelihoods[0].names,
            method=method,
            way=way,
            omega_unused=method == "pooled" and any(parts.settings[i].omega is not None for i in study.estimated),
        ),
    )
