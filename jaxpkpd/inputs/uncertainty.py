"""Points around a MAP, and how the values of any quantity at them become an estimate with limits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from ..batch.task import take
from ..errors import InputError
from ..individual.result import quantile
from ..mcmc.frame import laplace_frame
from ..posterior.predictive import quantiles
from ..posterior.target import seeds_for
from ..status import failed
from .objective import InputObjective, Setup
from .optimum import Maximiser
from .problem import InputProblem
from .shooting import Solved

KINDS = ("mcmc", "quadratic", "bootstrap", "none")
_STEP = 1e-3  # in standard deviations


class Cloud(NamedTuple):
    """The first point is the MAP. The others are draws, replicates, or small steps along the axes of the covariance."""

    kind: str
    points: np.ndarray  # (subjects, points, entries)

    @np.errstate(all="ignore")  # a failed subject's NaNs are expected
    def summary(self, values: np.ndarray, level: float = 0.95, log: Any = False) -> dict[str, np.ndarray]:
        """Of (subjects, points, ...) values. The quadratic approximation is normal in the logarithm, where `log`."""
        best, others, tail = values[:, 0], values[:, 1:], quantile(level)
        if self.kind == "none":
            return {"estimate": best, **dict.fromkeys(("se", "lower", "upper"), best * np.nan)}
        if self.kind == "quadratic":
            se = np.sqrt(np.sum(((others[:, ::2] - others[:, 1::2]) / (2 * _STEP)) ** 2, axis=1))
            steps = [sign * special.ndtri(tail) * se for sign in (-1, 1)]
            lower, upper = (np.where(log & (best > 0), best * np.exp(it / best), best + it) for it in steps)
            return {"estimate": best, "se": se, "lower": lower, "upper": upper}
        known = ~np.isnan(others)
        mean = np.sum(others, axis=1, where=known) / known.sum(axis=1)
        se = np.sqrt(np.sum((others - mean[:, None]) ** 2, axis=1, where=known) / (known.sum(axis=1) - 1))
        se = np.where(np.isnan(mean), np.nan, se)
        lower, upper = quantiles(others.reshape(*others.shape[:2], -1), [1 - tail, tail]).reshape(2, *best.shape)
        return {"estimate": mean if self.kind == "mcmc" else best, "se": se, "lower": lower, "upper": upper}


def quadratic(problem: InputProblem, solved: Solved) -> Cloud:
    """The normal with the Gauss-Newton matrix as its precision, at the chosen weights."""
    layout, identity, point, seen = problem.layout(), np.eye(len(problem.shared)), solved.point, solved.seen
    sound = ~failed(solved.status) & np.isfinite(seen.metric).all(axis=(1, 2))
    held = problem.is_weight[:, None] | problem.is_weight[None]
    metric = np.where(held | ~sound[:, None, None], identity, seen.metric)
    metric -= identity * np.nan_to_num(2 * problem.is_sd * seen.absorbed)[:, None] * sound[:, None, None]
    factor = laplace_frame(layout, *(it.reshape(-1, layout.subjects, *it.shape[1:]) for it in (point, metric))).factor
    (shared, own), axes = layout.split(), np.zeros(metric.shape)
    axes[:, shared[:, None], shared], axes[:, own[:, None], own] = factor.shared, np.concatenate(factor.own)
    axes[:, own[:, None], shared] = np.concatenate(factor.response)
    steps = _STEP * (axes * ~problem.is_weight[:, None]).mT[:, ~problem.is_weight]
    steps = np.stack([steps, -steps], axis=2).reshape(len(point), -1, point.shape[1])
    return Cloud("quadratic", point[:, None] + np.pad(steps, [(0, 0), (1, 0), (0, 0)]))


@dataclasses.dataclass(frozen=True)
class _Replicate:
    objective: InputObjective

    def __call__(self, key: Array, x: Array, setup: Setup) -> list[Array]:
        objective, problem = self.objective, setup.posed.problem
        errors = objective.model.models(objective.values(objective.theta(x, setup)[0], problem))
        predictions, found = objective.observed(objective.predict(x, setup).values), []
        keys = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), len(errors))
        for key, error, prediction, measured in zip(keys, errors, predictions, problem.measured):
            law = tuple(jnp.broadcast_to(it, prediction.shape) for it in error.law(prediction))
            found.append(jnp.where(jnp.isnan(measured.value), np.nan, error.draw(key, law, measured)))
        return found


def bootstrap(maximiser: Maximiser, solved: Solved, count: int, seed: int) -> Cloud:
    """Data simulated from the MAP and fitted again, at the same weights, SDs and shared parameters."""
    problem, rows = maximiser.problem, np.arange(len(solved.point)).repeat(count)
    if any(it.censoring is not None and it.censoring[~np.isnan(it.value)].any() for it in problem.study.measured):
        raise InputError('censored data cannot be bootstrapped; use the uncertainty "mcmc" or "quadratic"')
    if (problem.shared & ~problem.is_sd & ~problem.is_weight).any():
        raise InputError('the bootstrap takes each subject alone, so shared parameters need "mcmc" or "quadratic"')
    seeds, setup = seeds_for(seed, problem.data.ids), take(problem.setup, rows)
    keys = np.concatenate([np.random.default_rng(it).integers(2**32, size=(count, 2), dtype=np.uint32) for it in seeds])
    values = problem.study.driver.quiet().map(_Replicate(problem.objective), keys, solved.point[rows], setup)
    measured = [old._replace(value=new) for old, new in zip(take(problem.study.measured, rows), values)]
    posed = setup.posed._replace(problem=setup.posed.problem._replace(measured=measured))
    found = maximiser(setup._replace(posed=posed), solved.point[rows], jointly=False)
    points = np.where(failed(found.status)[:, None], np.nan, found.point).reshape(len(solved.point), count, -1)
    return Cloud("bootstrap", np.concatenate([solved.point[:, None], points], axis=1))
