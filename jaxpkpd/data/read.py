"""`read_data`: a file or a DataFrame to a `Data`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError, suggest
from .clock import read_times
from .dataset import DOSE, MEASURED, RECORD, RESET, Data
from .files import Cells, Wanted, clean_name, read_cells
from .ordering import acting_order, find_subjects, starts_of
from .packing import Records, pack
from .records import (
    DOSE_COLUMNS,
    RESERVED,
    Dose,
    doses_from_settings,
    read_doses,
    read_kinds,
    read_outputs,
    read_values,
    refuse_foreign_columns,
)
from .table import Table


def read_data(
    source: "str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any]",
    *,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    ignore: Sequence[str] = (),
    where: str | None = None,
    restart: str | None = None,
    doses: Sequence[Dose | Mapping[str, Any]] = (),
    lloq: float | str | None = None,
    start: float | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
) -> Data:
    """Read and check a table of doses and observations, with NONMEM's column names in any letter case.

    Args:
        source: A text file, an .xlsx workbook, a DataFrame, or a dict of columns.
        columns: The table's own names for the reserved ones, as `{"TIME": "time_h"}`. Several columns may form the ID.
        ignore: Columns to leave out.
        where: Keep the rows that meet this condition, such as `'study == "A" and dose > 0'`.
        restart: A column whose every value is a period with a fresh clock and state.
        doses: `Dose`s, for a table without dose rows.
        lloq: The lower limit of quantification, or the column that holds it. A DV below it is censored.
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
    table = _load(source, columns or {}, [ignore] if isinstance(ignore, str) else ignore, decimal, sheet)
    if where is not None:
        table = table.keep(table.where(where))
    if not len(table):
        raise DataError(f"{table.source}: " + (f"no row meets the condition {where!r}" if where else "it has no rows"))
    refuse_foreign_columns(table)

    time, is_clock = read_times(table, date_order)
    observed = read_values(table, lloq)
    value = observed.get("value", np.float64(0))
    kind = read_kinds(table, (value != 0) & ~np.isnan(value))
    has_dose_rows = bool((kind & DOSE).any())
    if has_dose_rows and doses:
        raise DataError(f"{table.source}: it has dose rows of its own, so it cannot be given doses as well")
    subject, ids, notices = find_subjects(table, time, kind, has_periods=restart is not None)
    period = subject if restart is None else _periods(table, subject, restart)
    order = acting_order(table, period, time, kind, undated=is_clock and "DATE" not in table and time.max() < 24)

    records = Records(order, subject[order], period[order], time[order], kind[order], np.ones(len(order), bool))
    if is_clock:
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


def _load(
    source: Any,
    columns: Mapping[str, str | Sequence[str]],
    ignore: Sequence[str],
    decimal: str | None,
    sheet: str | None,
) -> Table:
    """The source's cells, under the reserved names."""
    renamed = {key.upper(): [own] if isinstance(own, str) else list(own) for key, own in columns.items()}
    for key, own in renamed.items():
        if key not in RESERVED:
            raise DataError(f'columns: "{key}" is not a reserved name{suggest(key, RESERVED)}')
        if not own or not all(isinstance(name, str) and name.strip() for name in own) or (len(own) > 1 and key != "ID"):
            raise DataError(f"columns: {key} needs the name of one column; only ID can be made of several")
    lowered = {key: [clean_name(name).lower() for name in renamed.get(key, [key])] for key in RESERVED}
    if isinstance(source, str | os.PathLike):
        wanted = Wanted(lowered["TIME"][0], {name for own in lowered.values() for name in own}, lowered["ID"])
        cells, origin = read_cells(Path(source), wanted, sheet), str(source)
    else:
        try:
            frame = pd.DataFrame(source)
        except (TypeError, ValueError) as error:
            raise DataError(f"the data must be a path, a DataFrame or a dict of columns: {error}") from None
        frame = frame.reset_index(drop=not all(name and name not in frame for name in frame.index.names))
        cells, origin = Cells(frame.rename(columns=clean_name)), "the DataFrame"

    dropped = {"", *(name.lower() for name in ignore)}
    frame = cells.frame.loc[:, [name.lower() not in dropped for name in cells.frame.columns]]
    if (twice := frame.columns.str.lower().duplicated()).any():
        raise DataError(f'{origin}: two columns are named "{frame.columns[twice][0]}", in some letter case; rename one')
    table = Table(
        frame.rename(columns=str.lower), {n.lower(): n for n in frame.columns}, origin, cells.separator, decimal
    )
    table = _without_blanks_and_comments(table)
    found = {key: [table.column(name) for name in lowered[key]] for key in renamed}
    frame, spellings = table.frame.copy(deep=False), dict(table.spellings)
    for key, parts in found.items():
        spellings[key.lower()] = "/".join(table.spellings[name] for name in lowered[key])
        frame[key.lower()] = parts[0] if len(parts) == 1 else _joined(table, lowered[key])
    # A reserved name that was given another meaning loses its own.
    lost = [
        name for key in renamed for name in lowered[key] if name.upper() in RESERVED and name.upper() not in renamed
    ]
    spellings = {name: spelled for name, spelled in spellings.items() if name not in lost}
    return Table(frame[list(spellings)], spellings, origin, cells.separator, decimal)


def _joined(table: Table, names: list[str]) -> pd.Series:
    parts = []
    for name in names:
        codes, labels = table.labels(name, missing=("",))
        table.refuse(codes < 0, name, "this part of the ID is missing")
        parts.append(
            pd.Series(np.array([label.replace("/", "//") for label in labels], object)[codes], table.frame.index)
        )
    return parts[0].str.cat(parts[1:], sep="/")


def _without_blanks_and_comments(table: Table) -> Table:
    keep = table.frame.select_dtypes("number").notna().any(axis=1).to_numpy(copy=True)  # quick, and nearly all
    keep[~keep] = table.frame[~keep].notna().any(axis=1)
    if next(iter(table.spellings), None) == "c":
        codes, labels = table.labels("C")
        if not labels or any(label.upper().startswith("C") for label in labels):
            keep = keep & ~np.array([*(label.upper().startswith("C") for label in labels), False])[codes]
            table = table.only(*list(table.spellings)[1:])
    if keep.any():  # a first row without any number holds the units
        first = table.frame.iloc[keep.argmax()].dropna()
        keep[keep.argmax()] = (
            any(re.match(r"[-+−<]?[.,]?\d(?!/)", str(cell).strip()) for cell in first) or keep.sum() == 1
        )
    return table.keep(keep)


def _periods(table: Table, subject: np.ndarray, restart: str) -> np.ndarray:
    """Periods numbered by subject, and within it in order of appearance."""
    codes, labels = table.labels(restart)
    table.refuse(codes < 0, restart, "the period is missing")
    appearance, keys = pd.factorize(subject * len(labels) + codes)
    return np.argsort(np.argsort(keys // len(labels), kind="stable"))[appearance]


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
    parts, columns = [records], []
    for number, dose in enumerate(doses, 1):
        rows, dose_table = doses_from_settings(table, dose if isinstance(dose, Dose) else Dose(**dose), number, period)
        kind = np.full(len(rows), RECORD | DOSE, np.uint8)
        parts.append(Records(rows, subject[rows], period[rows], dose_table.numbers("TIME"), kind, kind == 0))
        columns.append(pd.DataFrame(read_doses(dose_table)))
    merged = Records(*map(np.concatenate, zip(*parts)))
    order = np.lexsort((merged.time, merged.period))
    added = order[order >= len(records.time)] - len(records.time)
    return merged.take(order), pd.concat(columns, ignore_index=True).iloc[added]


def _add_restarts(records: Records, begins: np.ndarray) -> Records:
    """Open each period but a subject's first with a reset."""
    at = np.flatnonzero(starts_of(records.period) & ~starts_of(records.subject))
    resets = records.take(at)._replace(time=begins[at], kind=RECORD | RESET, own_row=False)
    return Records(*(np.insert(old, at, new) for old, new in zip(records, resets)))
