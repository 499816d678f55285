"""Drawing from a population: new subjects on a new regimen, and replicates of the study itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..data.dataset import Data
from ..errors import InputError
from ..individual.resampling import Replicate
from ..individual.simulate import Simulation, simulate
from ..individual.virtual import generator, random_keys
from ..model.base import Model
from ..model.parameter import Parameter
from ..objective.continuous import Gaussian
from ..objective.likelihood import Likelihood
from ..objective.observation import Observation
from .conditional import Conditional
from .occasions import WithOccasions, effect_name, numbered, with_occasions
from .problem import Population
from .restating import model_at

_NEW_SUBJECTS, _REPLICATES, _OCCASIONS = 6, 7, 10  # streams
_NUMBERS = 2**21  # in one pass


def new_subjects(
    population: Population, theta: np.ndarray, data: Data, seed: Any, patient: Any
) -> tuple[Any, Data, dict[str, Observation]]:
    """A model, data and observation models for a random subject in each place of `data`."""
    if not isinstance(data, Data):
        raise InputError(f"data must come from read_data or study, not be a {type(data).__name__}")
    rng, settings, (centre, factor) = (
        generator(seed, _NEW_SUBJECTS),
        population.settings,
        population.centre_and_factor(theta[None]),
    )
    points = centre + rng.standard_normal((len(data), factor.shape[-1])) @ factor[0].T
    if patient is not None:
        draws: Any = getattr(getattr(patient, "predictive", None), "positions", np.zeros(0))
        if draws.ndim != 4 or len(draws) != 1 or draws.shape[3] < population.typical:
            raise InputError("patient must be what this fit's sample() gives for the data of one subject")
        draws = draws.reshape(-1, draws.shape[3])[:, : population.typical]
        points[:, : population.typical] = draws[rng.integers(len(draws), size=len(data))]
    model = model_at(population, points, population.model)
    observe = {name: model_at(population, points, it, name) for name, it in population.observe.items()}
    if not settings.omega_occasion:
        return model, data, observe
    cells = population.space.natural(theta)[0]
    factors = [(it.names, it.unpacked(cells[span])) for it, span in population.spans if it.by_occasion]
    return *with_random_occasions(model, data, population.occasion_column(data), factors, seed), observe


def with_random_occasions(model: Model, data: Data, column: str | None, factors: Any, seed: Any) -> tuple[Model, Data]:
    """Effects for every occasion of every subject. `factors` has each block's names and its Cholesky factor."""
    (data, counts), rng = numbered(data, column), generator(seed, _OCCASIONS)
    effects: dict[str, Any] = {}
    for names, factor in factors:
        for k in range(counts.max()):
            drawn = rng.standard_normal((len(data), len(names))) @ factor.T
            effects |= {effect_name(name, k): Parameter(it, per_subject=True) for name, it in zip(names, drawn.T)}
    shifted = with_occasions(model, 1, [name for names, _ in factors for name in names]).shifted
    return WithOccasions(model, effects, shifted), data


def simulate_new(
    population: Population,
    theta: np.ndarray,
    data: Data,
    seed: Any,
    noise: bool,
    patient: Any,
    options: Mapping[str, Any],
) -> Simulation:
    model, data, observe = new_subjects(population, theta, data, seed, patient)
    options = {"solver": population.settings.solver, "cores": population.settings.cores, **options}
    return simulate(model, data, observe=observe if noise else None, seed=seed, **options)


@dataclasses.dataclass(frozen=True)
class _Noise:
    likelihood: Likelihood

    def __call__(self, problem: Any, point: Any, predicted: Any, key: Any, _: Any) -> Any:
        return Replicate(self.likelihood)(point, problem, predicted, None, key, 1.0)


def replicates(conditional: Conditional, theta: np.ndarray, count: int, seed: Any) -> np.ndarray:
    """(count, observations): the study's observations drawn again, in the order of `Population.present`.

    A subject that cannot be solved has NaN.
    """
    population = conditional.population
    (centre, factor), present = population.each_subject(theta), population.present
    drawn, first = np.empty((count, np.count_nonzero(present))), np.r_[0, np.cumsum(present.sum(axis=(1, 2)))]
    models: list[Any] = list(population.observe.values())
    is_plain = population.settings.interacts and all(
        isinstance(it, Gaussian) and it.correlation_time is None for it in models
    )
    width, size = present.shape[1], max(1, _NUMBERS // (count * 4 * present[0].size))
    for subjects in np.split(np.arange(len(centre)), range(size, len(centre), size)):
        rows = np.tile(subjects, count)
        rng = generator(seed, _REPLICATES, subjects[0])
        points = centre[rows] + rng.standard_normal((len(rows), factor.shape[-1])) @ factor[0].T
        found = conditional.predict(rows, points)
        if is_plain:  # twice as quick, and nothing to compile
            laws = zip(models, found.location, found.scale)
            values = [
                it.restore(mean[:, :width] + sd[:, :width] * rng.standard_normal((len(rows), width)))
                for it, mean, sd in laws
            ]
        else:
            keys = random_keys(seed, subjects[0], len(rows))
            values = population.subjects.map(conditional.functions(_Noise)[0], rows, points, found.prediction, keys)
        table = population.by_record(values).reshape(count, len(subjects), *present.shape[1:])
        drawn[:, first[subjects[0]] : first[subjects[-1] + 1]] = table[:, present[subjects]]
    return drawn
