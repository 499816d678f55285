"""A table, long or with a column for each dose, as checked assays."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from ..data.files import Cells, clean_name
from ..data.table import Table
from ..errors import DataError, InputError, listed
from .assays import Assays
from .cells import about_the_groups
from .layouts import Columns, Entries, read_long, read_wide
from .settings import Settings

_LOG_BASES = {"log10": 10.0, "log2": 2.0, "ln": np.e}
_SAYS_PERCENT = re.compile(r"(?i)%|percent|(?<![a-z])pct")
_SAYS_LOG = re.compile(r"(?i)(?<![a-z])(log|ln)(?![a-z])|^log(dose|conc)")
_SAYS_TOTAL = ("n", "total", "exposed", "tested", "treated")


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


def _doses(rows: Entries, present: np.ndarray, name: str | None, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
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
    if _SAYS_LOG.search(str(name)):
        rows.refuse(present, "dose", "by its column's name {} is a logarithm; say so with already_log, or rename it")
    return dose, np.log(dose)


def _counts(rows: Entries, present: np.ndarray, columns: Columns) -> np.ndarray:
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


def _responses(rows: Entries, present: np.ndarray, columns: Columns, settings: Settings) -> tuple[str, Any, Any]:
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
    """`continuous`: the responses, if nothing but the lack of a total made them so."""
    notes = []
    if missing := len(present) - np.count_nonzero(present):
        notes.append(f"{missing:,} missing {'response is' if missing == 1 else 'responses are'} left out.")
    if cells.comments:
        notes.append(f"Rows that start with # are comments, and are left out: {listed(cells.comments)}.")
    totals = [table.spellings[name] for name in _SAYS_TOTAL if name in table]
    if totals and continuous is not None and np.all(continuous[present] % 1 == 0):
        notes.append(f'The response is fitted as continuous. If it is a count, give "{totals[0]}" as the total.')
    elif continuous is not None and np.nanmin(continuous) >= 0 and np.nanmax(continuous) <= 1:
        notes.append("The response is fitted as continuous. If it is a proportion of individuals, give a link.")
    return notes


def read_experiment(source: Any, columns: Columns, settings: Settings) -> Experiment:
    if (columns.dose is None) != (columns.response is None):
        raise InputError("give both dose and response, or neither for a table with a column for each dose")
    if columns.decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {columns.decimal!r}')
    groups = [columns.group] if isinstance(columns.group, str) else list(columns.group or ())
    notes: list[str] = []
    read = read_wide if columns.dose is None else read_long
    rows, labels, table, cells = read(source, columns, [clean_name(name) for name in groups], notes)
    present = ~np.isnan(rows.y)
    if rows.total is not None:
        present &= (rows.total != 0) | (rows.y != 0)  # a group that was lost
    if not present.any():
        raise DataError(f"{table.source}: there are no responses")
    dose, x = _doses(rows, present, columns.dose, settings)
    kind, y, total = _responses(rows, present, columns, settings)

    notes += about_the_groups(labels)
    notes += _about_the_rows(
        table, cells, present, y if kind == "continuous" and not settings.asks_for_continuous else None
    )
    spelled = (table.spellings.get(clean_name(getattr(columns, it)).lower(), it) for it in ("dose", "response"))
    about = labels, kind, table.source, next(spelled), next(spelled), tuple(dict.fromkeys(notes))
    curve, parts = rows.curve, [x, y, total, dose]
    del rows, table, cells, x, y, total, dose  # a large table must not be held twice
    edges, order = _assembled(curve, len(labels), present, parts)
    found = Experiment(Assays(parts[0], parts[1], parts[2], edges), parts[3], order, *about)
    return _by_dose(found) if kind == "counts" and np.nanmax(parts[2]) == 1 else found
