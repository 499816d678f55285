"""Files to cells: finding the header and the separator of a text file, or the sheet of a workbook."""

import contextlib
import csv
import functools
import io
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd

from ..errors import DataError, listed
from .limits import MAX_FILE_BYTES, check_shape, read_file
from .workbook import read_sheets

MISSING = ("", ".", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan")
_SEPARATORS = (",", ";", "\t", "|", " ")
_HEADER_WITHIN = 200  # lines
_LEAST_VALUES = 3
_MAX_UNWRITTEN = 10_000_000  # cells, of empty lines under a wide header
_COMMENT = r"#(?!N/A|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL)!|NAME\?)"  # a spreadsheet's error is no comment


class Wanted(NamedTuple):
    """What the header should hold, in lower case."""

    key: str  # the name of a column of numbers, which marks the header
    known: Collection[str]
    ids: Collection[str]  # columns whose cells are kept as typed
    advice: str = 'if it has another name, give that as columns = { TIME = "..." }'
    is_value: Callable[[str], bool] | None = None  # in place of `key`: the header has several names that are values

    def is_id(self, name: str) -> bool:
        return name.lower() in self.ids or bool(self.is_value and not self.is_value(name))


class Cells(NamedTuple):
    frame: pd.DataFrame  # indexed by row number
    separator: str | None = None
    comments: tuple[int, ...] = ()  # the rows under the header that start with #


def read_cells(path: Path, wanted: Wanted, sheet: str | None) -> Cells:
    content = read_file(path, MAX_FILE_BYTES)
    if content.startswith(b"PK\x03\x04"):
        return _read_workbook(path, content, wanted, sheet)
    if path.suffix.lower() == ".xls" and content.startswith(b"\xd0\xcf"):
        raise DataError(f"{path}: this is the old Excel format; save it as .xlsx or .csv")
    content = _as_utf8(path, content)  # a large file is held once
    try:
        return _read_text(path, content, wanted)
    except (csv.Error, pd.errors.ParserError) as error:
        if "field limit" in str(error):
            raise DataError(
                f"{path}: a quote is left open, or a line is longer than {csv.field_size_limit():,} characters"
            ) from None
        raise DataError(f"{path}: its quotes or line ends are malformed ({str(error).strip()})") from None


def _as_utf8(path: Path, content: bytes) -> bytes:
    """With plain line ends."""
    if not content.isascii() or b"\0" in content:  # which is UTF-8 already, and takes no time to see
        readings = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
        # Its own ranking can put Windows-1252 above valid UTF-8, which garbles a lone symbol such as a minus sign.
        decoded = max(readings, key=lambda reading: "utf_8" in reading.could_be_from_charset, default=None)
        if decoded is None:
            raise DataError(f"{path}: this is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV in UTF-8")
        content = str(decoded).encode()
        del readings, decoded
        if b"\0" in (content := content.rstrip(b"\0")):  # pandas would end the cell there
            row = content.count(b"\n", 0, content.index(b"\0")) + 1
            raise DataError(f"{path}, row {row}: it holds a zero byte, so the file is damaged or is not text")
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def clean_name(name: Any) -> str:
    return "" if pd.isna(name) else " ".join(str(name).split())


def _score(cells: Sequence[Any], below: Sequence[Any], wanted: Wanted) -> tuple[bool, int] | None:
    """How much a row looks like the header. A title or a comment may hold the word "time" too."""
    names = [clean_name(cell).lower() for cell in cells]
    if wanted.is_value:
        return (True, 0) if sum(map(wanted.is_value, names)) >= _LEAST_VALUES else None
    if wanted.key not in names:
        return None
    column = names.index(wanted.key)
    heads_times = column < len(below) and bool(re.match(r"\s*[-+]?[.,]?\d", str(below[column])))
    return heads_times, sum(name in wanted.known for name in names)


def _no_header(place: object, wanted: Wanted, found: str) -> DataError:
    sought = wanted.key if wanted.is_value else f'a column named "{wanted.key.upper()}"'
    return DataError(f"{place}: no header row has {sought} ({found}); {wanted.advice}")


def _split(line: str, separator: str) -> list[str]:
    spaced = line.replace("\t", " ").strip() if separator == " " else line
    return next(csv.reader([spaced], delimiter=separator, skipinitialspace=True), [])


def _find_header(path: Path, lines: list[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """Its line, its separator and its names."""
    filled = [(i, line) for i, line in enumerate(lines) if line.strip(' \t,;"')]
    best: tuple[Any, int, str, list[str]] | None = None
    split = functools.cache(_split)  # many titles can have the same line below them
    for k, (i, line) in enumerate(filled):
        if not wanted.is_value and wanted.key.partition(" ")[0] not in line.lower():
            continue
        below = next((other for _, other in filled[k + 1 :] if not re.match(r"\s*#|[Cc]\b", other)), "")
        for separator in _SEPARATORS:
            cells = _split(line.lstrip("#@"), separator)  # NONMEM users hide the header behind a #
            score = _score(cells, split(below, separator), wanted)
            if score and (best is None or (*score, line[0] != "#") > best[0]):
                best = (*score, line[0] != "#"), i, separator, [clean_name(cell) for cell in cells]
    if best is None:
        if not filled:
            raise DataError(f"{path}: the file is empty")
        likeliest = max((line for _, line in filled), key=lambda line: (line[0] != "#", any(map(line.count, ",;\t|"))))
        raise _no_header(path, wanted, f"the table begins {likeliest[:120]!r}")
    return best[1:]


def _count_separators(body: io.BytesIO, separator: str) -> int:
    """Those outside quotes."""
    count, quoted = 0, np.False_
    while chunk := body.read(2**20):
        codes = np.frombuffer(chunk, np.uint8)
        found = codes == ord(separator)
        if quoted or b'"' in chunk:
            inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
            found, quoted = found & ~inside, inside[-1]
        count += int(np.count_nonzero(found))
    return count


def _read_text(path: Path, content: bytes, wanted: Wanted) -> Cells:
    top = list(itertools.islice(io.BytesIO(content[:1_000_000]), _HEADER_WITHIN))
    header, separator, names = _find_header(path, [line.decode(errors="ignore").rstrip("\n") for line in top], wanted)
    # From the header's line end on: an empty first line keeps pandas from inferring anything from the first row.
    start = sum(map(len, top[: header + 1])) - 1
    content += b"\n" * (content[start : start + 1] != b"\n")
    start += content[start : start + 1] != b"\n"
    comments: list[int] = []
    if content.find(b"#", start) >= 0 or names[0].upper() == "C":
        marks = rf'[ \t]*"?{_COMMENT}' + (rf'|"?[Cc]"?(?![^{separator}\n])' if names[0].upper() == "C" else "")
        comment, row, last = re.compile(rf"\n(?:{marks}).*".encode()), header + 1, start
        for found in comment.finditer(content, start):
            comments.append(row := row + content.count(b"\n", last, last := found.start() + 1))
        if comments:
            content, start = comment.sub(b"\n", memoryview(content)[start:]), 0
    ids = {i for i, name in enumerate(names) if wanted.is_id(name)}
    lines = int(sum(np.count_nonzero(part == 10) for part in np.array_split(np.frombuffer(content, np.uint8), 64)))

    def body() -> io.BytesIO:
        (stream := io.BytesIO(content)).seek(start)
        return stream

    def parse(width: int, **options: Any) -> pd.DataFrame:
        check_shape(path, lines, width)
        if lines * width > 2 * len(content) + _MAX_UNWRITTEN:
            raise DataError(f"{path}: most of its {lines:,} lines are far short of {width:,} cells; delete empty lines")
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                body(),
                sep=r"\s+" if separator == " " else separator,
                names=range(width),
                dtype=dict.fromkeys(ids, object),  # as categories, 1.1 and 1.10 would be one number
                na_values={i: [""] if i in ids else MISSING for i in range(width)},
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=separator != "\t" and content.find(b" ", start) >= 0,
                **options,
            )

    # pandas refuses a row that is too long. If none is, the count of separators shows whether one is too short.
    frame = None
    if separator != " ":
        with contextlib.suppress(pd.errors.ParserError, pd.errors.DtypeWarning):
            frame = parse(len(names))
    if frame is None or _count_separators(body(), separator) != (len(frame) - 1) * (len(names) - 1):
        width = _check_widths(path, io.TextIOWrapper(body(), "utf-8", newline="\n"), separator, names, header + 1)
        frame = parse(width, low_memory=False) if frame is None else frame
    frame.index += header + 1
    return Cells(frame.iloc[1:, : len(names)].set_axis(names, axis=1), separator, tuple(comments))


def _check_widths(path: Path, body: Iterable[str], separator: str, names: list[str], first_row: int) -> int:
    """The widest row's number of cells. A row with too few or too many would put values in the wrong columns."""
    named = max(i for i, name in enumerate(names) if name) + 1
    lines = (line.replace("\t", " ").strip() for line in body) if separator == " " else body
    widest = len(names)
    for row, cells in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), first_row):
        widest = max(widest, len(cells))
        if "".join(cells[len(names) :]).strip() or (len(cells) < named and "".join(cells).strip()):
            advice = (
                'write "." for a missing value' if len(cells) < named else f'quote any cell that holds "{separator}"'
            )
            raise DataError(
                f"{path}, row {row}: it has {len(cells)} cells but the header has {named}; "
                f"{advice}, and start a note with #"
            )
    return widest


def _read_workbook(path: Path, content: bytes, wanted: Wanted, sheet: str | None) -> Cells:
    sheets = read_sheets(path, content, sheet)
    tables, comments, fullest = {}, (), {}
    for name, frame in sheets.items():
        top: list[list[Any]] = frame.head(_HEADER_WITHIN).to_numpy().tolist()
        fullest[name] = max(([*filter(None, map(clean_name, cells))] for cells in top), key=len, default=[])
        scores = [(_score(cells, below, wanted), -i) for i, (cells, below) in enumerate(itertools.pairwise([*top, []]))]
        if candidates := [score for score in scores if score[0]]:
            header = -max(candidates)[1]
            rows = frame.iloc[header + 1 :].set_axis([clean_name(cell) for cell in top[header]], axis=1)
            is_comment = rows.iloc[:, 0].astype(str).str.match(_COMMENT)
            tables[name], comments = rows[~is_comment], tuple(rows.index[is_comment])
    if not tables:
        found = (f'sheet "{name}" has {listed(names, 12) or "no cells"}' for name, names in fullest.items())
        raise _no_header(path, wanted, "; ".join(found))
    if len(tables) > 1:
        raise DataError(f'{path}: the sheets {listed(tables)} all hold a table; choose one with sheet = "..."')
    (frame,) = tables.values()
    return Cells(frame, None, comments)
