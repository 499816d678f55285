"""A table, long or with a column for each dose, as checked assays."""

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
from .assays import Assays
from .cells import is_dose, note_case_twins, read_doses, read_groups, read_responses
from .settings import Settings, is_number

_LOG_BASES = {"log10": 10.0, "log2": 2.0, "ln": np.e}
_SAYS_PERCENT = re.compile(r"(?i)%|percent|(?<![a-z])pct")
_SAYS_TOTAL = ("n", "total", "exposed", "tested", "treated")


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


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    assays: Assays
    dose: np.ndarray  # of each row, not its logarithm
    order: np.ndarray | None  # of each row in the source, if that is another
    labels: np.ndarray  # of the curves
    kind: str  # "counts", "proportions" or "continuous"
    source: str
    dose_name: str = "dose"
    response_name: str = "response"
    notes: tuple[str, ...] = ()

    def take(self, curves: np.ndarray) -> "Experiment":
        part = {"assays": self.assays.take(curves), "dose": self.dose[self.assays.rows_of(curves)]}
        return dataclasses.replace(self, **part, order=None, labels=self.labels[curves])


class _Rows(NamedTuple):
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
    if columns.dose and (~blank).sum() > 1:
        first = [str(table.column(name).iloc[blank.argmin()]).strip() for name in needed[:2]]
        blank[blank.argmin()] = not any(is_dose(it) or re.match(r"[-+−<>]?[.,]?\d(?!/)", it) for it in first) and (
            first != ["nan", "nan"] or table.is_numeric(needed[0])
        )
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


def _long(source: Any, columns: Columns, groups: list[str], notes: list[str]) -> tuple[_Rows, np.ndarray, Table, Cells]:
    dose, response = clean_name(columns.dose), clean_name(columns.response)
    names = {"dose": dose, "response": response, "total": clean_name(columns.total)}
    if len({name.lower() for name in (*names.values(), *groups)}) < 3 + len(groups):
        raise InputError("dose, response, total and group must be different columns")
    known = {name.lower() for name in (*names.values(), *groups)}
    wanted = Wanted(dose.lower(), known, [name.lower() for name in groups], "give the name of the column of doses")
    cells, origin = open_cells(source, wanted, columns.sheet)
    table = _table(cells, origin, columns, [dose, response])
    curve, labels = read_groups(table, groups)
    total = _totals(table, columns.total if is_number(columns.total) else names["total"] or None)

    def refuse(wrong: np.ndarray, role: str, cause: str) -> None:
        table.refuse(wrong, names[role], cause)

    rows = _Rows(curve, *read_doses(table, dose, notes), *read_responses(table, response, notes), total, refuse)
    return rows, labels, table, cells


def _wide(source: Any, columns: Columns, groups: list[str], notes: list[str]) -> tuple[_Rows, np.ndarray, Table, Cells]:
    advice = "name the columns of a long table with dose and response"
    cells, origin = open_cells(source, Wanted("three doses or more", (), (), advice, is_dose), columns.sheet)
    header = list(cells.frame.columns)
    at = [i for i, name in enumerate(header) if is_dose(name) and name not in groups]
    if len(at) < 3:
        raise DataError(f"{origin}: its columns are {listed(header)}, which are not doses; {advice}")
    if not isinstance(source, str | os.PathLike) and (
        odd := [it for it in header if re.fullmatch(r"\d+\.\d+\.\d+", it)]
    ):
        raise DataError(
            f'{origin}: pandas has renamed a repeated dose to "{odd[0]}"; give the path of the file instead'
        )
    keys = [f"\0{i}" if i in at else name or "curve" * (i == 0) for i, name in enumerate(header)]  # doses may repeat
    table = _table(cells._replace(frame=cells.frame.set_axis(keys, axis=1)), origin, columns, [keys[i] for i in at])
    table = dataclasses.replace(table, spellings=table.spellings | {keys[i]: header[i] for i in at})
    if any(re.fullmatch(r"\d+,\d{1,2}|0,\d+|\d+,\d{4,}", header[i].split(" ")[0]) for i in at):
        table = dataclasses.replace(table, stated_decimal=columns.decimal or ",")
    heads = pd.DataFrame({"dose": [header[i] for i in at]}, ["of the header"] * len(at))
    heads = Table(heads, {"dose": "names"}, origin, table.separator, table.stated_decimal)
    dose, is_control = read_doses(heads, "dose", notes)

    if not groups:  # the first column names the curves, with as many more as it takes to tell the rows apart
        groups = [key for key in keys[: at[0]] if key and key != columns.total]
        groups = groups[:1] if groups and table.column(groups[0]).is_unique else groups
    curve, labels = read_groups(table, groups)
    if not groups and len(table) > 1:
        curve, labels = np.arange(len(table), dtype=np.int32), table.frame.index.to_numpy()
        notes.append("No column names the curves, so each row is one, named by its number.")
    if stray := [it for it in keys[at[0] : at[-1]] if it[:1] not in ("", "\0") and it not in groups]:
        raise DataError(f'{origin}: the column "{stray[0]}" stands among the doses but is not one; rename or move it')
    read = [read_responses(table, keys[i], notes) for i in at]
    signs = (
        None if all(it is None for _, it in read) else [np.zeros(len(y), bool) if it is None else it for y, it in read]
    )
    total = _totals(table, columns.total)

    def refuse(wrong: np.ndarray, role: str, cause: str) -> None:
        if wrong.any():
            column = int(wrong.argmax()) % len(at)
            if role == "dose":
                heads.refuse(np.arange(len(at)) == column, "dose", cause)
            table.refuse(wrong[column :: len(at)], str(columns.total) if role == "total" else keys[at[column]], cause)

    rows = _Rows(
        curve.repeat(len(at)),
        np.tile(dose, len(table)),
        None if is_control is None else np.tile(is_control, len(table)),
        np.column_stack([y for y, _ in read]).ravel(),
        None if signs is None else np.column_stack(signs).ravel(),
        None if total is None else total.repeat(len(at)),
        refuse,
    )
    return rows, labels, table, cells


def _doses(rows: _Rows, present: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The doses, and x."""
    dose = rows.dose
    rows.refuse(np.isnan(dose) & present, "dose", "the dose is missing; write it in every row, and 0 for a control")
    if settings.already_log:
        x = dose * np.log(_LOG_BASES[settings.already_log])
        rows.refuse(abs(x) > 200, "dose", "{} is too large for the logarithm of a dose")
        x = x if rows.is_control is None else np.where(rows.is_control, -np.inf, x)
        return np.where(x > -np.inf, _LOG_BASES[settings.already_log] ** dose, 0.0), x
    if not settings.log_dose:
        return dose, dose
    rows.refuse(dose < 0, "dose", "{} is negative; if the doses are logarithms, say so with already_log")
    return dose, np.log(dose)


def _counts(rows: _Rows, present: np.ndarray, columns: Columns) -> np.ndarray:
    y, total, refuse = rows.y, rows.total, rows.refuse
    assert total is not None
    refuse(np.isnan(total) & present, "total", "the total is missing")
    refuse(((total < 1) | (total != np.floor(total))) & present, "total", "{} must be a whole number from 1")
    refuse(y < 0, "response", "{} is negative")
    if columns.percent:
        refuse(y > 100, "response", "{} is above 100%")
        exact = y * total / 100  # a rounded percentage stands for the nearest count
        return np.where(abs(exact.round() - exact) <= total / 199, exact.round(), exact)
    advice = "if the responses are percentages of the totals, say so with percent"
    if rows.is_percent is not None:
        refuse(rows.is_percent, "response", f"{{}} is not a count; {advice}")
    refuse(y > total, "response", f"{{}} is above its total; {advice}")
    fractional = abs(y - y.round()) > 1e-9
    refuse(fractional, "response", f"{{}} is not a whole count; {advice}, and give proportions without a total")
    if _SAYS_PERCENT.search(columns.response or ""):
        refuse(y > 0, "response", f"{{}} is a percentage by its column's name; {advice}, or else rename the column")
    return y.round()


def _responses(rows: _Rows, present: np.ndarray, columns: Columns, settings: Settings) -> tuple[str, Any, Any]:
    """The kind of data, the responses, and the totals."""
    if rows.total is not None:
        if settings.asks_for_continuous:
            settings.for_quantal()  # which says why not
        return "counts", _counts(rows, present, columns), rows.total
    first = rows.y[present.argmax()]
    binary = first in (0, 1) and bool(np.all((rows.y == 0) | (rows.y == 1) | ~present)) and not columns.percent
    if settings.asks_for_continuous or not (binary or settings.asks_for_quantal or columns.percent):
        if columns.percent:
            raise InputError("percent is for a quantal response; a continuous one is fitted in its own unit")
        return "continuous", rows.y, None
    y = rows.y / 100 if columns.percent else rows.y
    y = y if rows.is_percent is None or columns.percent else np.where(rows.is_percent, y / 100, y)
    advice = "is outside 0 to 100%" if columns.percent else "is not a proportion; give the total, or say percent"
    rows.refuse((y < 0) | (y > 1), "response", f"{{}} {advice}")
    return "counts" if binary else "proportions", y, np.ones(len(y))


def _in_order(curve: np.ndarray, x: np.ndarray) -> np.ndarray | None:
    """The order by curve and dose, unless the rows have it."""
    if np.all((curve[1:] > curve[:-1]) | ((curve[1:] == curve[:-1]) & (x[1:] >= x[:-1]))):
        return None
    key, distinct = pd.factorize(x, sort=True)
    key += curve * np.int64(len(distinct))
    return np.argsort(key, kind="stable")


def _assembled(curve: np.ndarray, count: int, present: np.ndarray, columns: list[Any]) -> tuple[Any, ...]:
    """The edges of the curves, the order of the rows, and the columns in that order. x is the first."""
    order = None
    if not present.all():
        empty = np.bincount(curve[present], minlength=count) == 0
        if empty.any():  # each keeps one row, as a control without a value
            kept = np.flatnonzero(empty[curve])
            kept = kept[np.unique(curve[kept], return_index=True)[1]]
            columns[0], present = columns[0].copy(), present.copy()
            columns[0][kept], present[kept] = -np.inf, True
        order = np.flatnonzero(present)
        curve = curve[order]
    if (by_dose := _in_order(curve, columns[0] if order is None else columns[0][order])) is not None:
        curve, order = curve[by_dose], by_dose if order is None else order[by_dose]
    for i, column in enumerate(columns):  # one at a time, to spare memory
        columns[i] = column if order is None or column is None else column[order]
    return np.r_[0, np.flatnonzero(curve[1:] != curve[:-1]) + 1, len(curve)], None if by_dose is None else order


def _by_dose(found: Experiment) -> Experiment:
    """Animals as groups, which the tests of fit and the regressions need."""
    dose = found.dose[found.assays.is_new_dose]
    notes = (*found.notes, "Each row is one individual; those with the same dose were counted together.")
    return dataclasses.replace(found, assays=found.assays.merged(), dose=dose, order=None, notes=notes)


def _about_the_rows(table: Table, cells: Cells, present: np.ndarray, continuous: np.ndarray | None) -> list[str]:
    notes = []
    if missing := len(present) - np.count_nonzero(present):
        notes.append(f"{missing:,} missing {'response is' if missing == 1 else 'responses are'} left out.")
    if cells.comments:
        notes.append(f"Rows that start with # are comments, and are left out: {listed(cells.comments)}.")
    totals = [table.spellings[name] for name in _SAYS_TOTAL if name in table]
    if totals and continuous is not None and np.all(continuous[present] % 1 == 0):
        notes.append(f'The response is fitted as continuous. If it is a count, give "{totals[0]}" as the total.')
    return notes


def read_experiment(source: Any, columns: Columns, settings: Settings) -> Experiment:
    if (columns.dose is None) != (columns.response is None):
        raise InputError("give both dose and response, or neither for a table with a column for each dose")
    if columns.decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {columns.decimal!r}')
    groups = [columns.group] if isinstance(columns.group, str) else list(columns.group or ())
    notes: list[str] = []
    read = _wide if columns.dose is None else _long
    rows, labels, table, cells = read(source, columns, [clean_name(name) for name in groups], notes)
    present = ~np.isnan(rows.y)
    if rows.total is not None:
        present &= (rows.total != 0) | (rows.y != 0)  # a group that was lost
    if not present.any():
        raise DataError(f"{table.source}: there are no responses")
    dose, x = _doses(rows, present, settings)
    kind, y, total = _responses(rows, present, columns, settings)

    note_case_twins(labels, notes)
    notes += _about_the_rows(table, cells, present, y if kind == "continuous" else None)
    spelled = (table.spellings.get(clean_name(getattr(columns, it)).lower(), it) for it in ("dose", "response"))
    about = labels, kind, table.source, next(spelled), next(spelled), tuple(dict.fromkeys(notes))
    curve, parts = rows.curve, [x, y, total, dose]
    del rows, table, cells, x, y, total, dose  # a large table must not be held twice
    edges, order = _assembled(curve, len(labels), present, parts)
    found = Experiment(Assays(parts[0], parts[1], parts[2], edges), parts[3], order, *about)
    return _by_dose(found) if kind == "counts" and np.nanmax(parts[2]) == 1 else found
