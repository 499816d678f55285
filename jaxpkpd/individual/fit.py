"""`fit`: maximum likelihood and MAP estimates, per subject or pooled."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import namespace
from ..batch.driver import with_retries
from ..batch.traced import in_float64
from ..data.dataset import Data
from ..model.base import Model
from ..objective.likelihood import Likelihood, Problem
from ..objective.observation import Observation
from ..optimise.search import Optimiser
from ..report.tables import describe_ways
from ..solve.settings import Solver
from ..status import Status, failed
from .baseline import baseline_shift
from .implicit import differentiable
from .multistart import Rivals, from_many_starts
from .optimum import Optimum
from .problem import Settings, Study, assemble
from .result import Description, Fit
from .summary import Summary, degrees_of_freedom, summarise

DEFAULT_STARTS = 8
_PART = 2**15  # subjects times starts


def fit(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    method: str = "individual",
    starts: int | None = None,
    optimiser: Optimiser | None = None,
    information: str = "expected",
    checks: bool = True,
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
) -> Fit:
    """Estimate the parameters that are not fixed: by maximum likelihood, or as the MAP where they have priors.

    Args:
        observe: An observation model for each observed output, in DVID order.
        method: `"individual"` gives each subject its own value of all that is not `shared`; `"pooled"` shares all.
        starts: How many starting points to try, the first being the model's own values. By default 8, or 1 for a
            model with many weights.
        optimiser: `LevenbergMarquardt()` or `LBFGS()`.
        information: What the standard errors come from: `"expected"`, `"observed"` or `"sandwich"`.
        checks: Test the residuals and the assumed initial values; see `Fit.warnings`.
        solver, cores, progress: As for `simulate`.

    A subject that cannot be fitted gets NaN and a status. Works under `jit`, `vmap` and `grad`.

    >>> import jaxpkpd as pk
    >>> data = pk.read_data({"TIME": [0, 1, 2, 4], "DV": [10.2, 5.9, 3.8, 1.3]})
    >>> model = pk.from_equations("y = y0 * exp(-k * t)", y0=8.0, k=0.3)
    >>> pk.fit(model, data, observe={"y": pk.Normal(additive=0.2)})["k"].round(3)
    array([0.512])
    """
    study = assemble(
        model, data, observe, Settings(method, starts, optimiser, information, checks, solver, cores, progress)
    )
    starts = starts or default_starts(study)
    if not all(observation.has_fisher for observation in observe.values()):
        information = "observed sandwich" if information == "sandwich" else "observed"
    # Where all is shared, a sandwich can allow for a subject's observations going together.
    clusters = len(data) if "sandwich" in information and method == "pooled" and len(data) > len(study.shared) else 0

    def run(likelihood: Likelihood, problem: Problem) -> tuple[Optimum, Rivals | None, Summary]:
        finder = study.finder(likelihood)

        def search(problem: Problem) -> tuple[Optimum, Rivals | None]:
            return (
                (finder(problem), None) if starts == 1 else from_many_starts(finder, problem, starts, ~study.is_error)
            )

        optimum, rivals = differentiable(search, finder, likelihood, problem) if study.traced else search(problem)
        return (
            optimum,
            rivals,
            summarise(study.driver.quiet(), likelihood, problem, optimum, finder.joint, information, clusters),
        )

    def in_any_way(problem: Problem) -> Any:
        return with_retries(
            lambda likelihood, problem: in_float64(functools.partial(run, likelihood), problem),
            study.likelihoods,
            problem,
            stalled=lambda results: study.finder(study.likelihoods[0]).stalled(results[0]),
        )

    with np.errstate(all="ignore"):  # a failed subject's NaNs are expected
        (optimum, rivals, summary), used = (
            in_any_way(study.problem)
            if study.shared.any()
            else study.driver.in_parts(in_any_way, study.problem, max(1, _PART // starts), study.about)
        )
        way = study.driver.describe(describe_ways([it.program.way.name for it in study.likelihoods], used))
        return _result(study, (model, data, observe), optimum, rivals, summary, way, clusters)


def default_starts(study: Study) -> int:
    return 1 if study.likelihoods[0].program.way.has_adjoint or study.is_error.all() else DEFAULT_STARTS


def _verdicts(study: Study, optimum: Optimum, summary: Summary, too_few: Any) -> tuple[Any, Any]:
    """The status of each subject, and of each of its entries."""
    xp, status = namespace(optimum, summary), optimum.status
    status = xp.where(
        too_few & (~failed(status) | (status == Status.SD_COLLAPSED)), Status.TOO_FEW_OBSERVATIONS, status
    )
    status = xp.where(study.counts == 0, Status.NO_OBSERVATIONS, status)
    entries = xp.where((failed(status) | (status == Status.NOT_CONVERGED))[:, None], status[:, None], summary.status)
    no_maximum = ((entries == Status.RUNS_TO_ZERO) | (entries == Status.RUNS_AWAY)).any(axis=1)
    return xp.where((status == Status.OK) & no_maximum, Status.NO_MAXIMUM, status).astype(np.int32), entries.astype(
        np.int32
    )


def _result(
    study: Study, inputs: Any, optimum: Optimum, rivals: Rivals | None, summary: Summary, way: str, clusters: int
) -> Fit:
    """Apply what needs all subjects at once: the degrees of freedom, and each subject's last word."""
    (model, data, observe), xp, parts = inputs, namespace(optimum, summary), study.parts
    size, constants = len(study.shared) - study.releases, study.likelihoods[0].program.constants
    shown = np.r_[:size, len(study.shared) : len(study.shared) + len(constants)]
    has_sd, own_sd = study.is_sd.any(), (study.is_sd & ~study.shared).any()

    counts, left = degrees_of_freedom(summary, study.counts, study.shared[None], study.is_error)
    by_subject = np.append(~study.shared[:size], [not study.shared[:size].all()] * len(constants)).astype(bool) & own_sd
    n, df = (xp.where(by_subject[None], each[:-1, None], each[-1]) for each in (counts, left))
    if study.correlated:  # an estimated correlation at least triples the variance of an estimated variance
        n, df = n - df * 2 / 3, df / 3
    is_small_sample = has_sd or study.settings.information == "sandwich"
    inflation = xp.sqrt(n / df) if is_small_sample and not clusters else xp.ones_like(df)
    status, entry_status = _verdicts(study, optimum, summary, has_sd & ((left[:-1] if own_sd else left[-1]) < 1e-6))

    def unless_failed(array: Any) -> Any:
        return xp.where(failed(status).reshape(-1, *[1] * (array.ndim - 1)), np.nan, array)

    scaled = inflation[:, :size, None] * inflation[:, None, :size]
    return Fit(
        entries=unless_failed(summary.estimate[:, shown]),
        entry_se=xp.where(entry_status[:, shown] == Status.OK, summary.se[:, shown] * inflation, np.nan),
        entry_status=entry_status[:, shown],
        n=n,
        df=xp.full_like(df, clusters - 1) if clusters else df if is_small_sample else xp.full_like(df, np.inf),
        spare=left[:-1],
        point=optimum.point,
        point_covariance=jax.tree.map(lambda it: unless_failed(it[:, :size, :size] * scaled), summary.covariance),
        status=status,
        log_likelihood=unless_failed(summary.log_likelihood),
        objective=unless_failed(optimum.found.value),
        iterations=optimum.iterations,
        predicted=[unless_failed(column[:, : data.time.shape[1]]) for column in summary.predicted],
        weighted_residual=[unless_failed(column[:, : data.time.shape[1]]) for column in summary.weighted_residual],
        measured=study.measured,
        space=study.problem.space,
        rivals=rivals,
        baseline_shift=baseline_shift(study, optimum, summary, counts, left) if study.releases else None,
        values=parts.values,
        initial_model=model,
        observations=tuple(observe.values()),
        data=data,
        description=Description(
            names=tuple(parts.names),
            shapes=tuple(map(parts.shape, range(len(parts.names)))),
            estimated=study.estimated,
            shared=tuple(study.shared[:size].tolist()),
            is_sd=tuple(study.is_sd[:size].tolist()),
            constants=constants,
            outputs=tuple(observe),
            way=way,
            settings=study.settings,
        ),
    )
