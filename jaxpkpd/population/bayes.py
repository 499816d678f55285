"""Posteriors: of a whole population with its subjects, and of new subjects under a fitted one."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import special

from ..batch.driver import with_retries
from ..batch.nested import map_chunks
from ..batch.task import Common
from ..data.dataset import Data
from ..errors import InputError
from ..individual.entries import Entries
from ..mcmc.density import Order
from ..mcmc.frame import Arrow, Frame, Layout, root_of_inverse
from ..model.base import Model
from ..model.parameter import Parameter
from ..model.priors import StudentTPrior
from ..objective.likelihood import Likelihood
from ..objective.observation import Observation
from ..objective.space import LINEAR, space_of
from ..posterior.density import Posed
from ..posterior.draws import Draws, Sampling, Start
from ..posterior.predictive import Predictive
from ..posterior.priors import Priors, priors_of
from ..posterior.result import Posterior, posterior_of
from ..posterior.run import check_size, draw
from ..posterior.target import Batch, Target, seeds_for
from ..report.tables import describe_ways
from ..solve.settings import Solver
from ..status import Status, failed
from .assembly import check_names
from .fit import fit_population
from .hierarchy import HierarchicalDensity, Member, Unfolded, Wiring, unfold
from .individuals import Individuals
from .problem import Population
from .settings import HIERARCHY
from .variability import OMEGAS

LKJ, OMEGA_DF = 2.0, 4.0  # of the default priors
_LEAST_OMEGA, _FURTHEST = 0.05, 4.0  # to start from: as a share of its prior's scale; from the given values


class _Shared(NamedTuple):
    """The entries of x."""

    parameters: list[tuple[str, Any, Parameter]]  # those with a prior
    start: np.ndarray  # in their `Space`, then v
    wiring: Wiring


def _shared(population: Population, theta: np.ndarray, sampled: np.ndarray, priors: Mapping[str, Any]) -> _Shared:
    """`sampled` marks the entries of θ that are not known."""
    space, count, values = population.space, population.typical, population.space.natural(theta)[0]
    typical, size = np.flatnonzero(sampled[:count]), len(theta) - count
    parameters = [it for it in population.parameters if not it[2].fixed and len(typical)]
    start = list(
        np.where(space.scale == LINEAR, theta, np.clip(theta, space.start - _FURTHEST, space.start + _FURTHEST))[
            typical
        ]
    )
    omegas, same_row, exponents, log_mass = np.zeros((size, len(theta))), np.eye(size), np.zeros(size), 0.0
    numbers: dict[int, float] = {}  # v, by its cell
    for block, span in population.spans:
        rows, columns = np.tril_indices(len(block.names))
        for i in range(len(block.names) if sampled[span.start] else 0):
            cells, unit = np.flatnonzero(rows == i) + span.start - count, block.units[i]
            label, row = block.labels()[np.flatnonzero((rows == i) & (columns == i))[0]], values[count + cells]
            given = float(np.linalg.norm(block.factor[i]) * unit)
            scale = (
                3 * given
                if population.coordinates.scale[block.entries[0, i]] == LINEAR and not block.by_occasion
                else max(1.0, given)
            )
            omegas[cells, len(start)], same_row[np.ix_(cells, cells)] = 1 / unit, 1
            parameters.append(
                (label, np.asarray(given), Parameter(given, prior=priors.get(label, StudentTPrior(0, scale, OMEGA_DF))))
            )
            start.append(np.log(max(np.linalg.norm(row) * unit, _LEAST_OMEGA * scale)))
            numbers |= dict(zip(cells[:-1], np.clip(row[:-1] / row[-1], -2, 2)))
            # Under LKJ(η) in d dimensions, v has the density (1 + |v|²)^−(d + 2η − 1)/2.
            exponents[cells[-1]] = power = (len(block.names) + 2 * LKJ - 1) / 2
            log_mass += i / 2 * np.log(np.pi) + special.gammaln(power - i / 2) - special.gammaln(power)
    places = np.zeros((population.spread.shape[1], population.cells.effects, size))
    places[population.cells[:3]] = 1
    wiring = Wiring(
        centre=np.where(sampled, 0, theta)[:count] @ population.spread,
        spread=np.pad(population.spread[typical], [(0, len(start) - len(typical)), (0, 0)]),
        cells=np.where(sampled, 0, values)[count:],
        omegas=omegas[:, : len(start)],
        numbers=np.eye(size)[:, np.array(list(numbers), int)],
        diagonal=1 - np.isin(np.arange(size), list(numbers)) * 1.0,
        same_row=same_row,
        places=places,
        exponents=exponents,
        log_mass=np.asarray(log_mass),
    )
    return _Shared(parameters, np.array([*start, *numbers.values()]), wiring)


def _unfold_all(points: Array, member: Member) -> Unfolded:
    return jax.vmap(lambda x: unfold(x, member))(points)


class _Unbounded(NamedTuple):
    """Stands in for the priors' map where the points are already a subject's coordinates."""

    def bounded(self, point: Any) -> tuple[Any, float]:
        return point, 0.0


@dataclasses.dataclass(frozen=True)
class _Quantities:
    """For each subject: the population's values that are sampled, its own parameters, and the model's constants."""

    individuals: Individuals
    sampled: np.ndarray
    batch: Batch

    def unfolded(self, positions: np.ndarray, groups: np.ndarray) -> Unfolded:
        """(subjects, chains × draws, ...) arrays."""
        layout = self.batch.target.layout
        points = np.moveaxis(layout.spread(positions), 3, 1).reshape(
            len(groups) * layout.subjects, -1, len(layout.shared)
        )
        return map_chunks(_unfold_all, points, self.batch.part(groups).data, cores=self.batch.cores, lanes=1)

    def theta(self, unfolded: Unfolded) -> np.ndarray:
        """Of the first subject's rows."""
        population, typical = (
            self.individuals.population,
            np.flatnonzero(self.sampled[: self.individuals.population.typical]),
        )
        theta, cells = np.tile(self.individuals.theta, (unfolded.cells.shape[1], 1)), unfolded.cells[0]
        theta[:, typical] = unfolded.bounded[0, :, : len(typical)]
        is_linear = population.space.scale[population.typical :] == LINEAR
        theta[:, population.typical :] = np.where(is_linear, cells, np.log(abs(cells) + 1e-300))
        return theta

    def entries(self) -> Entries:
        population = self.individuals.population
        labels, own = np.array(population.labels)[self.sampled].tolist(), population.varying(by_occasion=False)[0]
        names = [*labels, *(f"individual({name})" if labels else name for name in own)]
        return Entries.of(dict.fromkeys(names, ()), population.likelihoods[0].program.constants, names)

    @np.errstate(all="ignore")
    def __call__(self, positions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        population, layout, unfolded = (
            self.individuals.population,
            self.batch.target.layout,
            self.unfolded(positions, groups),
        )
        shared, point = population.described(self.theta(unfolded))[:, self.sampled], unfolded.point
        columns = [np.broadcast_to(shared, (len(point), *shared.shape))]
        columns.append(population.coordinates.natural(point)[0][..., population.varying(by_occasion=False)[1]])
        if population.likelihoods[0].program.constants:
            subjects = np.arange(len(point)) if layout.joint else groups
            columns.append(
                self.individuals.conditional.constants(subjects.repeat(point.shape[1]), np.concatenate(point))[
                    0
                ].reshape(*point.shape[:2], -1)
            )
        values = np.concatenate(columns, axis=2).reshape(len(groups), layout.subjects, *positions.shape[1:3], -1)
        return np.moveaxis(values, 1, 3).reshape(*positions.shape[:3], -1)


def _frame(quantities: _Quantities, x: np.ndarray, information: Any, groups: int) -> Frame:
    """w is nearly standard normal, and x nearly normal with the expected information, which is given for θ."""
    layout, size = quantities.batch.target.layout, len(x)
    effects = len(layout.shared) - size
    centre, root = np.r_[x, np.zeros(layout.subjects * effects)], np.zeros((0, 0))
    if size:
        near = centre + 1e-5 * np.r_[np.zeros((1, len(centre))), np.eye(size, len(centre))]
        theta = quantities.theta(quantities.unfolded(near[None, None], np.zeros(1, int)))
        slopes, priors = (theta[1:] - theta[0]) / 1e-5, quantities.batch.data.priors
        least = np.ones(size)
        least[: priors.counted.shape[1]] = np.where(
            priors.is_plain()[0], (priors.space.weight * priors.space.unit)[0] ** 2, 1.0
        )
        root = root_of_inverse(slopes @ information @ slopes.T + np.diag(least))
    factor = Arrow(root, np.zeros((layout.subjects, effects, size)), np.tile(np.eye(effects), (layout.subjects, 1, 1)))
    return Frame.of(*jax.tree.map(lambda it: np.repeat(it[None], groups, axis=0), (centre, factor)))


def _defaults(population: Population, known: Priors, priors: Mapping[str, Any]) -> dict[str, Any]:
    """For `posterior_of`: the entries with a default prior, and a test for typical values that it still dominates."""
    sampled = ~population.space.held
    typical, labels = int(sampled[: population.typical].sum()), np.array(population.labels)[sampled]
    defaulted = [*known.is_default[0, :typical], *(label not in priors for label in labels[typical:])]

    def mostly_default(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        size = known.counted.shape[1]
        return np.pad(
            known.mostly_default(lower[:, :size], upper[:, :size])[:, :typical], [(0, 0), (0, len(labels) - typical)]
        )

    return {"defaulted": defaulted, "mostly_default": mostly_default}


def posterior_from(
    individuals: Individuals,
    settings: Sampling,
    information: np.ndarray | None = None,
    priors: Mapping[str, Any] | None = None,
) -> Posterior:
    """With the `information` on θ at a fit, θ is sampled too. Without it, θ is known and each subject stands alone."""
    if settings.sampler == "smc":
        raise InputError('the sampler "smc" is not available under a population; use "hmc" or "nuts"')
    population, modes, status = individuals.population, individuals.modes, individuals.status
    sampled, count = ~population.space.held & (information is not None), len(population.data)
    shared, known, x = _shared(population, individuals.theta, sampled, priors or {}), None, np.zeros(0)
    if shared.parameters:
        space = space_of(shared.parameters, count, pooled=False)
        each = [setting for _, value, setting in shared.parameters for _ in range(np.size(value))]
        known = priors_of(space._replace(shared=np.ones_like(space.shared)), each, pooled=True)
        started = known._replace(space=known.space._replace(start=shared.start[None, : len(each)]))
        x = np.r_[started.start()[0], shared.start[len(each) :]]
    layout = Layout((True,) * len(x) + (False,) * population.cells.effects, count if len(x) else 1)
    check_size(settings, groups := count // layout.subjects, layout.size)
    quadratic = (
        np.nan_to_num(it, posinf=0, neginf=0) for it in (modes.point, modes.found.gradient, modes.found.fisher)
    )
    members = Member._make([population.problem, known, Common(shared.wiring), *quadratic])
    seeds, cores = seeds_for(settings.seed, [""] if layout.joint else population.data.ids), population.settings.cores

    def quantities_of(likelihood: Likelihood) -> _Quantities:
        return _Quantities(
            individuals, sampled, Batch(Target(HierarchicalDensity(likelihood), layout), members, seeds, cores)
        )

    def run(likelihood: Likelihood, rows: np.ndarray) -> Draws:
        quantities = quantities_of(likelihood)
        batch, frame = quantities.batch.part(rows), _frame(quantities, x, information, len(rows))
        start = Start(frame, batch.at(frame.centre[:, None], Order.VALUE).value[:, 0])
        verdict = np.where(failed(status), status, Status.OK).reshape(groups, -1).max(axis=1)[rows].astype(np.int32)
        return draw(batch, start, verdict, settings, lambda at, own: quantities(at, rows[own]), population.study.driver)

    likelihoods = population.likelihoods[individuals.conditional.used.max() :]
    found, used = with_retries(run, likelihoods, np.arange(groups), lambda it: it.stalled)
    quantities = quantities_of(likelihood := likelihoods[used.max()])
    points = quantities.unfolded(found.position, np.arange(groups)).point.reshape(count, *found.position.shape[1:3], -1)
    posed, own = Posed._make([population.problem, _Unbounded()]), Layout((False,) * points.shape[-1], 1)
    return posterior_of(
        found,
        layout,
        settings,
        quantities.entries(),
        ids=individuals.ids,
        status=np.where(failed(status), status, found.status.repeat(layout.subjects)),
        **({} if known is None else _defaults(population, known, priors or {})),
        way=describe_ways([it.program.way.name for it in likelihoods], used.repeat(layout.subjects)),
        notices=population.data.layout.notices,
        predictive=Predictive(
            population.study, likelihood, posed, population.data, population.observe, population.model, own, points
        ),
    )


def sample_population(
    model: Model,
    data: Data,
    observe: Mapping[str, Observation],
    settings: Sampling,
    *,
    priors: Mapping[str, Any] | None = None,
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
    **structure: Any,
) -> Posterior:
    """Hierarchical Bayes, started from a FOCEI fit. `structure` describes the random effects, as for that fit."""
    if unknown := structure.keys() - set(HIERARCHY):
        raise InputError(f"sampling a population takes no option {min(unknown)}")
    of_typical = {name: prior for name, prior in (priors or {}).items() if not name.startswith(OMEGAS)}
    structure |= {"solver": solver, "cores": cores, "progress": progress, "information": "none", "tolerance": 1e-2}
    fit = fit_population(model, data, observe=observe, priors=of_typical, **structure)
    check_names(fit.population.blocks, [it[0] for it in fit.population.parameters], (), priors)
    return posterior_from(fit.individuals(), settings, np.nan_to_num(fit.solution.information), priors)
