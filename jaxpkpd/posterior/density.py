"""A model's posterior as a density without bounds, for the samplers here and for a user's own."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import outer
from ..batch.nested import in_kernel
from ..data.dataset import Data
from ..errors import InputError
from ..individual.problem import Settings, Study, assemble
from ..mcmc.density import Local, Order, status_of
from ..mcmc.frame import Layout
from ..mcmc.kernels import differentiable
from ..mcmc.moves import Precisions
from ..model.base import Model
from ..model.parameter import Parameter
from ..model.priors import PrecisionPrior
from ..objective.continuous import Gaussian
from ..objective.likelihood import Evaluation, Likelihood, Problem
from ..objective.observation import Observation
from ..solve.settings import Solver
from .priors import LOG_SD, Priors, priors_of
from .target import Target

MOST_ENTRIES = 1_000  # for one subject; the metric is a dense matrix of them


class Posed(NamedTuple):
    """The arrays of one subject's posterior."""

    problem: Problem  # whose space has no priors
    priors: Priors


@dataclasses.dataclass(frozen=True)
class ModelDensity:
    model: Likelihood

    def evaluate(self, x: Array, posed: Posed, with_metric: bool) -> Evaluation:
        """Minus the log-likelihood, with its derivatives by x."""
        u, stretch = posed.priors.bounded(x)
        found, slope = (
            (self.model.forward() if with_metric else self.model).evaluate(u, posed.problem),
            jnp.exp(stretch),
        )
        return found._replace(
            gradient=found.gradient * slope,
            fisher=found.fisher * outer(slope, slope) if with_metric and found.fisher is not None else None,
        )

    def likelihood(self, point: Array, data: Posed, order: Order) -> Local:
        return in_kernel(_LogLikelihood(self, order), point, data)

    def prior(self, point: Array, data: Posed, order: Order) -> Local:
        return data.priors.local(point, order)


@dataclasses.dataclass(frozen=True)
class _LogLikelihood:
    density: ModelDensity
    order: Order

    def __call__(self, x: Array, posed: Posed) -> Local:
        if self.order == Order.VALUE:
            model, problem = self.density.model, posed.problem
            loss, status = model(
                problem.subject, problem.measured, model.values_at(posed.priors.bounded(x)[0], problem)
            )
            return Local(-loss).unless(status)
        found = self.density.evaluate(x, posed, self.order == Order.METRIC)
        return Local(-found.value, -found.gradient, found.fisher).unless(found.status)


def entry_settings(study: Study) -> list[Parameter]:
    return [study.parts.settings[i] for i in study.estimated for _ in range(math.prod(study.parts.shape(i)))]


def pose(study: Study, log_sd: float = LOG_SD) -> Posed:
    """All subjects' arrays, as the driver's arguments. `log_sd` is of the default prior of a positive entry."""
    if study.traced:
        raise InputError("a posterior is set up outside jit, vmap and grad; `posterior_density` then works under them")
    if len(study.shared) > MOST_ENTRIES:
        raise InputError(
            f"a posterior can have at most {MOST_ENTRIES:,} parameters a subject, not {len(study.shared):,}"
        )
    space = study.problem.space
    none = np.zeros_like(space.start)
    bare = space._replace(weight=none, a=none, b=none, c=none, d=None, df=None, mixing=None)
    priors = priors_of(space, entry_settings(study), study.settings.method == "pooled", log_sd)
    return Posed(study.problem._replace(space=bare), priors)


def layout_of(study: Study) -> Layout:
    return Layout(tuple(study.shared.tolist()), len(study.counts) if study.shared.any() else 1)


def conjugate_precisions(study: Study, observe: Mapping[str, Observation], layout: Layout) -> Precisions | None:
    """The SDs whose precision is Gamma: each is a normal error's only one, unbounded, with no value censored."""
    space, spans, shape = study.problem.space, study.entries().spans(), np.zeros(study.problem.space.start.shape)
    for (output, error), measured in zip(observe.items(), study.measured):
        names = [f"{sd}({output})" for sd in error.sds if getattr(error, sd) is not None]
        if isinstance(error, Gaussian) and len(names) == 1 and names[0] in spans:
            j, present = spans[names[0]][0].start, ~np.isnan(measured.value)
            prior, uncensored = (
                entry_settings(study)[j].prior,
                measured.censoring is None or not measured.censoring[present].any(),
            )
            if (
                isinstance(prior, PrecisionPrior)
                and uncensored
                and np.isinf([space.lower[0, j], space.upper[0, j]]).all()
            ):
                shape[:, j] = present.sum(axis=1) / 2 + prior.shape / (len(shape) if study.shared[j] else 1)
    shape = layout.pack(shape.reshape(-1, layout.subjects, shape.shape[1]), add=True)
    return Precisions(np.where(shape > 0, -2.0, 0.0), shape) if shape.any() else None


@dataclasses.dataclass(frozen=True, eq=False)
class PosteriorDensity:
    """The log-posterior of a whole study, as a function of one vector without bounds. From `posterior_density`.

    Attributes:
        start: The vector of the model's starting values.
    """

    start: np.ndarray
    _study: Study
    _posed: Posed

    @property
    def _layout(self) -> Layout:
        return dataclasses.replace(layout_of(self._study), subjects=len(self._study.counts))

    @functools.cached_property
    def _look(self) -> Any:
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            raise InputError(
                'a sampler needs float64; begin the program with jax.config.update("jax_enable_x64", True)'
            )
        target = Target(ModelDensity(self._study.likelihoods[0]), self._layout, whole_study=True)
        look = jax.jit(target.__call__, static_argnums=2)
        return lambda x, order: look(x, self._posed, order)

    def __call__(self, x: Array) -> Array:
        """With every constant and Jacobian; −inf where the model cannot be solved. It has a first derivative."""
        value = differentiable(self._look)(jnp.asarray(x, float))
        return jnp.where(status_of(value) == 0, value, -np.inf)

    def metric(self, x: Array) -> Array:
        """G, the Fisher information plus the priors' curvature. Its inverse suits HMC as the inverse mass matrix."""
        return self._look(jnp.asarray(x, float), Order.METRIC).metric

    def parameters(self, x: Any) -> dict[str, Any]:
        """The values that (..., size) vectors stand for, by name: (..., subjects) arrays."""
        points = self._layout.spread(x)
        priors = jax.tree.map(lambda it: it[(None,) * (points.ndim - 2)], self._posed.priors)
        return self._study.entries(constants=False).by_name(priors.natural(points))


def posterior_density(
    model: Model,
    data: Data,
    *,
    observe: Mapping[str, Observation],
    method: str = "individual",
    solver: Solver | None = None,
) -> PosteriorDensity:
    """The density that `sample` draws from, for your own blackjax or NumPyro program. Takes what `fit` does.

    It works under `jit`, `vmap` and `grad`, in float64.
    """
    study = assemble(model, data, observe, Settings(method, solver=solver), can_retry=False)
    posed = pose(study)
    start = dataclasses.replace(layout_of(study), subjects=len(data)).pack(posed.priors.start())
    return PosteriorDensity(start, study, posed)
