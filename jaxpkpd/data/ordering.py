"""Which subject and period each row belongs to, and the order in which its records act."""

import numpy as np
import pandas as pd

from ..errors import DataError, listed
from .dataset import DOSE, RESET, SAMPLE
from .limits import MAX_ID_LENGTH
from .table import Table

_ID_LIKE = ("subject", "subj", "subjid", "usubjid", "subject_id", "subject id", "patient", "animal", "mouse", "#id")


def starts_of(groups: np.ndarray) -> np.ndarray:
    """Where a value differs from the one before it."""
    return np.concatenate([[True], groups[1:] != groups[:-1]])[: len(groups)]


def find_subjects(
    table: Table, time: np.ndarray, kind: np.ndarray, has_periods: bool
) -> tuple[np.ndarray, list[str], list[str]]:
    """Each row's subject, the subjects' IDs, and notices."""
    if "ID" not in table:
        for name in _ID_LIKE:
            if name in table and len(table.labels(name)[1]) > 1:
                spelled = table.spellings[name]
                raise DataError(
                    f'{table.source}: there is no column ID; set columns = {{ ID = "{spelled}" }}, '
                    f'or ignore = ["{spelled}"] to take all rows as one subject'
                )
        return np.zeros(len(table), int), ["1"], []
    subject, ids = table.labels("ID", missing=("", "."))
    table.refuse(subject < 0, "ID", "the ID is missing; every row needs one")
    if len(longest := max(ids, key=len)) > MAX_ID_LENGTH:  # every ID is stored at the length of the longest
        table.refuse(subject == ids.index(longest), "ID", f"{{}} is longer than {MAX_ID_LENGTH} characters")
    if ids[-1].lower().rstrip(":") in ("total", "totals", "sum", "mean", "average") and len(ids) > 1:
        rows = subject == len(ids) - 1
        table.refuse(rows & (rows.sum() == 1), "ID", "{} looks like a summary, not a subject; start the row with #")
    first = np.flatnonzero(starts_of(subject))
    if len(first) == len(ids) or has_periods:
        return subject, ids, []

    # An ID that comes back is a new subject only if each of its blocks is a whole study on a restarted clock.
    blocks = pd.DataFrame({"subject": subject[first], "from": time[first], "to": np.maximum.reduceat(time, first)})
    whole = np.bitwise_or.reduceat(kind, first) & (DOSE | SAMPLE) == DOSE | SAMPLE
    restarts = ~(blocks["from"] >= blocks.groupby("subject")["to"].shift()) & (kind[first] & RESET == 0)
    visit = blocks.groupby("subject").cumcount()
    separate = (whole & (restarts | (visit == 0))).groupby(blocks["subject"]).transform("all") & (visit > 0)
    if not separate.any():
        return subject, ids, []
    codes, keys = pd.factorize(blocks["subject"] + len(ids) * visit.where(separate, 0))
    names = [ids[key % len(ids)] + (f" ({key // len(ids) + 1})" if key >= len(ids) else "") for key in keys]
    again = listed(name for name, key in zip(names, keys) if key >= len(ids))
    notice = f"{table.source}: an ID that comes back with its own doses and a restarted clock is a new subject: {again}"
    return np.repeat(codes, np.diff(first, append=len(table))), names, [notice]


def acting_order(table: Table, period: np.ndarray, time: np.ndarray, kind: np.ndarray, undated: bool) -> np.ndarray:
    """Rows by period and time, keeping the file's order at equal times. Refuses what sorting could get wrong."""
    order = np.argsort(period, kind="stable")
    period, time, kind = period[order], time[order], kind[order]
    new = starts_of(period)
    back = np.concatenate([[False], time[1:] < time[:-1]]) & ~new & (kind & RESET == 0)
    if not back.any():
        return order

    def refuse(periods: np.ndarray, why: str) -> None:
        wrong = np.zeros(len(order), bool)
        wrong[order] = back & np.isin(period, periods)
        table.refuse(wrong, "TIME", f"the time runs backwards, to {{}}, {why}")

    refuse(period[back & undated], "and a clock time does not say which day it is; add a DATE column")
    refuse(period[kind & RESET > 0], "in a subject with a reset; put its rows in order")
    first = np.flatnonzero(new | back)  # of each run of rows that is in order
    whole = period[first][np.bitwise_or.reduceat(kind, first) & (DOSE | SAMPLE) == DOSE | SAMPLE]
    refuse(
        whole[~starts_of(whole)], "and doses start again; mark a new period with EVID 4 or restart, or sort the rows"
    )

    by_time = np.lexsort((np.where(np.isin(period, period[back]), time, 0), period))
    run, period, time, kind = np.cumsum(new | back)[by_time], period[by_time], time[by_time], kind[by_time]
    tied = (time[1:] == time[:-1]) & (period[1:] == period[:-1]) & (run[1:] != run[:-1])
    later = time[1:] > time[new][np.cumsum(new) - 1][1:]
    unclear = tied & later & ((kind[1:] ^ kind[:-1]) & DOSE > 0)
    refuse(period[1:][unclear], "so it is unclear whether a sample at a dose's time is before it; sort the rows")
    return order[by_time]
