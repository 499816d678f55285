"""Where in a study each input runs, and the arrays that describe it along the records."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..arrays import pad_to
from ..data.dataset import MEASURED, OVER_TIME, RESET, Data
from ..data.grid import Period, periods_of, with_records
from ..data.source import load_table
from ..data.table import Table
from ..errors import DataError
from .bases import Basis, basis_for
from .curves import BERNSTEIN, NODES, Curve, Form
from .settings import DERIVATIVES, PARAMETRIC, Input

# The SDs of the normal priors of what is not penalised, where u is about 1.
WIDE_LOG, WIDE_LINEAR, WIDE_TERM = 5.0, 1e4, 2.0


class Window(NamedTuple):
    """One input in one period of one subject."""

    number: int  # of the period within the subject, from 0
    begin: float
    length: float
    dose: float
    basis: Basis

    def breakpoints(self) -> np.ndarray:
        return self.begin + self.length * self.basis.breakpoints


class Piece(NamedTuple):
    """An input's first window in every subject, or its second, and so on. A subject may have none."""

    label: str
    setting: Input
    form: Form
    windows: list[Window | None]

    def present(self) -> np.ndarray:
        return np.array([it is not None for it in self.windows])

    def each(self, field: str) -> np.ndarray:
        return np.array([getattr(it, field) if it else np.nan for it in self.windows], float)

    def unit_of_weight(self, level: np.ndarray) -> np.ndarray:
        """λ in the data's units, over λ in those where the span and the level are 1."""
        length, unit, prior = self.each("length"), 1.0 if self.form.is_log else level, self.setting.prior
        if prior == "entropy":
            return 1 / (level * length)
        if order := DERIVATIVES.get(prior, 0):  # type: ignore[arg-type]
            return length ** (2 * order - 1) / unit**2
        return np.array([it.basis.variance if it else np.nan for it in self.windows]) / unit**2


def _period_table(data: Data, periods: list[Period]) -> Table:
    """A row for each period, with the columns that are constant in it."""
    subjects, cells = np.array([it.subject for it in periods]), {}
    starts = subjects * data.time.shape[1] + [it.first for it in periods]
    for column in data.layout.columns:
        if column.varies != OVER_TIME and column.labels != ():
            values = data.columns[column.name.lower()]
            values = values[subjects] if values.ndim == 1 else np.fmax.reduceat(values.ravel(), starts)
            labels = np.array([*(column.labels or ()), ""], object)
            cells[column.name] = labels[np.nan_to_num(values, nan=-1).astype(int)] if column.labels else values
    return load_table(pd.DataFrame({"ID": np.array(data.ids)[subjects], "TIME": 0.0, **cells}), {}, [], None, None)


def _chosen(name: str, setting: Input, data: Data, periods: list[Period]) -> tuple[np.ndarray, np.ndarray]:
    """Which periods have the input, and their doses."""
    chosen, dose = (
        np.ones(len(periods), bool),
        np.full(len(periods), np.nan if setting.dose is None else setting.dose, object),
    )
    if setting.where or isinstance(setting.dose, str):
        table = _period_table(data, periods)
        try:
            chosen = table.where(setting.where) if setting.where else chosen
            dose = table.numbers(setting.dose, default=np.nan) if isinstance(setting.dose, str) else dose
        except DataError as error:
            cause = str(error).removeprefix(table.source).lstrip(":, ")
            raise DataError(
                f"{data.layout.source}, input {name}: {cause} (only a column that is constant in each period can be "
                "used here; restart makes a period of each of a column's values)"
            ) from None
    if not chosen.any():
        raise DataError(f"{data.layout.source}: no subject or period meets input {name}'s condition {setting.where!r}")
    if setting.dose is not None and (wrong := chosen & ~(dose.astype(float) >= 0)).any():
        subject = data.ids[periods[wrong.argmax()].subject]
        raise DataError(f'{data.layout.source}, input {name}: the dose of subject "{subject}" is missing or negative')
    return chosen, dose.astype(float)


def pieces_of(data: Data, inputs: Mapping[str, Input], outputs: list[str]) -> list[Piece]:
    periods, pieces = periods_of(data), []
    firsts = np.searchsorted([it.subject for it in periods], np.arange(len(data)))
    series = (
        [data.columns.get(name.lower(), 0.0) for name in outputs]
        if data.observed.value is None
        else [data.observed.value]
    )
    present = (~np.isnan(it if np.ndim(it) == 2 else np.reshape(it, (-1, 1))) for it in series)
    measured = (data.kind & MEASURED > 0) & functools.reduce(np.logical_or, present)
    for name, setting in inputs.items():
        found: list[list[Window]] = [[] for _ in range(len(data))]
        chosen, doses = _chosen(name, setting, data, periods)
        for k in np.flatnonzero(chosen):
            subject, first, end, begin = periods[k]
            times = data.time[subject, first:end][measured[subject, first:end]]
            least, most = setting.span or (-np.inf, np.inf)
            unclear = (
                setting.span is None
                and data.layout.has_dose_rows
                and measured[subject, first]
                and 0 < begin == times[0]
            )
            if unclear or -np.inf < least < begin:
                raise DataError(
                    f'{data.layout.source}: subject "{data.ids[subject]}" starts at time {begin:g}, '
                    f"so input {name} cannot begin earlier; read the table with an earlier start, such as start = 0, "
                    "or confirm this one with span"
                )
            if (length := min(most, times.max(initial=-np.inf)) - (begin := max(begin, least))) > 0:
                basis = basis_for(setting, tuple(times), begin, length)
                found[subject].append(Window(k - firsts[subject], begin, length, doses[k], basis))
        if not (count := max(map(len, found))):
            raise DataError(f"{data.layout.source}: no measurement comes after input {name} begins")
        kind = setting.basis if setting.basis in PARAMETRIC else "entropy" if setting.prior == "entropy" else "basis"
        for j in range(count):
            windows = [own[j] if j < len(own) else None for own in found]
            size = max(len(it.basis.roughness) for it in windows if it)
            form = Form(name, kind, setting.is_log, 1 if setting.basis == "steps" else 4, size, setting.compartment)
            pieces.append(Piece(name if count == 1 else f"{name} #{j + 1}", setting, form, windows))
    return pieces


def with_breakpoints(data: Data, pieces: list[Piece], subjects: np.ndarray) -> Data:
    """`data`, which holds these subjects, with a record wherever an input's polynomial changes."""
    times, number = {}, 0
    for period in periods_of(data):
        number, own = number + 1 if period.first else 0, data.time[period.subject, period.first : period.end]
        windows = [piece.windows[subjects[period.subject]] for piece in pieces]
        new = np.unique(np.hstack([[], *(it.breakpoints() for it in windows if it and it.number == number)]))
        # One that rounding has put next to a record is that record.
        near = 1e-10 * (own[-1] - period.begin)
        apart = np.searchsorted(own, new - near) == np.searchsorted(own, new + near, "right")
        times[period] = new[apart & (new > period.begin + near) & (new < own[-1])]
    return with_records(data, times, as_samples=False)


def clock_of(data: Data) -> np.ndarray:
    """(subjects, records, 2): when the way to each record begins, and 1 over its length, or 0."""
    before = np.where(data.kind & RESET > 0, data.time, np.column_stack([data.start, data.time[:, :-1]]))
    length = np.where(data.kind > 0, data.time - before, 0.0)
    return np.stack([before, np.divide(1, length, out=np.zeros_like(length), where=length > 0)], axis=2)


def design_of(piece: Piece, data: Data, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A curve's `design` and `on`, along the records of `data`, which holds these subjects."""
    form, before, resets = piece.form, clock_of(data)[..., 0], data.kind & RESET > 0
    numbers, made = np.cumsum(resets, axis=1) - resets[:, :1], dict[Any, np.ndarray]()
    design = np.zeros((*data.time.shape, form.nodes, *[form.size] * (not form.is_parametric)))
    on = np.zeros(data.time.shape, bool)
    for i, window in enumerate(piece.windows[subject] for subject in subjects):
        if window:
            shares = NODES if form.nodes > 1 else np.array([0.5])
            times = (before[i, :, None] + (data.time[i] - before[i])[:, None] * shares - window.begin) / window.length
            middle = times.mean(axis=1)
            on[i] = (numbers[i] == window.number) & (data.kind[i] > 0) & (middle > -1e-10) & (middle < 1 + 1e-10)
            times = np.clip(times[on[i]], 0, 1)
            if (key := (id(window.basis), times.tobytes())) not in made and not form.is_parametric:
                values = pad_to(window.basis.at(times), (*times.shape, form.size))
                made[key] = BERNSTEIN @ values if form.nodes > 1 else values
            design[i, on[i]] = times if form.is_parametric else made[key]
    return design, on


def curve_of(piece: Piece, data: Data) -> tuple[Curve, np.ndarray]:
    """All subjects' curves at a level of 1, and the coefficients to start from.

    A coefficient that only pads has no effect, and a standard normal prior.
    """
    form, setting, present = piece.form, piece.setting, piece.present()
    roughness, start, used = (np.zeros((len(data), form.size)) for _ in range(3))
    for i, window in enumerate(piece.windows):
        if window:
            count = len(window.basis.roughness)
            roughness[i, :count], start[i, :count], used[i, :count] = window.basis.roughness, window.basis.constant, 1
    rank = np.count_nonzero(roughness, axis=1) - (form.kind == "entropy") * present
    wide, start = (WIDE_LOG, 0 * start) if form.is_log else (WIDE_LINEAR, start)
    if form.is_parametric:  # equal terms, whose mean times spread over the span
        count = setting.size or 2
        terms = np.column_stack(
            [np.full(count, 1 / count), np.geomspace(0.25 / count, 0.25, count), np.full(count, 0.5)]
        )
        wide, start = WIDE_TERM, used * np.log(terms[:, : form.size // count]).ravel()
    precision = np.where(used, np.where((roughness == 0) | (form.kind == "entropy"), wide**-2, 0.0), 1.0)
    counted = (rank > 0) & (np.cumsum(rank > 0) == 1 if setting.shared_weight else True)
    weight_prior = counted[:, None] * np.array(setting.weight_prior) * (setting.weight == "sampled")
    design, on = design_of(piece, data, np.arange(len(data)))
    centre = start * form.is_parametric
    return Curve(design, on, np.ones(len(data)), roughness, centre, precision, rank.astype(float), weight_prior), start
