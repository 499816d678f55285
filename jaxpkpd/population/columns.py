"""The data's columns as the diagnostics need them: a value at each record, or for each subject."""

from typing import Any

import numpy as np
import pandas as pd

from ..data.dataset import DOSE, RESET, Column, Data
from ..data.table import label_of
from ..errors import DataError, suggest


def column_of(data: Data, name: Any) -> tuple[Column, np.ndarray]:
    """What is known about a column, and its (subjects, records) values, carried forward over gaps. Text is in codes."""
    columns = {it.name.lower(): it for it in data.layout.columns}
    if not isinstance(name, str) or name.lower() not in columns:
        choices = suggest(name, (it.name for it in columns.values()))
        raise DataError(f'{data.layout.source}: there is no column "{name}"{choices}')
    if problem := columns[name.lower()].why_no_covariate:
        raise DataError(problem)
    values = np.broadcast_to(data.columns[name.lower()].reshape(len(data), -1), data.time.shape)
    return columns[name.lower()], pd.DataFrame(values).ffill(axis=1).bfill(axis=1).to_numpy()


def labels_of(column: Column, values: np.ndarray) -> list[str]:
    return [column.labels[int(it)] if column.labels else label_of(it) for it in values.tolist()]


def time_after_dose(data: Data) -> np.ndarray:
    """(subjects, records); NaN before the first dose. A sample at the time of a repeat comes before it."""
    time, positions = np.asarray(data.time), np.arange(data.time.shape[1])[None]
    last, period = np.full(time.shape, -np.inf), np.cumsum(data.kind & RESET > 0, axis=1)
    given = np.count_nonzero(data.kind & DOSE, axis=1)[:, None]
    if (doses := data.doses) is None:
        return time * np.nan
    for d in range(doses.record.shape[1]):
        record = doses.record[:, d, None]
        at = np.take_along_axis(time, record, axis=1)
        if doses.repeats is not None:
            interval = np.where(doses.repeats[:, d] > 0, doses.interval[:, d], 1.0)[:, None]
            at = at + interval * np.clip(np.ceil((time - at) / interval - 1e-9) - 1, 0, doses.repeats[:, d, None])
        counts = (d < given) & (positions > record) & (period == np.take_along_axis(period, record, axis=1))
        last = np.where(counts, np.maximum(last, at), last)
    return np.where(np.isfinite(last), time - last, np.nan)
