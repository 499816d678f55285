"""`sample`: the posterior of every subject."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from ..batch.driver import with_retries
from ..batch.nested import map_chunks, serial_blas
from ..batch.task import take
from ..data.dataset import Data
from ..errors import InputError
from ..individual.fit import default_starts
from ..individual.problem import Settings, Study, assemble
from ..model.base import Model
from ..objective.likelihood import Likelihood
from ..objective.observation import Observation
from ..optimise.search import Optimiser
from ..report.tables import describe_ways
from ..solve.settings import Solver
from ..status import Status, failed
from .density import ModelDensity, Posed, conjugate_precisions, layout_of, pose
from .draws import Draws, Sampling
from .modes import MinusLogPosterior, find_modes, search_of, wide_frame
from .predictive import Predictive
from .result import Posterior, posterior_of
from .run import check_size, draw
from .target import Batch, Target, seeds_for


@serial_blas()
def sample(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    method: str = "individual",
    sampler: str = Sampling.sampler,
    chains: int = Sampling.chains,
    draws: int | None = None,
    warmup: int = Sampling.warmup,
    ess: float = Sampling.ess,
    max_iterations: int = Sampling.max_iterations,
    gibbs: bool = True,
    seed: int = 0,
    starts: int | None = None,
    optimiser: Optimiser | None = None,
    solver: Solver | None = None,
    cores: int | None = None,
    progress: bool = True,
    **population: Any,
) -> Posterior:
    """Draw from the posterior of the parameters that are not fixed. One with no prior gets a wide default.

    Args:
        observe, method, starts, optimiser, solver, cores, progress: As for `fit`.
            The method `"population"` is hierarchical Bayes. It also takes `priors`, and `fit_population`'s
            description of the random effects.
        sampler: `"hmc"`, `"nuts"`, `"mala"`, `"smmala"`, `"rmhmc"`, `"random-walk"` or `"componentwise"`; or,
            without a Markov chain, `"laplace"`, `"variational"` or `"smc"`.
        chains, draws: How many chains, and how many draws each keeps: by default twice `ess` in all.
        warmup: The draws of each chain that are spent on tuning.
        ess: Sampling goes on until every bulk and tail ESS has reached this, and every R-hat is below 1.01,
        max_iterations: or until one more doubling would take a chain past this many draws, before thinning.
        gibbs: Whether an SD with a `PrecisionPrior` also gets Gibbs steps.
        seed: The same seed gives the same draws, on any number of cores.

    A subject that cannot be solved gets NaN and a status, and one that has not converged gets a status.

    >>> import jaxpkpd as pk
    >>> model = pk.from_equations("y = mean", mean=pk.Parameter(0.0, prior=pk.NormalPrior(0, 1)))
    >>> error = pk.Normal(additive=pk.Parameter(1.0, fixed=True))
    >>> posterior = pk.sample(model, pk.read_data({"TIME": [0], "DV": [8.0]}), observe={"y": error})
    >>> posterior["mean"].round(1), posterior.draws["mean"].shape
    (array([4.]), (1, 4, 500))
    """
    settings = Sampling(sampler, chains, draws, warmup, ess, max_iterations, gibbs, seed)
    if method == "population":
        from ..population.bayes import sample_population  # it builds on this package

        population |= {} if starts is None else {"starts": starts}
        return sample_population(
            model, data, observe, settings, solver=solver, cores=cores, progress=progress, **population
        )
    if population:
        raise InputError(f'sample has no option "{min(population)}", unless the method is "population"')
    study = assemble(
        model, data, observe, Settings(method, starts, optimiser, solver=solver, cores=cores, progress=progress)
    )
    if not study.estimated:
        raise InputError("every parameter is fixed, so there is nothing to sample")
    posed, layout = pose(study), layout_of(study)
    check_size(settings, groups := len(data) // layout.subjects, layout.size)
    seeds, precisions = (
        seeds_for(seed, [""] if layout.joint else data.ids),
        conjugate_precisions(study, observe, layout),
    )
    search = search_of(posed, _sds_without_a_mode(study))

    def run(likelihood: Likelihood, groups: np.ndarray) -> tuple[Draws, np.ndarray]:
        density, finder = ModelDensity(likelihood), study.finder(likelihood)
        finder = dataclasses.replace(
            finder,
            likelihood=MinusLogPosterior(density, likelihood.has_fisher),
            optimiser=dataclasses.replace(finder.optimiser, tolerance=1e-5),
        )
        own = take(search, rows := finder.rows(groups))
        best, start = find_modes(finder, own, layout, starts or default_starts(study), ~study.is_error)
        start = start._replace(precisions=take(precisions, groups))
        if sampler == "smc":
            start = start._replace(prior=wide_frame(finder, layout, best.point, own.data.priors))
        unobserved = study.counts[rows] == 0
        status = finder.by_group(np.where(unobserved & (not layout.joint), Status.NO_OBSERVATIONS, best.status))
        # A stiff start goes on to the next solver at once.
        stiff = finder.leaders(finder.stalled(best)) & (likelihood is not study.likelihoods[-1])
        verdict = np.where(stiff, Status.TOO_MANY_STEPS, status.max(axis=1)).astype(np.int32)
        batch = Batch(Target(density, layout), own.data, seeds[groups], cores)
        found = draw(batch, start, verdict, settings, _Quantities(likelihood, batch), study.driver)
        return found._replace(stalled=found.stalled | stiff), status

    (found, status), used = with_retries(run, study.likelihoods, np.arange(groups), lambda it: it[0].stalled)
    own = np.where(failed(status), status, found.status[:, None]).ravel()
    likelihood = study.likelihoods[used.max()]
    return posterior_of(
        found,
        layout,
        settings,
        study.entries(),
        ids=np.array(data.ids),
        status=np.where(study.counts == 0, Status.NO_OBSERVATIONS, own),
        mostly_default=posed.priors.mostly_default,
        defaulted=posed.priors.is_default[0],
        way=describe_ways([it.program.way.name for it in study.likelihoods], used.repeat(layout.subjects)),
        notices=data.layout.notices,
        predictive=Predictive(study, likelihood, posed, data, observe, model, layout, found.position),
    )


def _sds_without_a_mode(study: Study) -> np.ndarray:
    """Where a curve can pass through every value, the density peaks at an SD near 0, far from any mass.

    The search for the mode leaves such an SD at its start.
    """
    free = ~study.is_error
    spare = study.counts - np.count_nonzero(free & ~study.shared)
    in_all = np.maximum(spare, 0).sum() - np.count_nonzero(free & study.shared)
    return study.is_sd[None] & np.where(study.shared[None], in_all <= 0, (spare[:, None] <= 0) | (in_all <= 0))


@dataclasses.dataclass(frozen=True)
class _Constants:
    likelihood: Likelihood

    def __call__(self, points: Array, posed: Posed) -> Any:
        return jax.vmap(lambda x: self.likelihood.constants(posed.priors.bounded(x)[0], posed.problem)[0])(points)


def parameters_and_constants(likelihood: Likelihood, points: np.ndarray, posed: Posed, cores: int | None) -> np.ndarray:
    """At (subjects, points, entries): the parameters, then the model's outputs that are constant in time."""
    with np.errstate(all="ignore"):
        values = jax.tree.map(lambda it: it[:, None], posed.priors).natural(points)
    if not likelihood.program.constants:
        return values
    return np.concatenate([values, map_chunks(_Constants(likelihood), points, posed, cores=cores, lanes=1)], axis=2)


@dataclasses.dataclass(frozen=True)
class _Quantities:
    """Those of each subject of a group in turn."""

    likelihood: Likelihood
    batch: Batch

    def __call__(self, positions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        layout, (count, chains, draws, _) = self.batch.target.layout, positions.shape
        posed = self.batch.part(groups).data
        points = np.moveaxis(layout.spread(positions), 3, 1).reshape(count * layout.subjects, chains * draws, -1)
        values = parameters_and_constants(self.likelihood, points, posed, self.batch.cores)
        return np.moveaxis(values.reshape(count, layout.subjects, chains, draws, -1), 1, 3).reshape(
            count, chains, draws, -1
        )
