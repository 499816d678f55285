"""A model, a data set and observation models, put together as one objective for every subject."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import is_traced, namespace
from ..batch.driver import Driver, with_retries
from ..data.dataset import Data
from ..errors import DataError, InputError, ModelError, suggest
from ..model.base import Model
from ..model.parameter import Parameter, Parts, take_apart
from ..objective.likelihood import Likelihood, Problem
from ..objective.matching import match
from ..objective.observation import Measured, Observation
from ..objective.space import space_of
from ..optimise.lbfgs import LBFGS
from ..optimise.levenberg import LevenbergMarquardt
from ..optimise.search import Optimiser
from ..solve.program import plan
from ..solve.settings import Solver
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
    is_sd: np.ndarray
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

    def refit(self, problem: Problem, **changes: Any) -> Optimum:
        """The optimum of each group of `problem`, from its start. `changes` are to the `Finder`."""
        finders = [dataclasses.replace(self.finder(likelihood), **changes) for likelihood in self.likelihoods]
        return with_retries(Finder.__call__, finders, problem, finders[0].stalled)[0]


def assemble(model: Model, data: Data, observe: Mapping[str, Observation], options: Settings) -> Study:
    parts, pooled = take_apart(model), options.method == "pooled"
    errors = {name: take_apart(it) for name, it in observe.items()} if isinstance(observe, Mapping) else {}
    names, values, settings = list(parts.names), list(parts.values), list(parts.settings)
    sds: dict[int, str] = {}  # position -> output
    for output, error in errors.items():
        sds |= {
            len(names) + i: output for i, name in enumerate(error.names) if name in getattr(observe[output], "sds", ())
        }
        names += [f"{name}({output})" for name in error.names]
        values += error.values
        settings += error.settings
    traced = is_traced((values, [(it.omega, it.prior and it.prior.numbers()) for it in settings], data))
    programs = plan(parts, data, options.solver, can_retry=not traced)
    measured = match(programs[0], data, observe)
    counts = sum((~namespace(it.value).isnan(it.value)).sum(axis=1) for it in measured)
    if not is_traced(counts) and not np.any(counts):
        raise DataError(f"{data.layout.source}: there are no observed values")
    for name, value, setting in zip(names, values, settings):
        if setting.per_subject and len(value) != len(data):
            raise ModelError(f"{name} has {len(value)} values, but the data have {len(data)} subjects")
    for i in programs[0].lags:  # a negative lag cannot be solved, whatever the value it starts from
        if settings[i].lower is None and not settings[i].kept_positive:
            settings[i] = dataclasses.replace(settings[i], lower=0.0)
    whole = guess_values(Parts(parts.skeleton, names, values, settings), data, dict(zip(observe, measured)), pooled)

    estimated = tuple(i for i, setting in enumerate(settings) if not setting.fixed)
    releases = (
        options.checks and not traced and bool(estimated and programs[0].assumed) and not programs[0].way.has_adjoint
    )
    extended = Parts(
        parts.skeleton, *([*old, *[new] * releases] for old, new in zip(whole[1:], ("", np.ones(()), Parameter(1.0))))
    )
    moving = (*estimated, *[len(names)] * releases)
    space = space_of([(extended.names[i], extended.values[i], extended.settings[i]) for i in moving], len(data), pooled)
    entries = np.array(
        [i for i in moving for _ in range(math.prod(extended.values[i].shape[extended.settings[i].per_subject :]))], int
    )
    shared = np.array([i < len(names) and (pooled or settings[i].shared) for i in entries], bool)
    space = space._replace(
        **{key: np.tile(row, (len(data), 1)) for key, row in (("shared", shared), ("held", entries == len(names)))}
    )
    skeletons, free_sds = tuple(it.skeleton for it in errors.values()), {sds[i] for i in estimated if i in sds}
    return Study(
        settings=options,
        likelihoods=[
            Likelihood(it, tuple(observe), skeletons, moving, tuple(o in free_sds for o in observe)) for it in programs
        ],
        problem=Problem(
            subject_arguments(programs[0], data),
            padded(measured, count_true(data.kind)),
            parameter_arguments(extended),
            space,
        ),
        parts=whole,
        estimated=estimated,
        measured=measured,
        counts=counts,
        shared=shared,
        is_error=entries >= len(parts.names),
        is_sd=np.isin(entries, list(sds)),
        releases=releases,
        driver=driver_for(programs[0], traced, options.cores, options.progress),
        traced=traced,
    )
