"""A model, a data set and observation models, put together as one objective for every subject."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..arrays import is_traced, namespace
from ..batch.driver import Driver
from ..batch.task import Padded
from ..data.dataset import Data
from ..errors import DataError, ModelError
from ..model.base import Model
from ..model.parameter import Parts, take_apart
from ..objective.likelihood import Likelihood, Problem
from ..objective.matching import match
from ..objective.observation import Measured, Observation
from ..objective.space import space_of
from ..solve.program import plan
from ..solve.settings import Solver
from .setup import count_true, driver_for, parameter_arguments, subject_arguments


@dataclasses.dataclass(frozen=True)
class Study:
    likelihoods: list[Likelihood]  # to try in turn; they differ in the way to advance
    problem: Problem  # as the driver's arguments
    parts: Parts  # of the model and the observation models together
    measured: list[Measured]
    counts: Any  # each subject's number of observations
    is_sd: list[bool]
    driver: Driver
    traced: bool

    @property
    def estimated(self) -> tuple[int, ...]:
        return self.likelihoods[0].estimated


def assemble(
    model: Model,
    data: Data,
    observe: Mapping[str, Observation],
    solver: Solver | None,
    pooled: bool,
    cores: int | None,
    progress: bool,
) -> Study:
    parts = take_apart(model)
    errors = {name: take_apart(it) for name, it in observe.items()} if isinstance(observe, Mapping) else {}
    names, values, settings = list(parts.names), list(parts.values), list(parts.settings)
    for output, error in errors.items():
        names += [f"{name}({output})" for name in error.names]
        values += error.values
        settings += error.settings
    priors = [(setting.omega, setting.prior and list(vars(setting.prior).values())) for setting in settings]
    traced = is_traced((values, priors, data))
    programs = plan(parts, data, solver, can_retry=not traced)
    measured = match(programs[0], data, observe)
    counts = sum((~namespace(it.value).isnan(it.value)).sum(axis=1) for it in measured)
    if not is_traced(counts) and not np.any(counts):
        raise DataError(f"{data.layout.source}: there are no observed values")
    for name, value, setting in zip(names, values, settings):
        if setting.per_subject and len(value) != len(data):
            raise ModelError(f"{name} has {len(value)} values, but the data have {len(data)} subjects")

    is_sd = [i >= len(parts.names) for i in range(len(names))]
    estimated = tuple(i for i, setting in enumerate(settings) if not setting.fixed)
    space = space_of([(names[i], values[i], settings[i], is_sd[i]) for i in estimated], len(data), pooled)
    whole, records = Parts(parts.skeleton, names, values, settings), count_true(data.kind)
    padded = jax.tree.map(lambda column: Padded(column, records, np.nan if column.dtype.kind == "f" else 0), measured)
    skeletons = tuple(error.skeleton for error in errors.values())
    return Study(
        [Likelihood(program, tuple(observe), skeletons, estimated) for program in programs],
        Problem(subject_arguments(programs[0], data), padded, parameter_arguments(whole), space),
        whole,
        measured,
        counts,
        is_sd,
        driver_for(programs[0], traced, cores, progress),
        traced,
    )
