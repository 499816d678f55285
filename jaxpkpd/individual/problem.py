"""A model, a data set and observation models, put together as one objective for every subject."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import is_traced, namespace
from ..batch.checkpoint import code_of
from ..batch.driver import Driver, with_retries
from ..data.dataset import Data
from ..errors import DataError, InputError, suggest
from ..model.base import Model
from ..model.parameter import Parameter, Parts, take_apart
from ..objective.likelihood import Likelihood, Problem
from ..objective.matching import check_observe, match
from ..objective.observation import Measured, Observation, count_values
from ..objective.space import space_of
from ..optimise.lbfgs import LBFGS
from ..optimise.levenberg import LevenbergMarquardt
from ..optimise.search import Optimiser
from ..solve.planning import plan
from ..solve.settings import Solver
from .entries import Entries
from .optimum import Finder, Optimum
from .setup import count_true, driver_for, padded, parameter_arguments, subject_arguments
from .starts import guess_values

MAX_STARTS = 1_000
_CHOICES = {"method": ("individual", "pooled"), "information": ("expected", "observed", "sandwich")}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `fit`."""

    method: str = "individual"
    starts: int | None = None
    optimiser: Optimiser | None = None
    information: str = "expected"
    checks: bool = False
    solver: Solver | None = None
    cores: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f'there is no {name} "{value}"{suggest(value, allowed)}')
        if self.starts is not None and not (isinstance(self.starts, int) and 1 <= self.starts <= MAX_STARTS):
            raise InputError(f"starts must be a whole number from 1 to {MAX_STARTS}, not {self.starts!r}")
        if not isinstance(self.optimiser, Optimiser | None):
            raise InputError(f"optimiser must be LevenbergMarquardt() or LBFGS(), not {self.optimiser!r}")


@dataclasses.dataclass(frozen=True)
class Study:
    """Arrays over entries have one for each estimated number, and a last for the baseline's factor if `releases`."""

    settings: Settings
    likelihoods: list[Likelihood]  # to try in turn; they differ in the way to advance
    problem: Problem  # as the driver's arguments
    parts: Parts  # of the model and the observation models together
    estimated: tuple[int, ...]  # positions in `parts`
    measured: list[Measured]
    counts: Any  # each subject's number of observations
    shared: np.ndarray
    is_error: np.ndarray  # whether an entry belongs to an observation model
    is_sd: np.ndarray  # or a correlation time, which a fit underestimates in the same way
    correlated: bool  # whether a correlation time is estimated
    releases: bool  # whether the assumed initial values have a factor, held at 1, so that they can be checked
    driver: Driver
    traced: bool

    def finder(self, likelihood: Likelihood) -> Finder:
        way, optimiser, joint = likelihood.program.way, self.settings.optimiser, bool(self.shared.any())
        if way.has_adjoint and isinstance(optimiser, LevenbergMarquardt):
            raise InputError(
                'Levenberg-Marquardt needs forward sensitivities, not an adjoint; use LBFGS() or Solver("fused")'
            )
        optimiser = optimiser or (LBFGS() if way.has_adjoint else LevenbergMarquardt())
        optimiser = dataclasses.replace(optimiser, tolerance=optimiser.tolerance or way.precision)
        return Finder(self.driver, likelihood, optimiser, joint, len(self.counts) if joint else 1, self.traced)

    def about(self) -> tuple[str, str]:
        """What decides a fit beside the arrays of its problem, for a checkpoint."""
        likelihood, settings = self.likelihoods[0], dataclasses.replace(self.settings, cores=None, progress=True)

        def computed(problem: Problem) -> Any:
            return likelihood(*problem[:3]), likelihood.constants(problem.space.start, problem)[0]

        return code_of(computed, self.problem), repr((settings, self.estimated))

    def entries(self, constants: bool = True) -> Entries:
        shapes = {self.parts.names[i]: self.parts.shape(i) for i in self.estimated}
        return Entries.of(shapes, self.likelihoods[0].program.constants if constants else (), self.parts.names)

    def refit(self, problem: Problem, **changes: Any) -> Optimum:
        """The optimum of each group of `problem`, from its start. `changes` are to the `Finder`."""
        finders = [dataclasses.replace(self.finder(likelihood), **changes) for likelihood in self.likelihoods]
        return with_retries(Finder.__call__, finders, problem, finders[0].stalled)[0]


def _all_parameters(parts: Parts, observe: Mapping[str, Observation]) -> tuple[Parts, dict[int, str]]:
    """The model's parameters, then each observation model's; and the output of each position that is an SD."""
    sds: dict[int, str] = {}
    for output, observation in observe.items():
        own = take_apart(observation)
        sds |= {len(parts.names) + i: output for i, name in enumerate(own.names) if name in observation.sds}
        parts = parts.extended([f"{name}({output})" for name in own.names], own.values, own.settings)
    return parts, sds


def _with_lags_bounded(parts: Parts, lags: frozenset[int]) -> Parts:
    """A negative lag cannot be solved, so a lag is bounded even if it starts from 0."""
    unbounded = {i for i in lags if parts.settings[i].lower is None and not parts.settings[i].kept_positive}
    settings = [dataclasses.replace(it, lower=0.0) if i in unbounded else it for i, it in enumerate(parts.settings)]
    return parts._replace(settings=settings)


def _smallest(observe: Mapping[str, Observation], measured: list[Measured]) -> Any:
    xp, relative = namespace(measured), [it.value for it, error in zip(measured, observe.values()) if error.is_relative]
    values = abs(xp.concatenate(relative, axis=1)) if relative else None
    return None if values is None else xp.where(values > 0, values, np.inf).min(axis=1)


def assemble(
    model: Model, data: Data, observe: Mapping[str, Observation], options: Settings, can_retry: bool = True
) -> Study:
    check_observe(observe)
    model_parts, pooled = take_apart(model), options.method == "pooled"
    parts, sds = _all_parameters(model_parts, observe)
    traced = is_traced((parts.values, [(it.omega, it.prior and it.prior.numbers()) for it in parts.settings], data))
    programs = plan(model_parts, data, options.solver, can_retry=can_retry and not traced)
    program, measured = programs[0], match(programs[0], data, observe)
    parts.check_subjects(len(data))
    counts = count_values(measured)
    if not is_traced(counts) and not np.any(counts):
        raise DataError(f"{data.layout.source}: there are no observed values")
    parts = guess_values(_with_lags_bounded(parts, program.lags), data, dict(zip(observe, measured)), pooled)

    estimated, factor = tuple(i for i, setting in enumerate(parts.settings) if not setting.fixed), len(parts.names)
    releases = bool(options.checks and estimated and program.assumed) and not traced and not program.way.has_adjoint
    whole, moving = parts, estimated
    if releases:
        whole, moving = parts.extended(["baseline factor"], [np.ones(())], [Parameter(1.0)]), (*estimated, factor)
    space = space_of([(whole.names[i], whole.values[i], whole.settings[i]) for i in moving], len(data), pooled)
    owner = np.repeat(np.array(moving, int), [math.prod(whole.shape(i)) for i in moving])  # of each entry
    shared = np.array([i != factor and (pooled or whole.settings[i].shared) for i in owner], bool)
    space = space._replace(shared=np.tile(shared, (len(data), 1)), held=np.tile(owner == factor, (len(data), 1)))

    is_correlation = np.array([whole.names[i].startswith("correlation_time(") for i in owner], bool)
    skeletons = tuple(take_apart(observation).skeleton for observation in observe.values())
    free_sds = tuple(output in {sds.get(i) for i in estimated} for output in observe)
    columns = padded(measured, count_true(data.kind))
    subject = subject_arguments(program, data)._replace(smallest=_smallest(observe, measured))
    return Study(
        settings=options,
        likelihoods=[Likelihood(it, tuple(observe), skeletons, moving, free_sds) for it in programs],
        problem=Problem(subject, columns, parameter_arguments(whole), space),
        parts=parts,
        estimated=estimated,
        measured=measured,
        counts=counts,
        shared=shared,
        is_error=owner >= len(model_parts.names),
        is_sd=np.isin(owner, list(sds)) | is_correlation,
        correlated=bool(is_correlation.any()),
        releases=releases,
        driver=driver_for(program, traced, options.cores, options.progress),
        traced=traced,
    )
