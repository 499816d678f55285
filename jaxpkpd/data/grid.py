"""A data set with records at further times: for drawing curves, and for the breakpoints of an input."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Period(NamedTuple):
    """The records of a subject from one reset to the next."""

    subject: int
    first: int
    end: int
    begin: float  # its time


def periods_of(data: Data) -> list[Period]:
    found = []
    for subject, (time, kind) in enumerate(zip(data.time, data.kind)):
        edges = np.unique(np.r_[0, np.flatnonzero(kind & RESET), np.count_nonzero(kind)]).tolist()
        for first, end in itertools.pairwise(edges):
            found.append(
                Period(subject, first, end, float(time[first] if kind[first] & RESET else data.start[subject]))
            )
    return found


def with_records(data: Data, times: Mapping[Period, np.ndarray], as_samples: bool) -> Data:
    """`data` with more records, at these sorted times of each of its periods.

    They are either the only samples, or bare stops among the samples that were there.
    """
    # For each new record, the old one that it is, or −1; and its time.
    sources, grids = ([[np.zeros(0, kind)] for _ in range(len(data))] for kind in (int, float))
    for (subject, first, end, _), new in times.items():
        own = data.time[subject, first:end]
        positions = np.maximum(np.searchsorted(own, new), bool(data.kind[subject, first] & RESET))
        sources[subject].append(np.insert(np.arange(first, end), positions, -1))
        grids[subject].append(np.insert(own, positions, new))
    width = (-(-max(sum(map(len, parts)) for parts in sources) // 8) * 8,)  # rounded up, to share compiled code
    source = np.stack([pad_to(np.concatenate(parts), width, -2) for parts in sources])

    def moved(array: np.ndarray, fill: Any = None) -> np.ndarray:
        fill = (np.nan if array.dtype.kind == "f" else 0) if fill is None else fill
        return np.where(source >= 0, np.take_along_axis(array, np.maximum(source, 0), axis=1), fill).astype(array.dtype)

    dropped = np.uint8((SAMPLE | MEASURED) * as_samples)
    kind = moved(data.kind & ~dropped, np.where(source == -1, RECORD | SAMPLE * as_samples, 0))
    new_position, other = np.argsort(source < 0, axis=1, kind="stable").astype(np.int32), kind & SAMPLE == 0
    return dataclasses.replace(
        data,
        time=np.stack([pad_to(np.concatenate(parts), width) for parts in grids]),
        kind=kind,
        row=moved(data.row),
        samples=np.where(np.sort(other, axis=1), -1, np.argsort(other, axis=1, kind="stable")).astype(np.int32),
        doses=data.doses and data.doses._replace(record=np.take_along_axis(new_position, data.doses.record, axis=1)),
        observed=Observed() if as_samples else jax.tree.map(moved, data.observed),
        columns={name: values if values.ndim == 1 else moved(values) for name, values in data.columns.items()},
    )


def resampled(data: Data, subjects: np.ndarray, times: Any = None) -> Data:
    """These subjects, with samples at `times` or on a fine grid in place of their own, in each of their periods."""
    data, chosen = jax.tree.map(lambda leaf: np.asarray(leaf)[subjects], data), {}
    for period in periods_of(data):
        subject, first, end, begin = period
        time, own = data.time[subject], data.time[subject, first:end]
        new = _fine_times(begin, own, _dose_times(data, subject, first, end)) if times is None else np.unique(times)
        goes_on = end < np.count_nonzero(data.kind[subject]) and time[end] >= own[-1]  # a reset on the same clock
        chosen[period] = new[(new >= begin) & (new < time[end] if goes_on and times is not None else True)]
    return with_records(data, chosen, as_samples=True)
