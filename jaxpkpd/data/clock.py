"""The TIME column, and clock times and dates turned into hours."""

import re

import numpy as np
import pandas as pd

from ..errors import DataError
from .table import Table

_CLOCK = re.compile(r"(?<!\d)(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s*([ap])\.?m\.?)?$", re.IGNORECASE)
_ORDERS = ("ymd", "mdy", "dmy")


def read_times(table: Table, date_order: str | None) -> tuple[np.ndarray, bool]:
    """Each row's time, and whether it is a reading of a clock, in hours, that counts from no particular zero."""
    if (column := table.column("TIME")).dtype.kind in "mM":  # a DataFrame's durations, or its moments
        table.refuse(column.isna().to_numpy(), "TIME", "the time is missing")
        is_moment = column.dtype.kind == "M"
        return ((column - column.min() if is_moment else column) / pd.Timedelta(hours=1)).to_numpy(float), is_moment
    codes, labels = (None, []) if table.is_numeric("TIME") else table.labels("TIME")
    clocks = [_CLOCK.search(label) for label in labels]
    if codes is None or not any(clocks):
        times = table.numbers("TIME")
    else:
        table.refuse(np.array([*(clock is None for clock in clocks), False])[codes], "TIME", "{} is not a clock time")
        times = np.array([*(_hours(clock) for clock in clocks if clock), np.nan])[codes]
        dates = [label[: clock.start()].rstrip("T ,") for label, clock in zip(labels, clocks) if clock]
        if any(dates):  # date and time in one cell
            table.refuse(codes < 0, "TIME", "the time is missing")
            return times + 24 * _days(table, "TIME", codes, dates, date_order), True
    table.refuse(np.isnan(times), "TIME", "the time is missing; if this row is a note or a total, start it with #")
    if "DATE" not in table:
        return times, any(clocks)
    if not any(clocks):
        cause = '{} is no hour of the day; if TIME is already the time since the start, set ignore = ["DATE"]'
        table.refuse((times < 0) | (times > 24), "TIME", cause)
    codes, labels = table.labels("DATE")
    table.refuse(codes < 0, "DATE", "the date is missing")
    dates = [label.removesuffix(" 00:00:00") for label in labels]
    return times + 24 * _days(table, "DATE", codes, dates, date_order), True


def _hours(clock: re.Match[str]) -> float:
    hour = int(clock[1]) if not clock[4] else int(clock[1]) % 12 + 12 * (clock[4].lower() == "p")
    return hour + int(clock[2]) / 60 + float(clock[3] or 0) / 3600


def _days(table: Table, name: str, codes: np.ndarray, dates: list[str], stated_order: str | None) -> np.ndarray:
    """Days from the first date, under the one order of day, month and year that the column allows."""
    counts = [re.fullmatch(r"(-?\d{1,5})(?: days?)?", date) for date in dates]
    if all(counts):
        return np.array([float(count[1]) for count in counts if count])[codes]
    parts = (re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", date) for date in dates)
    texts = pd.Series(["-".join(re.findall(r"\d+|[^\W\d]+", date)) for date in parts])
    # Only ISO's dashes make a leading two-digit year likely enough to ask about.
    short_year_first = stated_order == "ymd" or bool(re.fullmatch(r"\d\d-\d\d-\d\d", dates[0]))
    readings = {
        order: _read_dates(texts, order, order != "ymd" or short_year_first)
        for order in ([stated_order] if stated_order else _ORDERS)
    }
    whole = {order: days - days[0] for order, days in readings.items() if not np.isnan(days).any()}
    if not whole:
        nearest = min(readings.values(), key=lambda days: np.isnan(days).sum())
        table.refuse(
            np.isnan(nearest)[codes], name, "{} is not a date with a day, month and year in the order of the other rows"
        )
    first, *others = whole.values()
    if any((other != first).any() for other in others):
        position = int(np.any([other != first for other in others], axis=0)[codes].argmax())
        raise DataError(
            f'{table.place(position, name)}: "{dates[codes[position]]}" can be read in the order '
            f'{" or ".join(whole)}, and no row settles which; set date_order = "{list(whole)[-1]}" or the like'
        )
    return first[codes] - first.min()


def _read_dates(texts: pd.Series, order: str, short_year: bool) -> np.ndarray:
    days = pd.Series(np.nan, texts.index)
    for year in ("%Y", "%y") if short_year else ("%Y",):
        for month in ("%m", "%b", "%B"):
            layout = "-".join({"y": year, "m": month, "d": "%d"}[part] for part in order)
            moments = pd.to_datetime(texts, format=layout, errors="coerce")
            days = days.fillna((moments - pd.Timestamp("2000-01-01")).dt.days)
    return days.to_numpy(float)
