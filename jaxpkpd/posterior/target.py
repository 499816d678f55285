"""The posterior of a group of subjects, and a batch of such groups."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..batch.nested import across, lanes_for, map_chunks
from ..batch.task import LANES, Common, take
from ..mcmc.density import Density, Local, Order, status_of
from ..mcmc.frame import Layout
from ..status import Status

_POINTS = 64  # in one call, for one group


@dataclasses.dataclass(frozen=True)
class Target:
    """`data` holds one subject's arrays, or for a joint layout all subjects' as the driver's arguments."""

    density: Density
    layout: Layout
    whole_study: bool = False  # take all subjects together, even if they share nothing

    def each(self, x: Array, data: Any, order: Order, prior_only: bool = False) -> Local:
        """For each subject of the group."""

        def own(point: Array, data: Any) -> Local:
            prior = self.density.prior(point, data, order).unless(Status.OK)
            if prior_only:
                return prior
            likelihood = self.density.likelihood(point, data, order)
            both = likelihood.plus(prior)
            return both._replace(value=_unless_failed(both.value, jnp.minimum(likelihood.value, prior.value)))

        if self.layout.joint or self.whole_study:
            return across(own, self.layout.spread(x), data)
        return jax.tree.map(lambda it: it[None], own(x, data))

    def __call__(self, x: Array, data: Any, order: Order, prior_only: bool = False) -> Local:
        layout, (value, gradient, metric) = self.layout, self.each(x, data, order, prior_only)
        if metric is not None:
            index, empty = layout.index(), jnp.zeros((layout.size, layout.size))
            metric = (
                empty.at[index[:, :, None], index[:, None, :]].add(metric)
                if len(metric) > 1 or layout.joint
                else metric[0]
            )
        gradient = None if gradient is None else layout.pack(gradient, add=True)
        return Local(_unless_failed(value.sum(), value.min()), gradient, metric)


def _unless_failed(total: Array, least: Array) -> Array:
    return jnp.where(status_of(least) == Status.OK, total, least)


@dataclasses.dataclass(frozen=True)
class _AtPoints:
    target: Target
    order: Order

    def __call__(self, points: Array, data: Any) -> Local:
        return jax.vmap(lambda x: self.target(x, data, self.order))(points)


class Batch(NamedTuple):
    """Groups to sample. With a joint layout there is one; otherwise each subject is one."""

    target: Target
    data: Any  # all subjects', as the driver's arguments
    seeds: np.ndarray  # for each group
    cores: int | None

    def part(self, groups: np.ndarray) -> "Batch":
        data = self.data if self.target.layout.joint else take(self.data, groups)
        return self._replace(data=data, seeds=self.seeds[groups])

    def generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seed) for seed in self.seeds]

    def lanes(self, rows: int) -> int:
        """For `rows` chains. A joint target fills its lanes with subjects."""
        return min(lanes_for(rows), max(1, LANES // self.target.layout.subjects))

    def map(self, function: Any, groups: np.ndarray, *args: Any, lanes: int) -> Any:
        """`function(*args, data)` for rows that belong to these groups."""
        data = Common(self.data) if self.target.layout.joint else take(self.data, groups)
        return map_chunks(function, *args, data, cores=self.cores, lanes=lanes)

    def at(self, points: np.ndarray, order: Order) -> Local:
        """Each group's log-density at its (groups, points, size)."""
        groups, count, size = points.shape
        width = max(1, _POINTS // self.target.layout.subjects)
        calls = -(-count // width)
        rows = points[:, np.minimum(np.arange(calls * width), count - 1)].reshape(-1, width, size)
        found = self.map(_AtPoints(self.target, order), np.arange(groups).repeat(calls), rows, lanes=1)
        return jax.tree.map(lambda it: it.reshape(groups, -1, *it.shape[2:])[:, :count], found)


def seeds_for(seed: int, ids: Sequence[str]) -> np.ndarray:
    """A group's random numbers follow its ID, so they stay the same when other subjects come or go."""
    return np.array([(seed, zlib.crc32(name.encode())) for name in ids], np.uint64)
