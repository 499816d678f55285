"""What each row of a table means, under NONMEM's column names."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError, suggest
from .dataset import DOSE, MEASURED, RECORD, RESET, SAMPLE
from .limits import MAX_REPEATS
from .table import BELOW_LIMIT, Table, label_of

DOSE_COLUMNS = ("AMT", "RATE", "DUR", "II", "ADDL", "SS")
RESERVED = ("ID", "TIME", "DATE", "EVID", "CMT", "DV", "MDV", "DVID", "CENS", "LIMIT", *DOSE_COLUMNS)

# Columns that change what a row means in other tools. Taking one for a covariate would give other numbers.
_FOREIGN = {
    "TINF": "DUR",
    "ADM": "CMT",
    "YTYPE": "DVID",
    "DAT1": "DATE",
    "DAT2": "DATE",
    "DAT3": "DATE",
    "AMOUNT": "AMT",
}
_UNSUPPORTED = ("CONT", "L2")


@dataclasses.dataclass(frozen=True)
class Dose:
    """A dose or a regimen. For `read_data`, a number may also be the name of the column that holds it.

    Args:
        amount, time: How much, and when. An observation at that same time comes before the dose.
        compartment: A state's name or number.
        duration, rate: For an infusion. A rate of −1 or −2 takes the rate or the duration from the model.
        interval, repeats: `repeats` further doses follow, `interval` apart.
        steady_state: The dose has been given every `interval` for ever.
        where: For `read_data`, a condition that picks the subjects or periods that get the dose.
    """

    amount: float | str
    time: float | str = 0.0
    _: dataclasses.KW_ONLY
    compartment: int | str = 1
    duration: float | str = 0.0
    rate: float | str = 0.0
    interval: float | str = 0.0
    repeats: int | str = 0
    steady_state: bool = False
    where: str | None = None

    def columns(self) -> dict[str, Any]:
        values = self.amount, self.rate, self.duration, self.interval, self.repeats, int(self.steady_state)
        return {"TIME": self.time, **dict(zip(DOSE_COLUMNS, values))}


def refuse_foreign_columns(table: Table) -> None:
    for name in (*_FOREIGN, *_UNSUPPORTED):
        if name in table and _FOREIGN.get(name, "") not in table:
            spelled = table.spellings[name.lower()]
            use = f'columns = {{ {_FOREIGN[name]} = "{spelled}" }} to use it, or ' if name in _FOREIGN else ""
            raise DataError(
                f"{table.source}: column {spelled} has a meaning in other tools that it does not have here; "
                f'set {use}ignore = ["{spelled}"]'
            )


def _coded(table: Table, name: str, allowed: Sequence[int]) -> np.ndarray:
    values = table.numbers(name, default=0)
    if name in table:
        table.refuse(~np.isin(values, allowed), name, f"{{}} is not one of {', '.join(map(str, allowed))}")
    return values


def read_kinds(table: Table, has_value: np.ndarray) -> np.ndarray:
    """Each row's bits of `Data.kind`. `has_value` marks rows whose DV is neither missing nor 0."""
    amount, measured = table.numbers("AMT", default=0), _coded(table, "MDV", (0, 1)) == 0
    if "EVID" in table:
        evid = _coded(table, "EVID", (0, 1, 2, 3, 4))
        dose, reset, sample = (evid == 1) | (evid == 4), evid >= 3, evid == 0
        table.refuse(~dose & (amount != 0), "AMT", "{} is on a row whose EVID is not a dose's, 1 or 4")
        if "AMT" not in table:
            table.refuse(dose, "EVID", 'this is a dose, but there is no column AMT; set columns = { AMT = "..." }')
        unstated = dose & np.isnan(table.numbers("AMT")) if "AMT" in table else dose
        table.refuse(unstated & (table.numbers("SS", default=0) == 0), "AMT", "this dose has no amount")
        measured &= sample
    else:
        dose, reset = (
            (amount != 0) | (table.numbers("SS", default=0) * table.numbers("RATE", default=0) != 0) & ~has_value,
            np.zeros(len(table), bool),
        )
        sample = ~dose | (has_value & measured)
        if "DV" in table:  # with a column per output, a dose row's values are judged when the outputs are known
            measured &= sample
    bits = ((RESET, reset), (SAMPLE, sample), (MEASURED, measured), (DOSE, dose))
    return np.asarray(sum((np.uint8(bit) * on for bit, on in bits), np.uint8(RECORD)), np.uint8)


def read_doses(table: Table) -> dict[str, Any]:
    """The columns of `Doses` for a table that has only dose rows, with the compartments as labels."""
    amount, rate, duration, interval, repeats = (table.numbers(name, default=0) for name in DOSE_COLUMNS[:-1])
    steady = _coded(table, "SS", (0, 1, 2))
    constant = (steady > 0) & (amount == 0) & ((rate > 0) | (rate == -1))
    disagree = (rate != 0) & (duration > 0) & ~np.isclose(rate * duration, amount, rtol=1e-3, atol=0)
    for wrong, name, cause in (
        (amount < 0, "AMT", "{} is negative"),
        ((rate < 0) & (rate != -1) & (rate != -2), "RATE", "{} is negative, but not -1 or -2"),
        (duration < 0, "DUR", "{} is negative"),
        (disagree, "DUR", "{} does not agree with AMT and RATE; give one of RATE and DUR"),
        (interval < 0, "II", "{} is negative"),
        ((repeats < 0) | (repeats % 1 != 0), "ADDL", "{} is not a whole number of further doses"),
        (repeats > MAX_REPEATS, "ADDL", f"{{}} is above the limit of {MAX_REPEATS:,} repeats"),
        ((repeats > 0) & (interval == 0), "ADDL", "repeats need an interval, II"),
        ((steady > 0) & (interval == 0) & ~constant, "SS", "a steady state needs II, or else AMT 0 and a RATE"),
        (constant & (repeats > 0), "ADDL", "a constant infusion at steady state cannot repeat"),
    ):
        table.refuse(wrong, name, cause)
    return {
        "amount": amount,
        "compartment": pd.Categorical.from_codes(*_names(table, "CMT", "1")),
        "rate": np.maximum(rate, 0),
        "duration": np.where(rate == 0, duration, 0.0),
        "modelled": np.maximum(-rate, 0).astype(np.int32),
        "interval": np.where((repeats > 0) | (steady > 0), interval, 0.0),
        "repeats": repeats.astype(np.int32),
        "steady": steady.astype(np.int32),
    }


def _names(table: Table, name: str, default: str) -> tuple[np.ndarray, list[str]]:
    """Codes and sorted labels for a column of names or numbers, in which 0 and missing mean `default`."""
    codes, labels = table.labels(name) if name in table else (np.full(len(table), -1), [])
    plain = [re.sub(r"^(\d+)[.,]0*$", r"\1", label) for label in labels]
    named = [*(default if label == "0" else label for label in plain), default]
    used = sorted({named[code] for code in pd.unique(codes)})
    positions = {label: i for i, label in enumerate(used)}
    return np.array([positions.get(label, 0) for label in named], np.int32)[codes], used


def read_outputs(table: Table, measured: np.ndarray) -> tuple[np.ndarray | None, tuple[str, ...], str | None]:
    """Which output each measured row is of: codes, their labels, and the column that said so."""
    name = next((name for name in ("DVID", "CMT") if name in table), None)
    if name is None or "DV" not in table:
        return None, (), None
    codes = np.zeros(len(table), np.int32)
    codes[measured], labels = _names(table.only(name).keep(measured), name, "")
    return codes, tuple(labels), name


def _limits(table: Table, lloq: Any) -> np.ndarray:
    """Each row's quantification limit, or NaN."""
    if lloq is None or isinstance(lloq, str):
        return table.numbers(lloq) if lloq else np.broadcast_to(np.nan, len(table))
    codes, labels = table.labels("DVID") if "DVID" in table else (np.zeros(len(table), int), [])
    if not isinstance(lloq, Mapping):
        if len(set(labels) - {"0"}) > 1:
            raise DataError(
                f"{table.source}: it has several outputs, so give lloq by DVID, as {{ {labels[0]} = {lloq} }}"
            )
        return np.full(len(table), lloq, float)
    if unknown := [key for key in lloq if str(key) not in labels]:
        raise DataError(f'{table.source}: lloq names "{unknown[0]}", which is no DVID{suggest(unknown[0], labels)}')
    by_label = {str(key): limit for key, limit in lloq.items()}
    return np.array([*(by_label.get(label, np.nan) for label in labels), np.nan], float)[codes]


def read_values(table: Table, lloq: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """DV with its censoring, as columns of `Observed`; and which cells hold something other than 0."""
    below = np.zeros(len(table), bool)
    if "DV" not in table:
        if lloq is not None or "CENS" in table:
            raise DataError(f'{table.source}: censoring needs a DV column; set columns = {{ DV = "..." }}')
        return {}, below
    limits, used = (
        _limits(table, lloq),
        (table.numbers("MDV", default=0) == 0) & (table.numbers("EVID", default=0) == 0),
    )
    if not table.is_numeric("DV"):
        codes, labels = table.labels("DV")
        worded = np.array([*(bool(BELOW_LIMIT.fullmatch(label)) for label in labels), False])[codes] & ~np.isnan(limits)
        below = worded | np.array([*(label.startswith("<") for label in labels), False])[codes]
        table = table.replace("DV", table.column("DV").astype(object).mask(worded, "0").where(used))
    value, censoring = table.numbers("DV", prefix="<"), _coded(table, "CENS", (-1, 0, 1))
    has_value = below | ((value != 0) & ~np.isnan(value))
    if lloq is not None:
        under = (value < limits) & (censoring == 0)
        value, below = np.where(under & ~(below & (value > 0)), limits, value), below | under
    censoring = np.where(below, 1, censoring).astype(np.int32) * (
        used & (has_value | (table.numbers("AMT", default=0) == 0))
    )
    if "BLQ" in table:
        codes, labels = table.labels("BLQ")
        flagged = np.array([*(label.lower() in ("1", "y", "yes", "true", "blq") for label in labels), False])[codes]
        cause = 'this value is flagged but not censored; set lloq, or ignore = ["BLQ"] to fit it as it is'
        table.refuse(flagged & used & ~np.isnan(value) & (censoring == 0), "BLQ", cause)
    if not censoring.any():
        return {"value": value}, has_value
    limit = table.numbers("LIMIT") if "LIMIT" in table else np.full(len(table), np.nan)
    table.refuse((censoring != 0) & (censoring * (value - limit) <= 0), "LIMIT", "{} is on the wrong side of DV")
    return {"value": value, "censoring": censoring, "limit": limit}, has_value


def doses_from_settings(table: Table, dose: Dose, number: int, period: np.ndarray) -> tuple[np.ndarray, Table]:
    """The dose rows that one `Dose` stands for: the row of `table` that each belongs with, and a table of them."""
    chosen = np.flatnonzero(table.where(dose.where) if dose.where else np.ones(len(table), bool))
    if not len(chosen):
        raise DataError(f"{table.source}: no row meets dose {number}'s condition {dose.where!r}")
    if not isinstance(dose.time, str):
        left_out = np.isin(period, period[chosen]) & ~np.isin(np.arange(len(table)), chosen)
        cause = f"dose {number}'s condition holds for only some rows of this subject; if these are periods, set restart"
        table.refuse(left_out, "TIME", cause)
    given = dose.columns()
    frame = pd.DataFrame({k: table.numbers(v)[chosen] if isinstance(v, str) else v for k, v in given.items()}, chosen)
    by_dose = frame.groupby([period[chosen], frame["TIME"].to_numpy()], sort=False)
    for name, column in given.items():
        if isinstance(column, str):
            differs = (by_dose[name].transform("first") != frame[name]) & frame[name].notna() & frame["TIME"].notna()
            cause = "{} differs from an earlier row for the same dose; for separate periods, add the column to restart"
            table.refuse(np.isin(np.arange(len(table)), chosen[differs]), column, cause)
    rows = frame.assign(position=chosen).groupby([period[chosen], frame["TIME"].to_numpy()], sort=False).first()
    undosed = ~np.isin(period, period[rows["position"][rows["AMT"].notna()]])
    for name in ("AMT", "TIME"):
        if isinstance(given[name], str):
            table.refuse(undosed & np.isin(np.arange(len(table)), chosen), given[name], "the dose is missing")
    positions = rows.pop("position").to_numpy()
    rows = rows.assign(CMT=label_of(dose.compartment)).set_axis(table.frame.index[positions])
    spellings = {name.lower(): name for name in rows}
    return positions, Table(rows.rename(columns=str.lower), spellings, f"dose {number} for {table.source}")
