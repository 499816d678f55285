"""Many curves' observations, end to end, so that a long curve costs the short ones nothing."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..batch.task import Padded
from .objective import Points

_BATCH_CELLS = 2**19  # a batch's arrays stay near the cache, and its temporaries small


class Moments(NamedTuple):
    """Weighted, and about the means."""

    mean_x: np.ndarray
    mean_y: np.ndarray
    squares: np.ndarray  # of x
    products: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Assays:
    """Each curve has at least one row, and its rows are in order of dose. Methods named for a reduction take a
    value for each row and give one for each curve."""

    x: np.ndarray  # log dose, −∞ for a control; or the dose as given
    y: np.ndarray
    total: np.ndarray | None  # 1 for proportions, and None for a continuous response that is not `merged`
    edges: np.ndarray  # where each curve's rows begin, and where the last's end

    def __len__(self) -> int:
        return len(self.edges) - 1

    def replace(self, **columns: np.ndarray) -> "Assays":
        return dataclasses.replace(self, **columns)

    @functools.cached_property
    def count(self) -> np.ndarray:
        return np.diff(self.edges)

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether all curves have the same number of rows."""
        return bool(self.count.min() == self.count.max())

    @functools.cached_property
    def observations(self) -> np.ndarray:
        return self.count.astype(float) if self.total is None else self.sum(self.total)

    def merged(self) -> "Assays":
        """With one row for each dose: `y` and `total` are summed, and a continuous response has a total of 1."""
        first = np.flatnonzero(self.is_new_dose)
        if len(first) == len(self.x):
            return self.replace(total=np.ones(len(first)) if self.total is None else self.total)
        total = np.diff(first, append=float(len(self.x))) if self.total is None else np.add.reduceat(self.total, first)
        edges = np.append(0, np.cumsum(self.sum(self.is_new_dose), dtype=int))
        return Assays(self.x[first], np.add.reduceat(self.y, first), total, edges)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each curve's value for each of its rows."""
        return np.repeat(values, self.count, axis=0)

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.is_even:  # several times as fast
            return values.reshape(len(self), -1).astype(float, copy=False) @ np.ones(self.count[0])
        return np.add.reduceat(values, self.edges[:-1], dtype=float)

    def max(self, values: np.ndarray, where: Any = None) -> np.ndarray:
        return np.maximum.reduceat(values if where is None else np.where(where, values, -np.inf), self.edges[:-1])

    def min(self, values: np.ndarray, where: Any = None) -> np.ndarray:
        return np.minimum.reduceat(values if where is None else np.where(where, values, np.inf), self.edges[:-1])

    @functools.cached_property
    def treated(self) -> np.ndarray:
        return self.x > -np.inf

    @functools.cached_property
    def controls(self) -> np.ndarray:
        """Each curve's number of control rows."""
        return np.zeros(len(self), int) if self.treated.all() else self.sum(~self.treated).astype(int)

    @functools.cached_property
    def highest(self) -> np.ndarray:
        return self.x[self.edges[1:] - 1]

    @functools.cached_property
    def lowest(self) -> np.ndarray:
        """Above the controls."""
        return self.x[np.minimum(self.edges[:-1] + self.controls, self.edges[1:] - 1)]

    @functools.cached_property
    def is_new_dose(self) -> np.ndarray:
        new = np.empty(len(self.x), bool)
        np.not_equal(self.x[1:], self.x[:-1], out=new[1:])
        new[self.edges[:-1]] = True
        return new

    @functools.cached_property
    def doses(self) -> np.ndarray:
        """Each curve's number of distinct doses above the controls."""
        return self.sum(self.is_new_dose & self.treated)

    @functools.cached_property
    def mean(self) -> np.ndarray:
        return self.sum(self.y) / self.count

    @functools.cached_property
    def variation(self) -> np.ndarray:
        """The sum of squares about the mean; 0 where that is only rounding."""
        squares = self.sum(np.square(self.y - self.spread(self.mean)))
        return np.where(squares <= self.count * (1e-14 * self.mean) ** 2, 0.0, squares)

    @property
    def totals(self) -> np.ndarray:
        assert self.total is not None
        return self.total

    @functools.cached_property
    def proportion(self) -> np.ndarray:
        return self.y / self.totals

    @functools.cached_property
    def placed(self) -> np.ndarray:
        """x, with the controls one average step below the lowest dose."""
        if self.treated.all():
            return self.x
        step = np.where(self.doses > 1, (self.highest - self.lowest) / (self.doses - 1), 1.0)
        return np.where(self.treated, self.x, self.spread(np.nan_to_num(self.lowest - step, neginf=0.0)))

    def moments(self, y: np.ndarray, weight: np.ndarray) -> Moments:
        size = self.sum(weight)
        mean_x, mean_y = self.sum(weight * self.placed) / size, self.sum(weight * y) / size
        weighted = weight * (x := self.placed - self.spread(mean_x))
        return Moments(mean_x, mean_y, self.sum(weighted * x), self.sum(weighted * y))

    def rows_of(self, curves: np.ndarray) -> np.ndarray:
        count = self.count[curves]
        return np.repeat(self.edges[curves] - (np.cumsum(count) - count), count) + np.arange(count.sum())

    def _with_rows(self, rows: Any, edges: np.ndarray) -> "Assays":
        return Assays(self.x[rows], self.y[rows], None if self.total is None else self.total[rows], edges)

    def take(self, curves: np.ndarray) -> "Assays":
        if len(curves) == len(self) and np.array_equal(curves, np.arange(len(self))):
            return self
        return self._with_rows(self.rows_of(curves), np.append(0, np.cumsum(self.count[curves])))

    def part(self, curves: slice) -> "Assays":
        edges = self.edges[curves.start : curves.stop + 1]
        return self._with_rows(slice(edges[0], edges[-1]), edges - edges[0])

    def spans(self, first: int = 0, end: int | None = None) -> Iterator[slice]:
        """Runs of curves that are small enough to pad to one length."""
        end = len(self) if end is None else end
        if end - first > 1 and (end - first) * self.count[first:end].max() > _BATCH_CELLS:
            yield from self.spans(first, (first + end) // 2)
            yield from self.spans((first + end) // 2, end)
        else:
            yield slice(first, end)

    def points(self) -> Points:
        """As arguments for the driver."""
        count, width = self.count, self.count.max()
        present = None if self.is_even else np.arange(width) < count[:, None]

        def padded(values: np.ndarray) -> Padded:
            if present is None:
                return Padded(values.reshape(-1, width), count)
            matrix = np.zeros(present.shape)
            matrix[present] = values
            return Padded(matrix, count)

        total = None if self.total is None else padded(self.total)
        return Points(padded(self.x), padded(self.y), total, count.astype(np.uint32), self.observations)
