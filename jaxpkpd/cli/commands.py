"""The commands that take a config."""

import functools
from argparse import Namespace

import numpy as np
import pandas as pd

from ..config.load import Config, load
from ..errors import InputError
from ..individual.fit import fit
from ..individual.profile import profile
from ..individual.resampling import bootstrap
from ..individual.simulate import simulate
from ..individual.virtual import virtual_population
from ..model.parameter import take_apart
from ..status import failed
from .delivery import Outcome, deliver

_MOST_DRAWS_UNASKED = 2_000_000  # numbers, or about 40 MB


def _is_population(config: Config) -> bool:
    return config.settings.get("fit", {}).get("method", "individual") not in ("individual", "pooled")


def _simulate(config: Config, cores: int | None) -> Outcome:
    model, data, options = config.model(), config.data(), dict(config.settings.get("simulate", {}))
    varies, noisy = options.pop("variability", False), options.pop("noise", False)
    seed, files = options.pop("seed", 0 if varies or noisy else None), {}
    if varies and "population" in config.settings:
        from .population import virtual_study

        model, data = virtual_study(config, model, data, seed)
    elif varies:
        model = virtual_population(model, data, seed=seed)
    if varies:
        drawn = {name: value for name, value, it in zip(*take_apart(model)[1:]) if it.per_subject}
        files["parameters.csv"] = pd.DataFrame({"id": data.ids, **drawn})
    observe = config.observe() if noisy else None
    result = simulate(model, data, observe=observe, seed=seed, solver=config.solver(), cores=cores, **options)
    files["predictions.csv"] = result.to_frame()
    if result.exposure:
        files["exposure.csv"] = result.exposure_frame()
    return Outcome(result, files, {"log_likelihood": None, "ofv": None, "seed": seed})


def _fit(config: Config, cores: int | None) -> Outcome:
    model, observe, options = config.model(), config.observe(), config.fit_options()
    result = fit(model, config.data(), observe=observe, solver=config.solver(), cores=cores, **options)
    if failed(result.status).all():
        return Outcome(result, {}, {})
    extras = config.settings.get("fit", {})
    files = {"estimates.csv": result.to_frame(), "predictions.csv": result.predictions()}
    seed, profiled = None, profile(result) if extras.get("profile") else None
    if profiled:
        files["profile.csv"] = profiled.to_frame()
    if extras.get("bootstrap"):
        files["bootstrap.csv"] = bootstrap(result, extras["bootstrap"], seed=(seed := extras.get("seed", 0))).to_frame()
    if (optima := result.optima())["id"].duplicated().any():
        files["optima.csv"] = optima
    return Outcome(result, files | {"report.html": result.report(profiled)}, {**result.totals(), "seed": seed})


def _sample(config: Config, cores: int | None) -> Outcome:
    from ..posterior.sample import sample  # here, since blackjax takes a while to import

    options = {key: value for key, value in config.fit_options().items() if key in ("method", "starts", "optimiser")}
    if _is_population(config):
        from ..population.settings import HIERARCHY
        from .population import options_of

        options = {key: value for key, value in options_of(config).items() if key in HIERARCHY}
        options["method"] = "population"
    options |= config.settings.get("sample", {})
    model, observe, save = config.model(), config.observe(), options.pop("save_draws", None)
    result = sample(model, config.data(), observe=observe, solver=config.solver(), cores=cores, **options)
    if failed(result.status).all():
        return Outcome(result, {}, {})
    files = {
        "estimates.csv": result.to_frame(),
        **({"predictions.csv": result.predictions()} if result.predictive else {}),
        "diagnostics.csv": result.diagnostics(),
        "runs.csv": result.runs(),
        "report.html": result.report(),
    }
    if save or (save is None and result.values.size <= _MOST_DRAWS_UNASKED):
        files["draws.csv"] = result.draws_frame()
    summary = {"log_likelihood": None, "ofv": None, "log_evidence": float(result.log_evidence.sum())}
    return Outcome(result, files, summary | {"seed": result.settings.seed, "sampling": vars(result.settings)})


def _deconvolve(config: Config, cores: int | None) -> Outcome:
    from ..inputs.estimate import estimate_input

    options = config.settings.get("deconvolve", {}) | config.settings.get("sample", {})
    model, observe, inputs, save = config.model(), config.observe(), config.inputs(), options.pop("save_draws", False)
    solver = config.solver() if "solver" in config.settings else None
    result = estimate_input(model, config.data(), observe=observe, inputs=inputs, solver=solver, cores=cores, **options)
    if failed(result.status).all():
        return Outcome(result, {}, {})
    files = {"inputs.csv": result.inputs(), "estimates.csv": result.to_frame(), "predictions.csv": result.predictions()}
    files |= {"report.html": result.report()} | ({"sweep.csv": result.sweep()} if result.sweeps else {})
    if posterior := result.posterior:
        files |= {"diagnostics.csv": posterior.diagnostics(), "runs.csv": posterior.runs()}
        files |= {"draws.csv": posterior.draws_frame()} if save else {}
    totals = {
        name: float(np.sum(getattr(result, name)[~failed(result.status)]))
        for name in ("log_likelihood", "ofv", "log_evidence")
    }
    return Outcome(result, files, totals | {"uncertainty": result.uncertainty, "seed": options.get("seed", 0)})


def run(arguments: Namespace) -> bool:
    """Returns whether anything could be computed."""
    config, command = load(arguments.config, arguments.data), arguments.command
    analyse = {"simulate": _simulate, "fit": _fit, "sample": _sample, "deconvolve": _deconvolve}[command]
    if command == "fit" and _is_population(config):
        from .population import fit_to_config

        analyse = fit_to_config
    elif command != "simulate" and "population" in config.settings and not _is_population(config):
        raise InputError(f'{config.path}: [population] needs a population method in [fit], such as method = "focei"')
    work = functools.partial(analyse, config, arguments.cores)
    return deliver(work, config.settings, config.data_path, arguments, arguments.config.stem)
