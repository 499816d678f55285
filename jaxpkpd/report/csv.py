"""Tables as CSV files in which text stays text, and numbers keep all their digits."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd

_FORMULA = re.compile(r"[=@\t\r]|[-+](?!\d*\.?\d+$)")  # how a cell starts if a spreadsheet would run it
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_ROWS_AT_ONCE = 2**15
_LARGEST = np.finfo(float).max
Cells = Callable[[slice], list[bytes]]


def _cell(value: Any) -> bytes:
    text = "'" + value if isinstance(value, str) and _FORMULA.match(value) else str(value)
    return ('"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text).encode()


def _labels(column: pd.Series) -> Cells:
    codes, labels = pd.factorize(column)
    cells = np.array([*map(_cell, labels.tolist()), b""], object)
    return lambda rows: cells[codes[rows]].tolist()


def _numbers(columns: list[np.ndarray]) -> Cells:
    """Several columns as one. JSON's numbers are the shortest that read back exactly, and orjson prints them fast."""

    def cells(rows: slice) -> list[bytes]:
        block = np.column_stack([column[rows] for column in columns])
        text = orjson.dumps(np.clip(block, -_LARGEST, _LARGEST), option=orjson.OPT_SERIALIZE_NUMPY)[2:-2]
        if np.isinf(block).any():  # JSON has no infinity
            text = text.replace(orjson.dumps(float(_LARGEST)), b"inf")
        return text.replace(b"null", b"").split(b"],[")

    return cells


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    columns, parts = (frame.iloc[:, position] for position in range(frame.shape[1])), list[Cells]()
    for is_float, run in itertools.groupby(columns, lambda column: column.dtype == np.float64):
        alike = list(run)
        parts += [_numbers([column.to_numpy() for column in alike])] if is_float else map(_labels, alike)
    with path.open("wb") as file:
        file.write(b",".join(map(_cell, frame.columns)) + b"\n")
        for first in range(0, len(frame), _ROWS_AT_ONCE):
            cells = (part(slice(first, first + _ROWS_AT_ONCE)) for part in parts)
            file.write(b"\n".join(map(b",".join, zip(*cells))) + b"\n")
