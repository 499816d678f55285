"""A model, a data set and observation models, put together as a population.

A subject's point is u = centre + L z, with z standard normal, in the coordinates of `objective.space`. The population's
own point θ holds the typical values in those coordinates, then the numbers of each block of L. Nothing divides by L,
so a variance can fall to 0.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from ..batch.resident import Resident
from ..batch.task import Common
from ..data.dataset import Data
from ..errors import InputError, ModelError, listed, suggest
from ..individual import problem as individual
from ..model.base import Model
from ..model.parameter import Parameter, Parts, paths, take_apart
from ..objective.continuous import HALF_LOG_2PI, Continuous
from ..objective.likelihood import Likelihood, Problem
from ..objective.observation import Measured, Observation
from ..objective.space import LINEAR, LOG, Space, entries_of, space_of
from ..solve.program import Subject
from .occasions import Shifted, WithOccasions, effect_name, numbered
from .settings import Settings
from .variability import Block, Cells, Effect, blocks_of, spans

MAX_COORDINATES = 200
_FLOOR = 3e-4  # of an SD on the log scale: its variance no longer matters, but its gradient can still lift it


class _Coordinates(Space):
    """A subject's. The population supplies the prior, and the bounds hold for typical values alone."""

    def penalty(self, u: Array, counted: Any) -> Any:
        return 0.0, 0.0, 0.0


@dataclasses.dataclass(frozen=True)
class _WithoutInteraction(Likelihood):
    """The error's size follows the typical subject. The values end with its twin of each that `varies`."""

    varies: tuple[int, ...] = ()

    def predict(self, values: Sequence[Any], subject: Subject) -> tuple[list[Array], Array]:
        own, twins = values[: -len(self.varies)], dict(zip(self.varies, values[-len(self.varies) :]))
        predictions, status = super().predict(own, subject)
        typical, other = super().predict([twins.get(i, value) for i, value in enumerate(own)], subject)
        return [*predictions, *typical], jax.numpy.maximum(status, other)

    def laws(self, values: Sequence[Any], predictions: Sequence[Array], measured: Sequence[Measured]) -> list[Any]:
        laws = []
        for model, own, typical, data in zip(self.models(values), predictions, predictions[len(measured) :], measured):
            own, typical = (model.law(jax.numpy.where(jax.numpy.isnan(data.value), 0.5, it)) for it in (own, typical))
            law = model.given_earlier((own[0], *typical[1:]), data)
            laws.append(tuple(jax.numpy.broadcast_to(part, data.value.shape) for part in law))
        return laws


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
    subjects: Resident  # each one's `Problem`
    coordinates: Space  # of a subject's point
    owners: np.ndarray  # for each coordinate but the twins, its position in `study.parts`
    spread: np.ndarray  # (typical values, coordinates): centre = typical values @ spread
    blocks: list[Block]
    cells: Cells
    space: Space  # of θ
    labels: list[str]  # of θ
    sds: np.ndarray  # the coordinates that are the logarithm of an error's SD, the same for all subjects

    @property
    def typical(self) -> int:
        """How many typical values θ begins with."""
        return len(self.spread)

    @property
    def precision(self) -> float:
        return self.likelihoods[0].program.way.precision

    def centre_and_factor(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of `theta`."""
        rows, columns, sources, effects = self.cells
        factor = np.zeros((len(theta), self.spread.shape[1], effects))
        factor[:, rows, columns] = self.space.natural(theta)[0][:, self.typical + sources]
        return theta[:, : self.typical] @ self.spread, factor

    def each_subject(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the factor of one θ, with a row for each subject."""
        centre, factor = (np.broadcast_to(it, (len(self.data), *it.shape[1:])) for it in self.centre_and_factor(theta[None]))
        return centre, factor

    @functools.cached_property
    def resident_space(self) -> Resident:
        """For compiled functions of θ."""
        return Resident(Common(self.space), 1)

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

    @functools.cached_property
    def present(self) -> np.ndarray:
        """(subjects, records, outputs): where there is an observation."""
        return ~np.isnan(self.by_record([it.value for it in self.study.measured]))

    @functools.cached_property
    def constants(self) -> np.ndarray:
        """Each subject's 2π terms in −2 × log-likelihood, which NONMEM leaves out."""
        censoring = self.study.measured[0].censoring
        densities = self.present & np.array([isinstance(it, Continuous) for it in self.observe.values()])
        return 2 * HALF_LOG_2PI * (densities & (censoring is None or (censoring == 0)[..., None])).sum(axis=(1, 2))

    @property
    def is_error(self) -> np.ndarray:
        """For each typical value, whether it belongs to an observation model."""
        return self.owners[: self.typical] >= len(self.study.parts.skeleton.places)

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
        parts = (it.described(values[..., span]) for it, span in zip(self.blocks, spans(self.blocks, self.typical)))
        return np.concatenate([values[..., : self.typical], *parts], axis=-1)


def _labels(parts: Parts, i: int) -> list[str]:
    return [parts.names[i] + (str(list(index)) if index else "") for index in np.ndindex(parts.shape(i))]


def with_occasions(model: Model, count: int, names: Sequence[str]) -> WithOccasions:
    parts, shifted = take_apart(model), []
    for name in names:
        if name not in parts.names:
            raise ModelError(f'omega_occasion: the model has no parameter "{name}"{suggest(name, parts.names)}')
        if parts.shape(i := parts.names.index(name)):
            raise ModelError(f"omega_occasion: {name} is an array, and only a number can vary between occasions")
        own = entries_of(name, parts.values[i], dataclasses.replace(parts.settings[i], omega=1.0), pooled=False)
        shifted.append(Shifted(name, paths(model)[i], own.scale, own.low, own.high))
    effects = {effect_name(name, k): Parameter(0.0, fixed=True) for name in names for k in range(count)}
    return WithOccasions(model, effects, tuple(shifted))


def _one_row(parameters: Sequence[tuple[str, Any, Parameter]]) -> Space:
    return jax.tree.map(lambda it: it[0], space_of(parameters, 1, pooled=False))


def _block_parameters(block: Block, settings: Settings, is_linear: np.ndarray) -> list[tuple[str, Any, Parameter]]:
    """The diagonal moves on the log scale, down to a floor."""
    entries = []
    for label, i, j in zip(block.labels(), *np.tril_indices(len(block.names))):
        value, prior = float(block.factor[i, j]), (settings.priors or {}).get(label)
        if prior is not None and (len(block.names) > 1 or block.units[0] != 1):
            raise ModelError(f"{label} can have a prior only outside a correlated block, and on a log or logit scale")
        size = np.linalg.norm(block.factor[i]) if is_linear[block.entries[0, i]] else 1.0
        lower = min(_FLOOR * size, value) if i == j else -np.inf
        entries.append((label, np.asarray(value if i == j else 0.0), Parameter(value, lower=lower, prior=prior)))
    return entries


def _check_names(settings: Settings, typical: list[str], blocks: list[Block]) -> None:
    omegas = [label for block in blocks for label in block.labels() if label.startswith("omega")]
    for name in settings.fixed:
        if name not in omegas:
            hint = "; fix a typical value where it is given" if name in typical else suggest(name, omegas)
            raise InputError(f'fixed: there is no omega "{name}"{hint}')
    for name in settings.priors or {}:
        if name not in (known := (*typical, *omegas)):
            raise InputError(f'priors: there is no typical value or omega "{name}"{suggest(name, known)}')


def _moving(parts: Parts, settings: Settings) -> tuple[list[int], list[int]]:
    """The positions of the parameters that have a typical value in θ, and of the occasions' effects."""
    for name, setting in zip(parts.names, parts.settings):
        if setting.per_subject and (not setting.fixed or setting.omega is not None):
            raise ModelError(
                f"parameter {name} has a value per subject; a population fit needs one typical value to start from, "
                "or these fixed and without an omega"
            )
    effects = [i for i, name in enumerate(parts.names) if settings.omega_occasion and name.startswith("kappa(")]
    return [i for i, it in enumerate(parts.settings) if not it.fixed or it.omega is not None], effects


def _blocks(parts: Parts, owners: np.ndarray, coordinates: Space, settings: Settings) -> list[Block]:
    between_subjects = {}
    for i in dict.fromkeys(owners):
        if parts.settings[i].omega is not None:
            sds = np.broadcast_to(parts.settings[i].omega, parts.shape(i)).ravel()
            for label, sd, k in zip(_labels(parts, i), sds, np.flatnonzero(owners == i)):
                between_subjects[label] = Effect(sd, coordinates.unit[k] if coordinates.scale[k] == LINEAR else 1, [k])
    between_occasions = {
        name: Effect(sd, 1.0, [k for k, i in enumerate(owners) if parts.names[i].startswith(f"kappa({name}, ")])
        for name, sd in (settings.omega_occasion or {}).items()
    }
    if not between_subjects and not between_occasions:
        raise ModelError(
            "no parameter has an omega, so nothing varies between subjects; give some one to start from, "
            'such as omega = 0.3, or use the method "pooled"'
        )
    return [
        *blocks_of(between_subjects, settings.correlated, settings.fixed, by_occasion=False),
        *blocks_of(between_occasions, settings.correlated_occasion, settings.fixed, by_occasion=True),
    ]


def assemble(model: Model, data: Data, observe: Mapping[str, Observation], settings: Settings) -> Population:
    solved, occasions = model, np.ones(len(data) if isinstance(data, Data) else 0, int)
    if settings.omega_occasion and isinstance(data, Data):
        data, occasions = numbered(data, settings.occasion)
        solved = with_occasions(model, occasions.max(), list(settings.omega_occasion))
    _moving(take_apart(model), settings)  # before `individual.assemble` speaks of a pooled fit
    options = individual.Settings("pooled", solver=settings.solver, cores=settings.cores, progress=settings.progress)
    study = individual.assemble(solved, data, observe, options)
    if study.traced:
        raise InputError("a population fit cannot run under jit, vmap or grad; pk.fit and pk.objective can")
    parts, (typical, effects) = study.parts, _moving(study.parts, settings)

    def described(i: int) -> tuple[str, Any, Parameter]:
        name, setting = parts.names[i], parts.settings[i]
        return name, parts.values[i], dataclasses.replace(setting, omega=1.0) if name in by_occasion else setting

    # Without interaction, what varies has a twin that stays typical. It matters only if an SD follows the prediction.
    by_occasion, first_error = settings.omega_occasion or {}, len(take_apart(solved).names)
    varies = [i for i in typical if parts.settings[i].omega is not None] + effects
    if not settings.interacts and (errors := [parts.names[i] for i in varies if i >= first_error]):
        raise ModelError(f'an omega on {listed(errors)} needs a method with interaction, such as "focei"')
    if settings.interacts or not any(getattr(it, "proportional", None) is not None for it in observe.values()):
        varies = []
    twins = [i for i in varies if not parts.settings[i].fixed]
    sizes = [math.prod(parts.shape(i)) for i in (*typical, *effects, *twins)]
    if sum(sizes) > MAX_COORDINATES:
        raise ModelError(f"a population fit can have {MAX_COORDINATES} parameters and effects, not {sum(sizes):,}")
    owners = np.repeat(np.array([*typical, *effects, *twins], int), sizes)
    count, own = sum(sizes[: len(typical)]), sum(sizes[: len(typical) + len(effects)])
    spread = np.eye(count, len(owners))
    spread[np.flatnonzero(np.isin(owners[:count], twins)), np.arange(own, len(owners))] = 1

    plain = [(n, v, dataclasses.replace(p, prior=None) if i in twins else p) for i in (*typical, *effects, *twins) for n, v, p in [described(i)]]
    coordinates = _Coordinates(*_one_row(plain))._replace(
        lower=np.full(len(owners), -np.inf), upper=np.full(len(owners), np.inf), mixing=None
    )
    blocks, labels = _blocks(parts, owners[:own], coordinates, settings), [n for i in typical for n in _labels(parts, i)]
    _check_names(settings, [parts.names[i] for i in typical], blocks)
    space = _space([described(i) for i in typical], blocks, settings, coordinates)

    problem = study.problem._replace(values=[*study.problem.values, *(study.problem.values[i] for i in varies)])
    estimated = (*typical, *effects, *(len(parts.names) + varies.index(i) for i in twins))
    cells = Cells.of(blocks)
    is_sd = [parts.names[i].split("(")[0] in ("additive", "proportional", "lognormal") for i in owners]
    is_sd &= (owners >= first_error) & (coordinates.scale == LOG) & ~np.isin(np.arange(len(owners)), cells.rows)
    return Population(
        settings=settings,
        model=model,
        solved=solved,
        observe=observe,
        data=data,
        occasions=occasions,
        study=study,
        likelihoods=[_likelihood(it, estimated, tuple(varies)) for it in study.likelihoods],
        subjects=Resident(Problem(*problem[:3], Common(coordinates)), settings.cores),  # type: ignore[arg-type]
        coordinates=coordinates,
        owners=owners[:own],
        spread=spread,
        blocks=blocks,
        cells=cells,
        space=space,
        labels=[*labels, *(label for block in blocks for label in block.labels())],
        sds=np.flatnonzero(is_sd),
    )


def _likelihood(given: Likelihood, estimated: tuple[int, ...], varies: tuple[int, ...]) -> Likelihood:
    fields = vars(dataclasses.replace(given.forward(), estimated=estimated))
    return _WithoutInteraction(**fields, varies=varies) if varies else Likelihood(**fields)


def _space(typical: list[Any], blocks: list[Block], settings: Settings, coordinates: Space) -> Space:
    """θ's. A typical value keeps the scale of the subjects' coordinate, whatever its prior."""
    priors, fixed = settings.priors or {}, [p.fixed for _, value, p in typical for _ in range(np.size(value))]
    # Where there is an omega and no prior, a prior of infinite width stands in for the omega's own.
    entries = [
        (name, value, dataclasses.replace(p, prior=priors.get(name, p.prior), omega=p.omega if p.omega is None else np.inf))
        for name, value, p in typical
    ]
    for block in blocks:
        entries += _block_parameters(block, settings, coordinates.scale == LINEAR)
    space = _one_row(entries)
    if (changed := np.flatnonzero(space.scale[: len(fixed)] != coordinates.scale[: len(fixed)])).size:
        name = [name for name, value, _ in typical for _ in range(np.size(value))][changed[0]]
        raise ModelError(f"the prior of {name} has another range than {name} itself; give {name} the same bounds")
    cells = np.concatenate([block.factor[np.tril_indices(len(block.names))] for block in blocks])
    start = np.where(space.scale == LINEAR, np.r_[space.start[: len(fixed)], cells], space.start)
    held = np.r_[fixed, [block.fixed for block in blocks for _ in block.labels()]].astype(bool)
    return space._replace(start=start, held=held, shared=~held)
