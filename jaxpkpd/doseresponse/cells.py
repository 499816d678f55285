"""Doses, responses and groups, as a bench spreadsheet spells them."""

import dataclasses
import re
import unicodedata

import numpy as np
import pandas as pd

from ..data.source import joined
from ..data.table import Table, labels_of
from ..errors import listed

_CONTROL = re.compile(r"(?i)(?:(?:solvent|vehicle|negative|untreated) )?(?:control|ctrl)|vehicle|untreated|dmso")
_QUANTITY = re.compile(r"([-+−]?(?:\d(?:[\d.,]| (?=\d{3}))*|[.,]\d+)(?:[eE][-+]?\d+)?) ?([^\W\d_][^\W_]*(?:/\w+)*|%)?")
_MOLAR = {"M": 0, "mM": -3, "µM": -6, "μM": -6, "uM": -6, "nM": -9, "pM": -12, "fM": -15}
_SUMMARIES = ("total", "sum", "mean", "average", "median", "sd")
_OUTCOMES = (
    ("dead", "alive"),
    ("died", "survived"),
    ("dead", "live"),
    ("yes", "no"),
    ("y", "n"),
    ("true", "false"),
    ("affected", "unaffected"),
)


def is_dose(text: str) -> bool:
    return bool(_QUANTITY.fullmatch(text) or _CONTROL.fullmatch(text))


def _rewritten(table: Table, name: str, codes: np.ndarray, texts: list[str]) -> np.ndarray:
    """A column's numbers, with its distinct cells replaced."""
    frame = pd.DataFrame({name.lower(): np.array([*texts, None], object)[codes]}, table.frame.index)
    decimal = "," if table.decimal == "," else table.stated_decimal  # or else the new cells may show it
    spellings = {name.lower(): table.spellings[name.lower()]}
    return dataclasses.replace(table, frame=frame, spellings=spellings, stated_decimal=decimal).numbers(name)


def read_doses(table: Table, name: str, notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The doses, and which of them are controls by name. A unit may follow each number."""
    if table.is_numeric(name):
        return table.numbers(name), None
    codes, labels = table.labels(name)
    named = np.array([*(bool(_CONTROL.fullmatch(label)) for label in labels), False])
    parts = [_QUANTITY.fullmatch(label) for label in labels]
    texts = ["0" if control else part[1] if part else label for label, part, control in zip(labels, parts, named)]
    doses, units = _rewritten(table, name, codes, texts), [(part and part[2]) or "" for part in parts]
    used = [units[code] for code in np.unique(codes[doses > 0])]
    if len(set(used)) > 1:
        if not set(used) <= set(_MOLAR):
            other = np.array([*(unit != used[0] for unit in units), False])[codes] & (doses > 0)
            table.refuse(other, name, "{} is in another unit than the first dose; use one unit")
        chosen = max(sorted(set(used)), key=used.count)
        doses = doses * np.array([*(10.0 ** (_MOLAR.get(unit, 0) - _MOLAR[chosen]) for unit in units), 1])[codes]
        notes.append(f"The doses have several units, and were all converted to {chosen}.")
    return doses, named[codes]


def read_responses(table: Table, name: str, notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The responses, and which of them have a percent sign. An animal's may be a word, such as dead or alive."""
    if table.is_numeric(name):
        return table.numbers(name), None
    codes, labels = table.labels(name)
    words = {label.lower() for label in labels}
    if words and (pair := next((pair for pair in _OUTCOMES if words <= set(pair)), None)):
        notes.append(f'"{pair[0]}" counts as a response, and "{pair[1]}" as none.')
        return np.array([*(label.lower() == pair[0] for label in labels), np.nan])[codes], None
    signed = np.array([*(label.endswith("%") for label in labels), False])[codes]
    return _rewritten(table, name, codes, [label.removesuffix("%") for label in labels]), signed


def read_groups(table: Table, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's curve, numbered in order of appearance; and the curves' names, which may still be numbers."""
    if not names:
        return np.zeros(len(table), np.int32), np.array([""], object)
    cause = "the group is missing; if it is the one above, as in merged cells, write it in every row"
    for name in names[1:] and names:
        table.refuse(table.column(name).isna().to_numpy(), name, cause)
    cells = table.column(names[0]) if len(names) == 1 else joined(table, names)
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iu":
        values = cells.to_numpy()
        if np.all(values[1:] >= values[:-1]):  # as a screen's table usually is
            new = np.append(True, values[1:] != values[:-1])
            return np.cumsum(new, dtype=np.int32) - 1, values[new]
    codes, labels = pd.factorize(cells.array) if cells.dtype.kind in "iu" else labels_of(cells, ("",))
    table.refuse(codes < 0, names[0], cause)
    return codes.astype(np.int32), np.asarray(labels)


def refuse_summary_row(table: Table, name: str, curve: np.ndarray, labels: np.ndarray) -> None:
    """In a long table, a single row is no curve."""
    if len(labels) > 1 and str(labels[-1]).lower().rstrip(":") in _SUMMARIES:
        rows = curve == len(labels) - 1
        table.refuse(rows & (rows.sum() == 1), name, "{} looks like a summary, not a group; start the row with #")


def about_the_groups(labels: np.ndarray) -> list[str]:
    """Names that look like slips. A screen's come from a machine."""
    if labels.dtype != object or len(labels) > 10_000:
        return []
    keys = pd.Series([unicodedata.normalize("NFKC", label).casefold().strip(". \0") for label in labels])
    notes = [
        f'"{it}" is fitted as a curve; if that row sums up the others, remove it.'
        for it in labels[keys.isin(_SUMMARIES)]
    ]
    if len(twins := labels[keys.duplicated(keep=False)]):
        notes.append(f"These groups are spelled almost alike, and are fitted apart: {listed(twins)}.")
    return notes
