"""`read_data`: a file or a DataFrame to a `Data`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from .clock import read_times
from .dataset import DOSE, MEASURED, RECORD, RESET, STEADY_FROM_TROUGH, Data
from .limits import check_shape
from .ordering import acting_order, find_subjects, starts_of
from .packing import Records, pack
from .records import (
    DOSE_COLUMNS,
    Dose,
    doses_from_settings,
    read_doses,
    read_kinds,
    read_outputs,
    read_values,
    refuse_foreign_columns,
)
from .source import load_table
from .table import Table

MAX_DOSES = 2_000  # given apart from the table


def read_data(
    source: "str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any]",
    *,
    columns: Mapping[str, str | Sequence[str] | Mapping[str, str]] | None = None,
    ignore: Sequence[str] = (),
    where: str | None = None,
    restart: str | Sequence[str] | None = None,
    doses: Sequence[Dose | Mapping[str, Any]] = (),
    lloq: float | str | Mapping[str, float] | None = None,
    start: float | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
) -> Data:
    """Read and check a table of doses and observations, with NONMEM's column names in any letter case.

    Args:
        source: A text file, an .xlsx workbook, a DataFrame, or a dict of columns.
        columns: The table's own names for the reserved ones, as `{"TIME": "time_h"}`. Several columns may form the ID,
            and DV may have one for each output, as `{"cp": "conc", "R": "effect"}`. Any other key renames a covariate.
        ignore: Columns to leave out.
        where: Keep the rows that meet this condition, such as `'study == "A" and dose > 0'`.
        restart: A column, or several, whose every value is a period with a fresh clock and state.
        doses: `Dose`s, for a table without dose rows.
        lloq: The lower limit of quantification, its column, or one for each DVID. A DV below it is censored.
        start: When the initial conditions hold. By default at the first record, or at 0 if there are no dose rows.
        decimal, date_order, sheet: `"."` or `","`; `"dmy"`, `"mdy"` or `"ymd"`; a sheet's name. Needed only
            where the file leaves it open.

    Raises:
        DataError: With the file, row, column and cause.

    >>> read_data({"ID": ["a", "a", "b"], "TIME": [0, 1, 2]}).ids
    ['a', 'b']
    """
    for name, given, allowed in (("decimal", decimal, (".", ",")), ("date_order", date_order, ("dmy", "mdy", "ymd"))):
        if given is not None and given not in allowed:
            raise DataError(f"{name} must be one of {' '.join(map(repr, allowed))}, not {given!r}")
    if len(doses) > MAX_DOSES:
        raise DataError(f"there are {len(doses):,} doses; the limit is {MAX_DOSES:,}, so use repeats or dose rows")
    table = load_table(source, columns or {}, [ignore] if isinstance(ignore, str) else ignore, decimal, sheet)
    if where is not None:
        table = _filtered(table, where)
    if not len(table):
        raise DataError(f"{table.source}: " + (f"no row meets the condition {where!r}" if where else "it has no rows"))
    refuse_foreign_columns(table)

    time, is_clock = read_times(table, date_order)
    observed, has_value = read_values(table, lloq)
    value, kind = observed.get("value", np.float64(0)), read_kinds(table, has_value)
    has_dose_rows = bool((kind & DOSE).any())
    if has_dose_rows and doses:
        raise DataError(f"{table.source}: it has dose rows of its own, so it cannot be given doses as well")
    subject, ids, notices = find_subjects(table, time, kind, has_periods=restart is not None)
    period = subject if restart is None else _periods(table, subject, restart)
    order = acting_order(table, period, time, kind, undated=is_clock and "DATE" not in table and time.max() < 24)

    records = Records(order, subject[order], period[order], time[order], kind[order], np.ones(len(order), bool))
    if is_clock and doses and "DATE" not in table and time.max() < 1000 and _first_in_period(records).any():
        if start is None:
            raise DataError(
                f"{table.source}: TIME is in hours and minutes, so it is unclear when the doses were given; set "
                "start = 0 if it is the time since the dose, or give start and the doses' times as hours of the clock"
            )
    elif is_clock:
        records = records._replace(time=np.round(records.time - _first_in_period(records), 12))
    if doses:
        records, dose_columns = _add_doses(table, records, doses, subject, period)
    else:
        dose_rows = table.only(*DOSE_COLUMNS, "CMT").take(order[records.kind & DOSE > 0])
        dose_columns = pd.DataFrame(read_doses(dose_rows))
    begins = _begins(table, records, start, from_first_record=has_dose_rows or is_clock)
    first = begins[starts_of(records.subject)]
    if restart is not None:
        records = _add_restarts(records, begins)
    output, outputs, output_column = read_outputs(table, (kind & MEASURED > 0) & ~np.isnan(value))
    if output is not None:
        observed["output"] = output
    described = {"outputs": outputs, "output_column": output_column, "has_dose_rows": has_dose_rows}
    return pack(table, records, ids, first, dose_columns, observed, notices=tuple(notices), **described)


def _filtered(table: Table, where: str) -> Table:
    kept = table.where(where)
    if "AMT" in table and not (doses := table.numbers("AMT", default=0) > 0)[kept].any():
        subject = table.labels("ID", missing=("",))[0] if "ID" in table else np.zeros(len(table))
        cause = 'the condition drops this dose and all others, but keeps its subject; add "or AMT > 0" to it'
        table.refuse(doses & np.isin(subject, subject[kept]), "AMT", cause)
    return table.keep(kept)


def _periods(table: Table, subject: np.ndarray, restart: str | Sequence[str]) -> np.ndarray:
    """Periods numbered by subject, and within it in order of appearance."""
    appearance = subject
    for name in [restart] if isinstance(restart, str) else restart:
        codes, labels = table.labels(name)
        table.refuse(codes < 0, name, "the period is missing")
        appearance = pd.factorize(appearance * len(labels) + codes)[0]
    owners = subject[np.unique(appearance, return_index=True)[1]]
    return np.argsort(np.argsort(owners, kind="stable"))[appearance]


def _first_in_period(records: Records) -> np.ndarray:
    new = starts_of(records.period)
    return records.time[new][np.cumsum(new) - 1]


def _begins(table: Table, records: Records, start: float | None, from_first_record: bool) -> np.ndarray:
    """For each record, when its period begins."""
    first = _first_in_period(records)
    if start is None:
        return first if from_first_record else np.minimum(first, 0.0)
    if (early := first < start).any() or not np.isfinite(start):
        raise DataError(f"{table.place(records.source[early.argmax()], 'TIME')}: this is before the start, {start}")
    return np.full(len(first), float(start))


def _add_doses(
    table: Table, records: Records, doses: Sequence[Any], subject: np.ndarray, period: np.ndarray
) -> tuple[Records, pd.DataFrame]:
    table.refuse(
        np.isin(np.arange(len(table)), records.source[records.kind & RESET > 0]),
        "EVID",
        "with doses given apart from the table, use restart instead of a reset",
    )
    check_shape(f"{table.source} with its doses", len(table) + len(doses) * (int(period.max()) + 1))
    parts, columns = [records], []
    for number, dose in enumerate(doses, 1):
        rows, dose_table = doses_from_settings(table, dose if isinstance(dose, Dose) else Dose(**dose), number, period)
        kind = np.full(len(rows), RECORD | DOSE, np.uint8)
        parts.append(Records(rows, subject[rows], period[rows], dose_table.numbers("TIME"), kind, kind == 0))
        columns.append(pd.DataFrame(read_doses(dose_table)))
    merged = Records(*map(np.concatenate, zip(*parts)))
    # A sample at a dose's time comes before it. But one at steady state must see the earlier doses, as a trough.
    table_of_doses = pd.concat(columns, ignore_index=True)
    table_of_doses["steady"] *= STEADY_FROM_TROUGH
    not_steady = np.append(np.ones(len(records.time), bool), table_of_doses["steady"] == 0)
    order = np.lexsort((not_steady, merged.time, merged.period))
    added = order[order >= len(records.time)] - len(records.time)
    return merged.take(order), table_of_doses.iloc[added]


def _add_restarts(records: Records, begins: np.ndarray) -> Records:
    """Open each period but a subject's first with a reset."""
    at = np.flatnonzero(starts_of(records.period) & ~starts_of(records.subject))
    resets = records.take(at)._replace(time=begins[at], kind=RECORD | RESET, own_row=False)
    return Records(*(np.insert(old, at, new) for old, new in zip(records, resets)))
