"""The sheets of an .xlsx workbook as frames of cells."""

import contextlib
import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import DataError, listed
from .limits import check_shape

MAX_UNPACKED_BYTES, MAX_CELLS = 500_000_000, 20_000_000
_LAST_ROW = 2**20  # Excel's own


def read_sheets(path: Path, content: bytes, chosen: str | None) -> dict[str, pd.DataFrame]:
    """Every sheet, or the chosen one, indexed by row number and without its empty rows."""
    try:
        import openpyxl  # type: ignore[import-untyped]
    except ImportError:
        raise DataError(f"{path}: reading a workbook needs openpyxl: pip install openpyxl") from None
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if size > MAX_UNPACKED_BYTES:  # zipfile reads no more of a part than the size that it declares
            raise DataError(f"{path}: it unpacks to {size:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}, so use CSV")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which are not read
            contextlib.closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book,
        ):
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            if chosen is not None and chosen not in sheets:
                raise DataError(f'{path}: it has no sheet "{chosen}", only {listed(sheets)}')
            return {name: _cells(f'{path}, sheet "{name}"', sheets[name]) for name in ([chosen] if chosen else sheets)}
    except (DataError, MemoryError):
        raise
    except Exception as error:  # a damaged part raises whatever the code that meets it happens to raise
        raise DataError(f"{path}: this is not a readable .xlsx workbook ({str(error)[:200]})") from None


def _cells(place: str, sheet: Any) -> pd.DataFrame:
    """pandas would make a rectangle out to the furthest cell, and one stray cell can make that billions."""
    sheet.reset_dimensions()  # what a sheet declares is often wrong
    rows, width = {}, 0
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if cells:
            rows[number], width = cells, max(width, len(cells))
        if number > _LAST_ROW or len(rows) * width > MAX_CELLS:
            raise DataError(
                f"{place}: up to row {number:,} it spans {width:,} columns; the limit is {MAX_CELLS:,} cells in "
                f"{_LAST_ROW:,} rows, so delete any stray cells or save the table as CSV"
            )
    frame = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    filled = (frame.notna() & (frame != "")).to_numpy(bool)
    frame = frame.where(filled).loc[filled.any(axis=1), filled.any(axis=0)[::-1].cumsum()[::-1] > 0]
    check_shape(place, *frame.shape)
    return frame
