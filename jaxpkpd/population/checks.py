"""What is wrong with a population fit, in plain words and with what to do next."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import special

from ..objective.continuous import Continuous
from ..report.tables import describe_statuses, name_subjects
from ..status import Status, failed
from .result import PopulationFit
from .tables import MESSAGES

_FALSE_ALARMS = 0.004  # of one check, over all the effects
_ENTANGLED = 0.98  # a correlation between two estimates


def _effects(fit: PopulationFit) -> Iterator[tuple[str, np.ndarray, str]]:
    """Each effect's name, its estimates in the subjects or occasions that have data on it, and its omega's name."""
    population, individuals = fit.population, fit.individuals()
    effects = individuals.point - population.each_subject(fit.solution.theta)[0]
    informed = np.diagonal(individuals.modes.found.fisher, axis1=1, axis2=2) > 0
    for block in population.blocks:
        for name, entries, unit in zip(block.names, block.entries.T, block.units):
            label, omega = ("kappa", "omega_occasion") if block.by_occasion else ("eta", "omega")
            yield f"{label}({name})", effects[:, entries][informed[:, entries]] * unit, f"{omega}({name})"


def shrinkage_of(fit: PopulationFit) -> dict[str, float]:
    population = fit.population
    spreads = {name: values / fit[omega] for name, values, omega in _effects(fit)}
    residuals = population.by_record(fit.individuals().predicted.residual)
    exact = population.present & (population.censoring == 0)
    for k, (name, model) in enumerate(population.observe.items()):
        if isinstance(model, Continuous):
            spreads[f"epsilon({name})"] = residuals[..., k][exact[..., k]]
    # NONMEM's: the effects' SD has the divisor n, and the residuals' is about 0.
    sds = {
        name: np.sqrt(np.mean(it**2)) if name.startswith("epsilon") else np.std(it)
        for name, it in spreads.items()
        if len(it)
    }
    return {name: 1 - float(sds.get(name, np.nan)) for name in spreads}


def _failure(fit: PopulationFit) -> list[str]:
    status, ids = fit.status, fit.individuals().ids
    if not (own := failed(fit.solution.lost)).any():
        return [MESSAGES.get(fit.solution.status, fit.solution.status.message)]
    return [
        *describe_statuses(status[own], ids[own]),
        "one such subject fails the whole fit: mend its records or the starting values, or leave it out with where",
    ]


def _estimates(fit: PopulationFit) -> Iterator[str]:
    frame = fit.population_frame()
    if fit.converged and fit.population.settings.estimates:
        for message, rows in frame[frame["status"] != "ok"].groupby("status", sort=False):
            yield f"{', '.join(rows['parameter'])}: {message}"
    yield from fit.uncertainty.notes
    if fit.solution.escaped:
        yield (
            f"the starting values led to a local optimum, with an OFV {fit.solution.escaped:.1f} higher than "
            "this one, which is also nearer to them; to stay with the first, set starts = 1"
        )
    covariance, labels = fit.covariance.to_numpy(), frame["parameter"]
    correlation = covariance / np.sqrt(np.outer(np.diagonal(covariance), np.diagonal(covariance)))
    if len(fit.data) > 2 * len(labels):  # with fewer subjects, a sandwich has such correlations by chance
        pairs = (it for it in itertools.combinations(range(len(labels)), 2) if abs(correlation[it]) > _ENTANGLED)
        for i, j in itertools.islice(pairs, 5):
            yield (
                f"the estimates of {labels[i]} and {labels[j]} have a correlation of {correlation[i, j]:.3f}, so the "
                "data can hardly tell them apart; centre a covariate, or fix one"
            )
    if (
        len(rivals := np.sort(fit.solution.rivals)) > 1
        and (others := rivals[rivals > (2 if fit.solution.averaged else 0.1)]).size
    ):
        nearest = f"; the nearest is {others[0]:.3g} higher in OFV" if np.isfinite(others[0]) else ""
        yield f"{len(others)} of {len(rivals)} starts failed or ended at a worse optimum{nearest}"


def _subjects(fit: PopulationFit) -> Iterator[str]:
    population, individuals = fit.population, fit.individuals()
    if (empty := population.study.counts == 0).any():
        yield f"{name_subjects(individuals.ids[empty])}: no observations, so the estimates are the typical values"
    if (
        population.study.counts.max() == 1
        and not population.space.held[: population.typical][population.is_error].all()
    ):
        yield "no subject has two observations, so error and variability can hardly be told apart; fix the error's SD"
    yield from describe_statuses(np.where(failed(individuals.status), individuals.status, 0), individuals.ids)
    values, space = population.coordinates.natural(individuals.point)[0], population.coordinates
    for name, entry in zip(*population.varying(by_occasion=False)):
        if (outside := (values[:, entry] < space.low[entry]) | (values[:, entry] > space.high[entry])).any():
            yield (
                f"{name}, {name_subjects(individuals.ids[outside])}: beyond its bounds, which hold for the typical "
                "value only; with lower = 0 and an upper bound it varies on the logit scale, and all stay inside"
            )
    effects, flagged = list(_effects(fit)), set(np.array(population.labels)[fit.uncertainty.status != Status.OK])
    for name, etas, omega in effects:
        # Estimates are skewed where data are sparse, so a mean must be large as well as certain.
        if len(etas) > 2 and abs(etas.mean()) > 0.25 * fit[omega] and omega not in flagged:
            t = etas.mean() / etas.std(ddof=1) * np.sqrt(len(etas))
            if 2 * special.stdtr(len(etas) - 1, -abs(t)) < _FALSE_ALARMS / len(effects):
                yield (
                    f"{name} has a mean of {etas.mean():.3g}, not 0, so the typical value does not describe these "
                    "subjects; the model or the method's approximation may be at fault"
                )


@np.errstate(all="ignore")
def warnings_of(fit: PopulationFit) -> list[str]:
    notices = list(fit.data.layout.notices)
    if failed(fit.solution.status):
        return [*_failure(fit), *notices]
    if not fit.converged:
        advice = "" if fit.population.settings.method == "saem" else ', or the method "saem"'
        notices.append(f"{Status.NOT_CONVERGED.message}{advice}")
    return [*notices, *_estimates(fit), *_subjects(fit)]
