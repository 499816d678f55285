"""Records in acting order to the padded arrays of a `Data`."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import DataError
from .dataset import (
    BY_PERIOD,
    CONSTANT,
    DOSE,
    MEASURED,
    OVER_TIME,
    RESET,
    SAMPLE,
    Column,
    Data,
    Doses,
    Layout,
    Observed,
    encode_ids,
)
from .limits import MAX_EMPTY_CELLS, MAX_REPEATS
from .ordering import starts_of
from .records import RESERVED
from .table import Table, Text

MAX_LABELS = 1_000


class Records(NamedTuple):
    """One entry for each record, subject after subject."""

    source: np.ndarray  # the position in the table of the row that it came from
    subject: np.ndarray
    period: np.ndarray
    time: np.ndarray
    kind: Any
    own_row: Any  # false for a dose or reset that the settings added, which has no cells

    def take(self, positions: np.ndarray) -> "Records":
        return Records(*(field[positions] for field in self))

    def cells(self, column: np.ndarray, missing: Any = np.nan) -> np.ndarray:
        return np.where(self.own_row, column[self.source], missing).astype(column.dtype, copy=False)


class _Grid:
    """Lays out values that come subject after subject as one padded row for each subject."""

    def __init__(self, subject: np.ndarray, subjects: int) -> None:
        counts = np.bincount(subject, minlength=subjects)
        self.filled = np.arange(max(counts.max(), 1)) < counts[:, None]

    def __call__(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        grid = np.full(self.filled.shape, fill, values.dtype)
        grid[self.filled] = values
        return grid


def _check_size(table: Table, records: Records, ids: list[str], doses: pd.DataFrame) -> None:
    counts = np.bincount(records.subject)
    if (empty := (len(ids) * int(counts.max()) - len(records.subject)) * len(table.spellings)) > MAX_EMPTY_CELLS:
        raise DataError(
            f'{table.source}: padding every subject to the {counts.max():,} records of "{ids[counts.argmax()]}" '
            f"takes {empty:,} empty cells; the limit is {MAX_EMPTY_CELLS:,}, so put the longest subjects in a table "
            "of their own, or ignore some columns"
        )
    if doses["repeats"].sum() > MAX_REPEATS:
        # Those after a subject's last record cost nothing, and a large ADDL is a common way to say "from now on".
        given = records.take(np.flatnonzero(records.kind & DOSE))
        end = np.maximum.reduceat(records.time, np.flatnonzero(starts_of(records.subject)))[given.subject]
        with np.errstate(all="ignore"):
            within = np.fmin(doses["repeats"].to_numpy(), (end - given.time) / doses["interval"].to_numpy())
        if (totals := np.bincount(given.subject, within)).max() > MAX_REPEATS:
            raise DataError(
                f'{table.source}: ADDL gives subject "{ids[totals.argmax()]}" {totals.max():,.0f} repeats before its '
                f"last record; the limit is {MAX_REPEATS:,}"
            )


def pack(
    table: Table,
    records: Records,
    ids: list[str],
    start: np.ndarray,
    doses: pd.DataFrame,
    observed: dict[str, np.ndarray],
    **layout: Any,
) -> Data:
    _check_size(table, records, ids, doses)
    grid = _Grid(records.subject, len(ids))
    position = np.broadcast_to(np.arange(grid.filled.shape[1], dtype=np.int32), grid.filled.shape)[grid.filled]
    is_sample, is_dose = records.kind & SAMPLE > 0, records.kind & DOSE > 0

    compartment = pd.Categorical(doses["compartment"])
    compartment = compartment.reorder_categories(sorted(compartment.categories))
    dose_grid = _Grid(records.subject[is_dose], len(ids))
    optional = {name: dose_grid(doses[name].to_numpy()) for name in Doses._field_defaults if doses[name].any()}
    required = position[is_dose], doses["amount"].to_numpy(), compartment.codes.astype(np.int32)

    if "value" in observed:
        observed = {
            name: records.cells(values, 0 if values.dtype != float else np.nan) for name, values in observed.items()
        }
        observed["value"] = np.where(records.kind & MEASURED > 0, observed["value"], np.nan)
    columns = [_column(table, name, records, grid, ids) for name in table.spellings if name.upper() not in RESERVED]
    return Data(
        id_bytes=encode_ids(ids),
        start=start,
        time=grid(records.time),
        kind=grid(records.kind),
        row=grid(table.frame.index.to_numpy(np.int32)[records.source]),
        samples=_Grid(records.subject[is_sample], len(ids))(position[is_sample], -1),
        doses=Doses(*map(dose_grid, required), **optional) if len(doses) else None,
        observed=Observed(**{name: grid(v, np.nan if v.dtype == float else 0) for name, v in observed.items()}),
        columns={column.name.lower(): values for column, values in columns},
        layout=Layout(
            columns=tuple(column for column, _ in columns),
            compartments=tuple(compartment.categories),
            has_resets=bool((records.kind & RESET).any()),
            has_modelled=(bool((doses["modelled"] == 1).any()), bool((doses["modelled"] == 2).any())),
            source=table.source,
            **layout,
        ),
    )


def _column(table: Table, name: str, records: Records, grid: _Grid, ids: list[str]) -> tuple[Column, np.ndarray]:
    """A column that may be a covariate or an output. What is wrong with it matters only if a model reads it."""
    spelled, cells, problem = table.spellings[name], table.values(name), ""
    labels, why_not_numbers = (cells.labels, cells.why_not_numbers) if isinstance(cells, Text) else (None, "")
    if labels and len(labels) > MAX_LABELS:
        return Column(spelled, CONSTANT, (), why_not_numbers, why_not_numbers), np.zeros(len(ids))
    values = records.cells(cells.codes if isinstance(cells, Text) else cells)

    def changes(starts: np.ndarray) -> bool:
        return bool((np.fmax.reduceat(values, starts) > np.fmin.reduceat(values, starts)).any())

    first = np.flatnonzero(starts_of(records.subject))
    varies = (
        CONSTANT
        if not changes(first)
        else OVER_TIME
        if changes(np.flatnonzero(starts_of(records.period)))
        else BY_PERIOD
    )
    per_subject = np.fmax.reduceat(values, first)
    if (absent := np.isnan(per_subject)).any():
        place = table.place(records.source[first[absent.argmax()]], name)
        problem = f'{place}: the value is missing on every row of subject "{ids[absent.argmax()]}"'
    complete = varies == CONSTANT and not (np.isnan(values) & records.own_row).any()
    return Column(spelled, varies, labels, why_not_numbers, problem), per_subject if complete else grid(values, np.nan)
