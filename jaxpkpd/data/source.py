"""A file or a DataFrame as a `Table` under the reserved column names."""

import dataclasses
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from .files import Cells, Wanted, clean_name, read_cells
from .limits import check_shape
from .records import DOSE_COLUMNS, RESERVED
from .table import Table


def open_cells(source: Any, wanted: Wanted, sheet: str | None) -> tuple[Cells, str]:
    """The cells of a file or a DataFrame, and what to call it in messages."""
    if isinstance(source, str | os.PathLike):
        return read_cells(Path(source), wanted, sheet), str(source)
    try:
        frame = pd.DataFrame(source)
    except (TypeError, ValueError) as error:
        raise DataError(f"the data must be a path, a DataFrame or a dict of columns: {error}") from None
    check_shape("the DataFrame", *frame.shape)
    frame = frame.reset_index(drop=not all(name and name not in frame for name in frame.index.names))
    for i in np.flatnonzero(frame.dtypes.to_numpy() == np.dtype(object)):
        if pd.api.types.infer_dtype(column := frame.iloc[:, i]).startswith("mixed"):  # a list in a cell counts as text
            frame.isetitem(i, column.where(column.map(pd.api.types.is_hashable), column.map(str)))
    return Cells(frame.rename(columns=clean_name)), "the DataFrame"


def as_table(cells: Cells, origin: str, ignore: Sequence[str], decimal: str | None) -> Table:
    dropped = {"", *(name.lower() for name in ignore)}
    frame = cells.frame.loc[:, [name.lower() not in dropped for name in cells.frame.columns]]
    if (twice := frame.columns.str.lower().duplicated()).any():
        raise DataError(f'{origin}: two columns are named "{frame.columns[twice][0]}", in some letter case; rename one')
    spellings = {name.lower(): name for name in frame.columns}
    return Table(frame.rename(columns=str.lower), spellings, origin, cells.separator, decimal)


def load_table(
    source: Any,
    columns: Mapping[str, str | Sequence[str] | Mapping[str, str]],
    ignore: Sequence[str],
    decimal: str | None,
    sheet: str | None,
) -> Table:
    """The source's cells, under the reserved names."""
    given = {key.upper() if key.upper() in RESERVED else key: own for key, own in columns.items()}
    outputs = given.pop("DV") if isinstance(given.get("DV"), Mapping) else None
    renamed = {key: list(own) if isinstance(own, list | tuple) else [own] for key, own in given.items()}
    for key, own in renamed.items():
        if key not in RESERVED and (meant := _misspelt(key.upper())):  # its column would lose its meaning unnoticed
            raise DataError(f'columns: did you mean "{meant}" by "{key}"? If not, choose a name less like it')
        if not own or not all(isinstance(name, str) and name.strip() for name in own) or (len(own) > 1 and key != "ID"):
            raise DataError(f"columns: {key} needs the name of one column; only ID can be made of several")
    lowered = {key: [clean_name(name).lower() for name in renamed.get(key, [key])] for key in (*RESERVED, *renamed)}
    wanted = Wanted(lowered["TIME"][0], {name for own in lowered.values() for name in own}, lowered["ID"])
    cells, origin = open_cells(source, wanted, sheet)
    table = _without_blanks_and_comments(as_table(cells, origin, ignore, decimal))
    found = {key: [table.column(name) for name in lowered[key]] for key in renamed}
    frame, spellings = table.frame.copy(deep=False), dict(table.spellings)
    for key, parts in found.items():
        spellings[key.lower()] = "/".join(table.spellings[name] for name in lowered[key]) if key in RESERVED else key
        frame[key.lower()] = parts[0] if len(parts) == 1 else joined(table, lowered[key])
    # A reserved name that was given another meaning loses its own.
    lost = {name for key in renamed for name in lowered[key] if name.upper() in RESERVED or key not in RESERVED}
    lost -= {key.lower() for key in renamed}
    spellings = {name: spelled for name, spelled in spellings.items() if name not in lost}
    table = Table(frame[list(spellings)], spellings, origin, cells.separator, decimal)
    return table if outputs is None else _stacked(table, outputs)


def _misspelt(name: str) -> str | None:
    swapped = (it for it in RESERVED if sorted(it) == sorted(name))
    return next(swapped, None) or next(iter(difflib.get_close_matches(name, RESERVED, 1, 0.8)), None)


def _stacked(table: Table, outputs: Any) -> Table:
    """From a column for each output to a row for each value, with DV and DVID, so that values can be censored."""
    if not outputs or not all(isinstance(it, str) for it in (*outputs, *outputs.values())):
        raise DataError('columns: DV needs one column, or one for each output, as { cp = "conc", R = "effect" }')
    if taken := [it for it in ("DV", "DVID", "CENS", "LIMIT", "EVID", *DOSE_COLUMNS) if it in table]:
        raise DataError(f"{table.source}: with a column {taken[0]}, the values must be in one column, beside a DVID")
    names = [clean_name(it) for it in outputs.values()]
    cells = np.column_stack([table.column(name).to_numpy(object) for name in names])
    kept = pd.notna(cells)
    kept[:, 0] |= ~kept.any(axis=1)  # a row without a value may still hold a covariate or a dose
    rows, output = np.nonzero(kept)
    table = table.only(*(it for it in table.spellings if it not in map(str.lower, names))).take(rows)
    frame = table.frame.assign(dv=cells[kept], dvid=np.array(list(outputs), object)[output]).infer_objects()
    return dataclasses.replace(
        table, frame=frame, spellings=table.spellings | {"dv": " or ".join(names), "dvid": "DVID"}
    )


def joined(table: Table, names: list[str]) -> pd.Series:
    parts = []
    for name in names:
        codes, labels = table.labels(name, missing=("",))
        table.refuse(codes < 0, name, "this part of the ID is missing")
        parts.append(
            pd.Series(np.array([label.replace("/", "//") for label in labels], object)[codes], table.frame.index)
        )
    return parts[0].str.cat(parts[1:], sep="/")


def _without_blanks_and_comments(table: Table) -> Table:
    keep = table.frame.select_dtypes("number").notna().any(axis=1).to_numpy(copy=True)  # quick, and nearly all
    keep[~keep] = table.frame[~keep].notna().any(axis=1)
    if next(iter(table.spellings), None) == "c":
        codes, labels = table.labels("C")
        if not labels or any(label.upper().startswith("C") for label in labels):
            keep = keep & ~np.array([*(label.upper().startswith("C") for label in labels), False])[codes]
            table = table.only(*list(table.spellings)[1:])
    if keep.any():  # a first row without any number holds the units
        first = table.frame.iloc[keep.argmax()].dropna()
        keep[keep.argmax()] = (
            any(re.match(r"[-+−<]?[.,]?\d(?!/)", str(cell).strip()) for cell in first) or keep.sum() == 1
        )
    return table.keep(keep)
