"""The two layouts of a table, long and with a column for each dose, as one list of entries."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.files import Cells, Wanted, clean_name
from ..data.source import as_table, open_cells
from ..data.table import Table
from ..errors import DataError, InputError, listed
from .cells import is_dose, read_doses, read_groups, read_responses, refuse_summary_row
from .settings import is_number

_ADVICE = "name the columns of a long table with dose and response"


class Columns(NamedTuple):
    """What to read. Without `dose` and `response`, the header holds the doses."""

    dose: str | None = None
    response: str | None = None
    total: str | int | None = None
    group: str | Sequence[str] | None = None
    where: str | None = None
    percent: bool = False
    decimal: str | None = None
    sheet: str | None = None


class Entries(NamedTuple):
    """One entry for each observation, or for each cell of a wide table."""

    curve: np.ndarray
    dose: np.ndarray
    is_control: np.ndarray | None  # by name
    y: np.ndarray
    is_percent: np.ndarray | None
    total: np.ndarray | None
    refuse: Callable[[np.ndarray, str, str], None]  # the wrong entries, which column, and the cause


def _table(cells: Cells, origin: str, columns: Columns, needed: Sequence[str]) -> Table:
    """Without blank rows, a row of units, or the rows that `where` excludes."""
    wanted, names = {name.lower() for name in needed}, cells.frame.columns.str.lower()
    table = as_table(cells, origin, [name for name in names[names.duplicated()] if name not in wanted], columns.decimal)
    blank = np.ones(len(table), bool)
    for name in needed:
        if (blank := blank & table.column(name).isna().to_numpy()).sum() == 0:
            break
    if columns.dose and (~blank).sum() > 1:  # a first row without any number holds the units
        first = [str(table.column(name).iloc[blank.argmin()]).strip() for name in needed]
        blank[blank.argmin()] = not any(is_dose(it) or re.match(r"[-+−<>]?[.,]?\d(?!/)", it) for it in first)
    table = table.keep(~blank)
    if not len(table):
        raise DataError(f"{origin}: it has no rows")
    if columns.where is not None and not len(table := table.keep(table.where(columns.where))):
        raise DataError(f"{origin}: no row meets the condition {columns.where!r}")
    return table


def _totals(table: Table, total: str | int | None) -> np.ndarray | None:
    if isinstance(total, str) and (total in table or not total.isdecimal()):
        return table.numbers(total)
    return None if total is None else np.full(len(table), float(total))


def read_long(
    source: Any, columns: Columns, groups: list[str], notes: list[str]
) -> tuple[Entries, np.ndarray, Table, Cells]:
    dose, response = clean_name(columns.dose), clean_name(columns.response)
    if not (dose and response):
        raise InputError("dose and response must be the names of columns")
    names = {"dose": dose, "response": response, "total": clean_name(columns.total)}
    if len({name.lower() for name in (*names.values(), *groups)}) < 3 + len(groups):
        raise InputError("dose, response, total and group must be different columns")
    known = {name.lower() for name in (*names.values(), *groups)}
    wanted = Wanted(dose.lower(), known, [name.lower() for name in groups], "give the name of the column of doses")
    cells, origin = open_cells(source, wanted, columns.sheet)
    table = _table(cells, origin, columns, [dose, response])
    curve, labels = read_groups(table, groups)
    if groups:
        refuse_summary_row(table, groups[0], curve, labels)
    total = _totals(table, columns.total if is_number(columns.total) else names["total"] or None)

    def refuse(wrong: np.ndarray, role: str, cause: str) -> None:
        table.refuse(wrong, names[role], cause)

    rows = Entries(curve, *read_doses(table, dose, notes), *read_responses(table, response, notes), total, refuse)
    return rows, labels, table, cells


def _header_doses(table: Table, texts: list[str], notes: list[str]) -> tuple[Table, np.ndarray, np.ndarray | None]:
    """The header as a table of its own, the doses in it, and which are controls by name."""
    frame = pd.DataFrame({"dose": texts}, [f"of the header (dose {i + 1})" for i in range(len(texts))])
    heads = Table(frame, {"dose": "names"}, table.source, table.separator, table.stated_decimal)
    return heads, *read_doses(heads, "dose", notes)


def _wide_curves(table: Table, groups: list[str], others: list[str], notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """`others` are the columns before the doses. By default the first names the curves, or if it repeats, all do."""
    if not groups and not others and len(table) > 1:
        notes.append("No column names the curves, so each row is one, named by its number.")
        return np.arange(len(table), dtype=np.int32), table.frame.index.to_numpy()
    if not groups and others:
        groups += others[:1] if table.column(others[0]).is_unique else others
    curve, labels = read_groups(table, groups)
    if len(labels) < len(table):
        notes.append("Rows with the same name are replicates of one curve.")
    return curve, labels


def _has_numbers(column: pd.Series) -> bool:
    return bool(column.astype(str).str.fullmatch(r"[-+]?[\d.,]+").any())


def _dose_columns(cells: Cells, origin: str, named: set[str], from_file: bool) -> list[int]:
    """Their positions. `named` columns have another use."""
    header = list(cells.frame.columns)
    at = [i for i, name in enumerate(header) if is_dose(name) and name.lower() not in named]
    if len(at) < 3:
        raise DataError(f"{origin}: its columns are {listed(header)}, which are not doses; {_ADVICE}")
    renamed = [name for name in header if re.fullmatch(r"\d+\.\d+\.\d+|\d.*[^\d.]\.\d+", name)]
    if renamed and not from_file:
        raise DataError(f'{origin}: pandas has renamed a repeated dose to "{renamed[0]}"; give the path of the file')
    # Beside the doses, a name without a letter, or a spreadsheet's error, is more likely a damaged dose than a remark.
    beside = [i for i in (at[0] - 1, at[-1] + 1) if 0 < i < len(header) and re.fullmatch(r"[\W\d]*|#.*[!?]", header[i])]
    for i in sorted({*range(at[0], at[-1]), *(i for i in beside if _has_numbers(cells.frame.iloc[:, i]))} - set(at)):
        if header[i].lower() not in named and cells.frame.iloc[:, i].notna().any():
            raise DataError(f'{origin}: column {i + 1}, "{header[i]}", stands among the doses but is not named as one')
    return at


def read_wide(
    source: Any, columns: Columns, groups: list[str], notes: list[str]
) -> tuple[Entries, np.ndarray, Table, Cells]:
    cells, origin = open_cells(source, Wanted("three doses or more", (), (), _ADVICE, is_dose), columns.sheet)
    header, named = list(cells.frame.columns), {name.lower() for name in groups}
    named |= (
        {clean_name(columns.total).lower()}
        if isinstance(columns.total, str) and not columns.total.isdecimal()
        else set()
    )
    at = _dose_columns(cells, origin, named, isinstance(source, str | os.PathLike))
    keys = [name or "curve" * (i == 0) for i, name in enumerate(header)]
    for i in at:
        keys[i] = f"\0{i}"  # doses may repeat
    table = _table(cells._replace(frame=cells.frame.set_axis(keys, axis=1)), origin, columns, [keys[i] for i in at])
    commas = any(re.match(r"(\d+,\d{1,2}|0,\d+|\d+,\d{4,})(?!\d)", header[i]) for i in at)
    spellings = table.spellings | {keys[i]: header[i] for i in at}
    table = dataclasses.replace(table, spellings=spellings, stated_decimal=columns.decimal or ("," if commas else None))
    heads, dose, is_control = _header_doses(table, [header[i] for i in at], notes)
    curve, labels = _wide_curves(
        table, groups, [key for key in keys[: at[0]] if key.lower() not in named | {""}], notes
    )
    if unused := [key for key in keys if key[:1] not in ("", "\0") and key not in groups and key.lower() not in named]:
        notes.append(f"These columns are not named as doses, and are not used: {listed(unused)}.")
    responses, signs = zip(*(read_responses(table, keys[i], notes) for i in at))
    signs = tuple(np.zeros(len(table), bool) if it is None else it for it in signs)
    total = _totals(table, columns.total)

    def refuse(wrong: np.ndarray, role: str, cause: str) -> None:
        if wrong.any():
            column = int(wrong.argmax()) % len(at)
            if role == "dose":
                heads.refuse(np.arange(len(at)) == column, "dose", cause)
            table.refuse(wrong[column :: len(at)], str(columns.total) if role == "total" else keys[at[column]], cause)

    entries = Entries(
        curve.repeat(len(at)),
        np.tile(dose, len(table)),
        None if is_control is None else np.tile(is_control, len(table)),
        np.column_stack(responses).ravel(),
        np.column_stack(signs).ravel(),
        None if total is None else total.repeat(len(at)),
        refuse,
    )
    return entries, labels, table, cells
