"""A data set sampled at other times, for drawing curves."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from ..arrays import pad_to
from .dataset import DOSE, MEASURED, RECORD, RESET, SAMPLE, Data, Observed

_EVEN, _EARLY, _PER_DOSE, _MOST = 40, 30, 8, 1500  # numbers of points


def _fine_times(begin: float, recorded: np.ndarray, doses: np.ndarray) -> np.ndarray:
    """Even, with more points early and after each dose, where curves bend."""
    span = recorded[-1] - begin
    after = np.diff(doses, append=recorded[-1])[:, None] * np.r_[1e-6, np.linspace(0, 1, _PER_DOSE)[1:] ** 2]
    shares = np.r_[np.linspace(0, 1, _EVEN), np.linspace(0, 0.5, _EARLY)[1:] ** 3]
    times = np.unique(np.r_[begin + span * shares, recorded, (doses[:, None] + after).ravel()])
    return times[times <= recorded[-1]][:: 1 + len(times) // _MOST]


def _dose_times(data: Data, subject: int, first: int, end: int) -> np.ndarray:
    if (doses := data.doses) is None:
        return np.zeros(0)
    count, time = np.count_nonzero(data.kind[subject] & DOSE), data.time[subject]
    found = [
        time[record]
        + (
            0
            if doses.repeats is None
            else doses.interval[subject, d] * np.arange(min(doses.repeats[subject, d], _MOST) + 1)
        )
        for d, record in enumerate(doses.record[subject, :count])
        if first <= record < end
    ]
    times = np.unique(np.hstack([[], *found]))
    return times[times < time[end - 1]]


def resampled(data: Data, subjects: np.ndarray, times: Any = None) -> Data:
    """These subjects, with samples at `times` or on a fine grid in place of their own, in each of their periods."""
    data = jax.tree.map(lambda leaf: np.asarray(leaf)[subjects], data)
    sources, grids = [], []  # for each new record, the old one that it is, or −1; and its time
    for subject, (time, kind) in enumerate(zip(data.time, data.kind)):
        length = np.count_nonzero(kind)
        edges = np.unique(np.r_[0, np.flatnonzero(kind & RESET), length])
        origins, grid = [np.zeros(0, int)], [np.zeros(0)]
        for first, end in itertools.pairwise(edges):
            begin, own = time[first] if kind[first] & RESET else data.start[subject], time[first:end]
            new = _fine_times(begin, own, _dose_times(data, subject, first, end)) if times is None else np.unique(times)
            goes_on = end < length and time[end] >= own[-1]  # a reset on the same clock
            new = new[(new >= begin) & (new < time[end] if goes_on and times is not None else True)]
            positions = np.maximum(np.searchsorted(own, new), bool(kind[first] & RESET))
            origins.append(np.insert(np.arange(first, end), positions, -1))
            grid.append(np.insert(own, positions, new))
        sources.append(np.concatenate(origins))
        grids.append(np.concatenate(grid))
    width = (max(map(len, sources)),)
    source = np.stack([pad_to(row, width, -2) for row in sources])

    def moved(array: np.ndarray, fill: Any) -> np.ndarray:
        return np.where(source >= 0, np.take_along_axis(array, np.maximum(source, 0), axis=1), fill).astype(array.dtype)

    kind = moved(data.kind & ~np.uint8(SAMPLE | MEASURED), np.where(source == -1, RECORD | SAMPLE, 0))
    new_position = np.argsort(source < 0, axis=1, kind="stable").astype(np.int32)
    return dataclasses.replace(
        data,
        time=np.stack([pad_to(row, width) for row in grids]),
        kind=kind,
        row=np.zeros(kind.shape, np.int32),
        samples=np.where(np.sort(source != -1, axis=1), -1, np.argsort(source != -1, axis=1, kind="stable")).astype(
            np.int32
        ),
        doses=data.doses and data.doses._replace(record=np.take_along_axis(new_position, data.doses.record, axis=1)),
        observed=Observed(),
        columns={name: values if values.ndim == 1 else moved(values, np.nan) for name, values in data.columns.items()},
    )
