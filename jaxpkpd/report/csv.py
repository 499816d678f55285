"""Tables as CSV files in which text stays text."""

from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = r"[=@\t\r]|[-+](?!\d*\.?\d+$)"  # how a cell starts if a spreadsheet would run it


def _as_text(cells: Any) -> Any:
    return cells.where(~cells.str.match(_FORMULA), "'" + cells)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    frame = frame.set_axis(_as_text(frame.columns), axis=1)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            codes, labels = pd.factorize(frame.iloc[:, position])
            frame.isetitem(position, _as_text(labels).take(codes))
    frame.to_csv(path, index=False, lineterminator="\n")
