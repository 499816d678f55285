"""A model, a data set and observation models as a population.

A subject's point is u = centre + L z, with z standard normal, in the coordinates of `objective.space`. The population's
own point θ holds the typical values in those coordinates, then the numbers of each block of L. Nothing divides by L,
so a variance can fall to 0.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from ..batch.checkpoint import Entry
from ..batch.resident import Resident
from ..batch.running import current
from ..batch.task import Common
from ..data.dataset import Data
from ..individual import problem as individual
from ..model.base import Model
from ..model.parameter import Parameter
from ..objective.continuous import HALF_LOG_2PI, Continuous
from ..objective.likelihood import Likelihood, Problem
from ..objective.observation import Observation
from ..objective.space import LOG, Space
from .settings import Settings
from .variability import Block, Cells


def _penalty(space: Space, theta: Array, _: Array) -> Any:
    return space.penalty(theta, space.shared)


@dataclasses.dataclass(frozen=True)
class Population:
    settings: Settings
    model: Model  # as it was given
    solved: Model  # with the occasions' effects, if any
    observe: Mapping[str, Observation]
    data: Data  # with the occasions numbered
    occasions: np.ndarray  # how many each subject has
    study: individual.Study
    likelihoods: list[Likelihood]  # to try in turn
    problem: Problem  # as the driver's arguments
    coordinates: Space  # of a subject's point
    owners: np.ndarray  # for each coordinate but the twins, its position in `study.parts`
    spread: np.ndarray  # (typical values, coordinates): centre = typical values @ spread
    blocks: list[Block]
    cells: Cells
    space: Space  # of θ
    labels: list[str]  # of θ
    parameters: list[tuple[str, Any, Parameter]]  # the typical values, as `space_of` takes them
    sds: np.ndarray  # the coordinates that are the logarithm of an error's SD, the same for all subjects

    @property
    def typical(self) -> int:
        """How many typical values θ begins with."""
        return len(self.spread)

    @property
    def precision(self) -> float:
        return self.likelihoods[0].program.way.precision

    @functools.cached_property
    def spans(self) -> list[tuple[Block, slice]]:
        """Each block, and where its numbers lie in θ."""
        edges = itertools.accumulate((len(block.labels()) for block in self.blocks), initial=self.typical)
        return list(zip(self.blocks, itertools.starmap(slice, itertools.pairwise(edges))))

    def centre_and_factor(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of `theta`."""
        rows, columns, sources, effects = self.cells
        factor = np.zeros((len(theta), self.spread.shape[1], effects))
        factor[:, rows, columns] = self.space.natural(theta)[0][:, self.typical + sources]
        return theta[:, : self.typical] @ self.spread, factor

    def each_subject(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the factor of one θ, with a row for each subject."""
        centre, factor = (
            np.broadcast_to(it, (len(self.data), *it.shape[1:])) for it in self.centre_and_factor(theta[None])
        )
        return centre, factor

    @functools.cached_property
    def subjects(self) -> Resident:
        return Resident(self.problem, len(self.data), self.settings.cores)

    @functools.cached_property
    def resident_space(self) -> Resident:
        """For compiled functions of θ."""
        return Resident(Common(self.space), 1, 1)

    def checkpoint(self) -> Entry:
        """Where the stages of this population's fit keep their place."""

        def depends_on() -> Any:
            settings = dataclasses.replace(self.settings, cores=None, progress=True)
            # Text is known at once, but a class only by tracing it.
            code = self.model.equations.text if hasattr(self.model, "equations") else self.study.about()
            about = settings, self.labels, {name: type(it).__name__ for name, it in self.observe.items()}
            return code, repr(about), self.data, self.study.parts.values, self.space

        return current().checkpoint.entry(depends_on)

    def prior_terms(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Minus the log prior at each row of `theta`, its gradient, and its information."""
        if any(np.any(it) for it in (self.space.weight, self.space.a, self.space.b, self.space.c, self.space.d)):
            return self.resident_space.map(_penalty, np.zeros(len(theta)), theta)
        return np.zeros(len(theta)), np.zeros_like(theta), np.zeros((*theta.shape, theta.shape[1]))

    def varying(self, by_occasion: bool) -> tuple[list[str], np.ndarray]:
        """The parameters that have one kind of effect, and the coordinate of each one's first."""
        blocks = [block for block in self.blocks if block.by_occasion == by_occasion]
        return [name for it in blocks for name in it.names], np.array([k for it in blocks for k in it.entries[0]], int)

    def occasion_column(self, data: Data) -> str | None:
        """Other data than the study's can do without it."""
        name = self.settings.occasion
        return name if name and name.lower() in getattr(data, "columns", ()) else None

    def by_record(self, columns: Sequence[Any]) -> np.ndarray:
        """An array along the records for each output, as one (rows, records, outputs) array."""
        return np.stack([np.asarray(it)[:, : self.data.time.shape[1]] for it in columns], axis=-1)

    @property
    def observed(self) -> np.ndarray:
        """(subjects, records, outputs): the values, NaN where there is none."""
        return self.by_record([it.value for it in self.study.measured])

    @property
    def censoring(self) -> np.ndarray:
        """Of each of `observed`; 0 for a value that is not censored."""
        censoring = self.study.measured[0].censoring
        return np.broadcast_to(0 if censoring is None else np.asarray(censoring)[..., None], self.present.shape)

    def observed_as(self, kind: type) -> np.ndarray:
        """For each output, whether its observation model is of this kind."""
        return np.array([isinstance(it, kind) for it in self.observe.values()])

    @functools.cached_property
    def present(self) -> np.ndarray:
        """(subjects, records, outputs): where there is an observation."""
        return ~np.isnan(self.observed)

    @functools.cached_property
    def constants(self) -> np.ndarray:
        """Each subject's 2π terms in −2 × log-likelihood, which NONMEM leaves out."""
        return 2 * HALF_LOG_2PI * (self.present & self.observed_as(Continuous) & (self.censoring == 0)).sum(axis=(1, 2))

    @property
    def is_error(self) -> np.ndarray:
        """For each typical value, whether it belongs to an observation model."""
        return self.owners[: self.typical] >= len(self.study.parts.skeleton.places)

    @property
    def is_sd(self) -> np.ndarray:
        """For each entry of θ, whether it is the logarithm of an error's SD or of a number on the diagonal of L."""
        entries = np.arange(len(self.labels))
        return (self.space.scale == LOG) & (
            (entries >= self.typical) | np.isin(entries, self.sds[self.sds < self.typical])
        )

    @property
    def can_draw(self) -> bool:
        return all(type(it).draw is not Observation.draw for it in self.observe.values())

    @property
    def second_order(self) -> bool:
        """Whether a subject's curvature is its likelihood's Hessian, rather than its Fisher matrix."""
        return self.settings.method == "laplace" or not all(it.has_fisher for it in self.observe.values())

    def chain(self, theta: np.ndarray) -> np.ndarray:
        """(rows, coordinates and cells, θ): the derivatives of the centre, and of the cells of L."""
        size, sources = self.spread.shape[1], self.typical + self.cells.sources
        chain = np.zeros((len(theta), size + len(sources), theta.shape[1]))
        chain[:, :size, : self.typical] = self.spread.T
        chain[:, size + np.arange(len(sources)), sources] = self.space.natural(theta)[1][:, sources]
        return chain

    def described(self, theta: np.ndarray) -> np.ndarray:
        """The values that go with `labels`: typical values, SDs and correlations."""
        values = self.space.natural(theta)[0]
        parts = (it.described(values[..., span]) for it, span in self.spans)
        return np.concatenate([values[..., : self.typical], *parts], axis=-1)
