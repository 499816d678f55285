"""`jaxpkpd fit` for a population."""

from typing import Any

import pandas as pd

from ..config.load import Config, load, parameter_of
from ..data.dataset import Data
from ..errors import InputError, listed, suggest
from ..individual.resampling import check_replicates, compare
from ..individual.virtual import virtual_population
from ..model.base import Model
from ..model.parameter import take_apart
from ..population.bootstrap import strata_of
from ..population.fit import fit_population
from ..population.result import PopulationFit
from ..population.settings import METHODS, STRUCTURE, Settings
from ..population.simulation import with_random_occasions
from ..population.variability import Effect, blocks_of
from ..population.vpc import layout_of
from ..status import failed
from .delivery import Outcome

_ALL_METHODS = ("individual", "pooled", *METHODS)
_NOT_FOR_THE_FIT = ("vpc", "bootstrap_by", "compare", "bootstrap")


def options_of(config: Config) -> dict[str, Any]:
    """The arguments of `fit_population`."""
    with config.section("fit") as section:
        if (method := section.get("method", "individual")) not in METHODS:
            if method in _ALL_METHODS:
                raise InputError(f'the method "{method}" is no population fit')
            close = suggest(method, _ALL_METHODS)
            choices = f"; the choices are {listed(_ALL_METHODS)}" if close.endswith("?") else ""
            raise InputError(f'there is no method "{method}"{choices}{close}')
        if unusable := [key for key in ("optimiser", "checks", "profile") if section.pop(key, False)]:
            raise InputError(f"{unusable[0]} is for per-subject and pooled fits; a population fit has the bootstrap")
    with config.section("population") as more:
        priors = {name: parameter_of(name, {"prior": it}).prior for name, it in more.get("priors", {}).items()}
    return {key: value for key, value in (section | more | {"priors": priors}).items() if key not in _NOT_FOR_THE_FIT}


def virtual_study(config: Config, model: Model, data: Data, seed: int) -> tuple[Model, Data]:
    """For `jaxpkpd simulate`: random subjects, with the correlations and occasions of `[population]`."""
    with config.section("population") as section:
        settings = Settings(**{key: section[key] for key in STRUCTURE if key in section})
        settings.require_occasion()
        if not settings.omega_occasion or any(it.omega is not None for it in take_apart(model).settings):
            model = virtual_population(model, data, seed=seed, correlated=settings.correlated)
        if not settings.omega_occasion:
            return model, data
        effects = {name: Effect(sd, 1.0, [0]) for name, sd in settings.omega_occasion.items()}
        blocks = blocks_of(effects, settings.correlated_occasion, (), by_occasion=True)
        return with_random_occasions(model, data, settings.occasion, [(it.names, it.factor) for it in blocks], seed)


def _fit(config: Config, data: Data, cores: int | None) -> PopulationFit:
    model, observe, options = config.model(), config.observe(), options_of(config)
    return fit_population(model, data, observe=observe, solver=config.solver(), cores=cores, **options)


def fit_to_config(config: Config, cores: int | None) -> Outcome:
    seed, data = options_of(config).get("seed", 0), config.data()
    extras, replicates = config.settings.get("population", {}), config.settings["fit"].get("bootstrap")
    with config.section("population"):  # refuse before the work, not after it
        layout_of(data, **{"against": "time", "by": None, "bins": None} | extras.get("vpc", {}))
        strata_of(data, extras.get("bootstrap_by"))
    if replicates:
        check_replicates(replicates)
    names = [names] if isinstance(names := extras.get("compare", []), str) else names
    rivals = {name: load(config.path.parent / name, config.data_path) for name in names}
    for rival in rivals.values():
        options_of(rival)

    result = _fit(config, data, cores)
    if failed(result.status).all():
        return Outcome(result, {}, {})
    files: dict[str, pd.DataFrame | str] = {
        "estimates.csv": result.to_frame(),
        "predictions.csv": result.predictions(),
        "etas.csv": result.etas(),
        "covariance.csv": result.covariance.reset_index(names="parameter"),
    }
    if result.population.can_draw:
        checks = {corrected: result.vpc(corrected=corrected, **extras.get("vpc", {})) for corrected in (False, True)}
        files["vpc.csv"] = pd.concat(it.table.assign(corrected=corrected) for corrected, it in checks.items())
    resampled = comparison = None
    if replicates:
        resampled = result.bootstrap(replicates, seed=seed, by=extras.get("bootstrap_by"))
        files["bootstrap.csv"] = resampled.to_frame()
    if rivals:
        others = {name: _fit(rival, rival.data(), cores) for name, rival in rivals.items()}
        comparison = compare(**others | {config.path.name: result})
        files["comparison.csv"] = comparison.reset_index(names="model")
    files["report.html"] = result.report(vpc=extras.get("vpc"), bootstrap=resampled, comparison=comparison)
    about = {"method": result.method, "converged": result.converged, "iterations": result.iterations}
    return Outcome(result, files, {**result.totals(), **about, "shrinkage": result.shrinkage, "seed": seed})
