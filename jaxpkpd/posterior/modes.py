"""Where sampling starts: the modes of each posterior in its unbounded coordinates, with a normal at each."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..batch.task import take
from ..individual.multistart import from_many_starts
from ..individual.optimum import Finder, Optimum, changed
from ..mcmc.density import Order
from ..mcmc.frame import Layout, laplace_frame, root_of_inverse
from ..mcmc.moves import Modes
from ..objective.likelihood import Evaluation
from ..objective.space import LINEAR, LOG, Space
from .density import ModelDensity, Posed
from .draws import Start
from .priors import Priors

_MOST_MODES = 4  # for a unit
_NEGLIGIBLE = 7.0  # in the logarithm of a mode's mass; a mode with less is left out
_APART = 2.0  # standard deviations between two modes


class Search(NamedTuple):
    """A problem for the `Finder`."""

    space: Space
    data: Any


def search_space(start: np.ndarray, plain: np.ndarray, shared: np.ndarray) -> Space:
    """Without bounds or priors. An entry that is not `plain` takes steps as short as a logarithm's."""
    zero, infinite, no = np.zeros(start.shape), np.full(start.shape, np.inf), np.zeros(start.shape, bool)
    scale = np.where(plain | no, LINEAR, LOG).astype(np.int32)
    ranges = -infinite, infinite, -infinite, infinite
    return Space(scale, zero + 1, *ranges, start, shared | no, no, no, zero, zero, zero, zero, zero)


def search_of(posed: Posed, held: np.ndarray) -> Search:
    priors, old = posed.priors, posed.priors.space
    space = search_space(priors.start(), (old.scale == LINEAR) & np.isinf(old.upper - old.lower), old.shared)
    # The scatter of the starts follows a stated prior. A shared entry's would be counted again by the finder.
    guides = np.isinf(old.lower) & np.isinf(old.upper) & ~old.on_value & ~old.shared & ~priors.is_default
    return Search(space._replace(held=held, mean=old.mean * guides, weight=old.weight * guides), posed)


@dataclasses.dataclass(frozen=True)
class MinusLogPosterior:
    density: ModelDensity
    has_fisher: bool

    def evaluate(self, point: Array, problem: Search) -> Evaluation:
        prior = self.density.prior(point, problem.data, Order.METRIC if self.has_fisher else Order.GRADIENT)
        found = self.density.evaluate(point, problem.data, self.has_fisher)
        return found.plus(-prior.value, -prior.gradient, prior.metric)


@dataclasses.dataclass(frozen=True)
class _Metric:
    density: ModelDensity

    def __call__(self, point: Array, problem: Search) -> Any:
        return MinusLogPosterior(self.density, True).evaluate(point, problem).fisher


def _prior_only(point: Array, priors: Priors) -> Any:
    return priors.local(point, Order.METRIC)


def wide_frame(finder: Finder, layout: Layout, points: np.ndarray, priors: Priors) -> Any:
    """The normal that matches the prior's slope and curvature at these points. A normal prior is matched exactly."""
    prior = finder.driver.quiet().map(_prior_only, points, priors)
    points, gradient, metric = (finder.by_group(it) for it in (points, prior.gradient, prior.metric))
    frame = laplace_frame(layout, points, metric)
    pull = frame.factor.transposed_times(layout.pack(gradient, add=True)[:, None])
    return frame._replace(centre=frame.position(np.clip(pull, -2, 2))[:, 0])


def _distinct(points: np.ndarray, values: np.ndarray, metrics: np.ndarray) -> Modes:
    """From (units, starts, ...) ends of searches, of which the first is the best, and their log-densities."""
    sound = np.isfinite(values) & np.isfinite(metrics).all(axis=(2, 3))
    identity = np.eye(points.shape[2])
    factor = root_of_inverse(np.where(sound[..., None, None], metrics, identity))
    inverse, volume = np.linalg.inv(factor), np.linalg.slogdet(factor)[1]
    mass = np.where(sound, values + volume, -np.inf)
    mass = np.where(mass > mass.max(axis=1, keepdims=True) - _NEGLIGIBLE, mass, -np.inf)
    mass[:, 0] = np.where(sound[:, 0], values[:, 0] + volume[:, 0], 0.0)
    for k in range(1, points.shape[1]):
        gaps = np.linalg.norm(inverse[:, :k] @ (points[:, k : k + 1] - points[:, :k])[..., None], axis=(2, 3))
        mass[:, k] = np.where(((gaps < _APART) & np.isfinite(mass[:, :k])).any(axis=1), -np.inf, mass[:, k])
    order = np.argsort(np.where(np.arange(mass.shape[1]) == 0, -np.inf, -mass), axis=1, kind="stable")
    chosen = np.arange(len(mass))[:, None], order[:, np.minimum(np.arange(_MOST_MODES), mass.shape[1] - 1)]
    log_mass = np.where(np.arange(_MOST_MODES) < mass.shape[1], mass[chosen] - mass[:, :1], -np.inf)
    return Modes(np.nan_to_num(points[chosen]), factor[chosen], inverse[chosen], log_mass, volume[chosen])


class _Ends(NamedTuple):
    """Where the searches ended, the best first: (subjects, 1 + starts, ...) arrays."""

    point: np.ndarray
    value: np.ndarray  # the log-density
    metric: np.ndarray


def _metric_at(finder: Finder, found: Optimum, search: Search) -> Any:
    if found.found.fisher is not None:
        return found.found.fisher
    return finder.driver.quiet().map(_Metric(finder.likelihood.density), found.point, search)  # type: ignore[attr-defined]


def _alone(finder: Finder) -> Finder:
    """With the shared entries held."""
    return dataclasses.replace(finder, joint=False, size=1, driver=finder.driver.quiet())


def _search(finder: Finder, search: Search, starts: int, scattered: np.ndarray) -> tuple[Optimum, _Ends]:
    (best, rivals), subjects = from_many_starts(finder, search, starts, scattered), len(search.space.start)
    # A search that may not move only evaluates, with the code that is already compiled.
    wide = take(search, np.arange(subjects).repeat(starts))
    wide = changed(wide, start=np.concatenate(rivals.point), held=np.ones_like(wide.space.held))
    other, converged = _alone(finder)(wide), np.isfinite(rivals.excess.ravel())
    first = best.point, -best.found.value, _metric_at(finder, best, search)
    rest = other.point, np.where(converged, -other.found.value, -np.inf), _metric_at(finder, other, wide)
    joined = (np.concatenate([a[:, None], b.reshape(subjects, starts, *b.shape[1:])], 1) for a, b in zip(first, rest))
    return best, _Ends(*joined)


def _shared_modes(layout: Layout, ends: _Ends) -> tuple[Modes, np.ndarray | None]:
    """The modes of the shared entries, with the subjects' own following them; and the group's vector at the lesser."""
    shared = layout.split()[0]
    frames = laplace_frame(layout, ends.point.swapaxes(0, 1), np.nan_to_num(ends.metric.swapaxes(0, 1)))
    information = frames.inverse.shared.mT @ frames.inverse.shared
    modes = _distinct(ends.point[:1, :, shared], ends.value.sum(axis=0)[None], information[None])
    lesser = modes.centre[0, 1:][np.isfinite(modes.log_mass[0, 1:])]
    which = [np.argmax((ends.point[0][:, shared] == it).all(axis=1)) for it in lesser]
    return modes, frames.centre[which][None] if which else None


@np.errstate(all="ignore")  # a failed subject's NaNs are expected
def find_modes(
    finder: Finder, search: Search, layout: Layout, starts: int, scattered: np.ndarray
) -> tuple[Optimum, Start]:
    """The best optimum of each subject, and the start of each group."""
    own, modes, others = layout.split()[1], None, None
    if starts == 1:
        best = finder(search)
    else:
        best, ends = _search(finder, search, starts, scattered)
        if not len(own):
            modes, _ = _shared_modes(layout, ends)
        else:
            if layout.joint:  # no jump is made between the shared entries' modes, so R-hat will tell if they matter
                _, others = _shared_modes(layout, ends)
                _, ends = _search(
                    _alone(finder), changed(search, start=best.point), starts, scattered & ~search.space.shared[0]
                )
            modes = _distinct(ends.point[..., own], ends.value, ends.metric[..., own[:, None], own])
        several = np.isfinite(modes.log_mass[:, 1:]).any()
        modes = jax.tree.map(lambda it: it[None] if layout.joint else it[:, None], modes) if several else None
    metric = _metric_at(finder, best, search)
    sound = np.isfinite(best.found.value) & np.isfinite(metric).all(axis=(1, 2))
    metric = np.where(sound[:, None, None], metric, np.eye(len(layout.shared)))
    frame = laplace_frame(layout, finder.by_group(best.point), finder.by_group(metric))
    return best, Start(frame, -finder.by_group(best.found.value).sum(axis=1), modes, others=others)
