"""The names and shapes of the numbers in a result."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from ..report.tables import in_file_order, require_one_data_set
from ..status import Status


@dataclasses.dataclass(frozen=True)
class Entries:
    """Named arrays that lie flat, one after the other, along an axis."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    def spans(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        edges = itertools.pairwise(itertools.accumulate((math.prod(shape) for _, shape in self.shapes), initial=0))
        return {name: (slice(*edge), shape) for (name, shape), edge in zip(self.shapes, edges)}

    def labels(self) -> list[str]:
        return [
            name + (str(list(index)) if index else "") for name, shape in self.shapes for index in np.ndindex(shape)
        ]

    def by_name(self, values: Any) -> dict[str, Any]:
        return {
            name: values[..., span].reshape(*values.shape[:-1], *shape) for name, (span, shape) in self.spans().items()
        }

    @classmethod
    def of(cls, parameters: dict[str, tuple[int, ...]], constants: Any, taken: Any) -> "Entries":
        """The estimated parameters, then the outputs that are constant in time, whose names may be `taken`."""
        return cls((*parameters.items(), *((f"{name} (output)" if name in taken else name, ()) for name in constants)))


def representative(status: Any) -> int:
    """The subject whose entries stand for the shared ones: one that was fitted, or else the one that failed."""
    status = np.asarray(status)
    return int(np.argmin(np.where(status == Status.NO_OBSERVATIONS, len(Status), status)))


def by_entry(
    ids: np.ndarray, labels: list[str], common: np.ndarray, status: Any, columns: dict[str, Any]
) -> pd.DataFrame:
    """(subjects, entries) arrays as a row for each `common` entry, then for each subject's own."""
    require_one_data_set(ids)
    one = representative(status)
    columns = {name: np.concatenate([np.asarray(it)[one : one + 1], it]) for name, it in columns.items()}
    mask = np.concatenate([common[None], np.broadcast_to(~common, (len(ids), len(common)))])
    return in_file_order(np.append("", ids), 0, mask, {"parameter": np.array(labels, object), **columns})
