"""A population's estimates, stated again as a model, observation models and options."""

import dataclasses
from typing import Any

import numpy as np

from ..model.parameter import take_apart, with_parameters, with_values
from ..objective.space import LINEAR
from .problem import Population


def _own_name(name: str, output: str | None) -> str:
    return name if output is None else f"{name}({output})"


def model_at(population: Population, points: np.ndarray, module: Any, output: str | None = None) -> Any:
    """A model, or the observation model of `output`, with a subject for each row of `points`."""
    parts, values, own, common = population.study.parts, population.coordinates.natural(points)[0], {}, {}
    for position, name in enumerate(take_apart(module).names):
        i = parts.names.index(_own_name(name, output))
        if len(entries := np.flatnonzero(population.owners == i)):
            value = values[:, entries].reshape(len(points), *parts.shape(i))
            if np.isin(entries, population.cells.rows).any():
                own[position] = value
            else:
                common[position] = value[np.isnan(points).any(axis=1).argmin()]
    return with_values(module, own, common)


def started_at(population: Population, theta: np.ndarray | None, module: Any, output: str | None = None) -> Any:
    """A model or an observation model whose values and omegas are those at `theta`, or else those it started from."""
    parts, revised = population.study.parts, {}
    for position, name in enumerate(take_apart(module).names):
        i = parts.names.index(name := _own_name(name, output))
        revised[position] = setting = parts.settings[i]
        if theta is None or not len(entries := np.flatnonzero(population.owners == i)):
            continue
        values = dict(zip(population.labels, population.described(theta)))
        value, omega = (
            np.reshape([values.get(form.format(population.labels[k]), np.nan) for k in entries], parts.shape(i))[()]
            for form in ("{}", "omega({})")
        )
        unbounded = setting.lower is None and population.coordinates.scale[entries[0]] == LINEAR
        revised[position] = dataclasses.replace(
            setting,
            value=value,
            omega=None if setting.omega is None else omega,
            lower=-np.inf if unbounded else setting.lower,
        )
    return with_parameters(module, revised)


def options_at(population: Population, described: np.ndarray) -> dict[str, Any]:
    """The options of `fit_population` that hold what a model cannot: the correlations and the occasions."""
    settings = population.settings
    options: dict[str, Any] = {"correlated": [], "correlated_occasion": [], "omega_occasion": {}}
    for block, span in population.spans:
        is_sd, values = np.equal(*np.tril_indices(len(block.names))), described[span]
        if block.by_occasion:
            options["omega_occasion"] |= dict(zip(block.names, values[is_sd].tolist()))
        if len(block.names) > 1:
            entry = {"parameters": list(block.names), "correlation": values[~is_sd].tolist()}
            options["correlated" + "_occasion" * block.by_occasion].append(entry)
    options |= {"occasion": settings.occasion, "fixed": settings.fixed, "priors": settings.priors}
    return {name: value for name, value in options.items() if value}
