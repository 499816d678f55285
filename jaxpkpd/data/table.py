"""Cells to numbers and labels, with errors that name the file, row and column."""

import dataclasses
import functools
import re
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd

from ..errors import DataError, ModelError, brief, suggest
from ..expressions import evaluate, parse
from .files import MISSING

BELOW_LIMIT = re.compile(r"(?i)<?\s*(blq|bql|bloq|b?lloq|loq|lod)")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eEdD][-+]?\d+)?", re.ASCII)
_WITH_COMMA = re.compile(r"<?\s*[-+−]?\d*(?:[.\s]\d{3})*,\d+([eE][-+]?\d+)?")
_GROUPED = {mark: re.compile(rf"<?\s*[-+−]?[1-9]\d{{0,2}}\{mark}\d{{3}}") for mark in ".,"}  # 1,234 or 1.234
_IN_THOUSANDS = {  # by decimal mark: 1,234.5 and 1.234,5, or with spaces
    mark: re.compile(rf"[-+−]?[1-9]\d{{0,2}}([\s{other}])\d{{3}}(?:\1\d{{3}})*(\{mark}\d+)?")
    for mark, other in (".,", ",.")
}


def label_of(cell: Any) -> str:
    """A cell as text. A whole number is `2`, also where pandas has made it `2.0`."""
    if type(cell) is not str and isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    return str(cell).strip().replace("\xa0", " ")  # a no-break space looks like any other


def labels_of(cells: pd.Series, missing: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each cell a position among the distinct labels, or −1; and those labels, in order of appearance."""
    codes, distinct = pd.factorize(cells)
    texts = map(label_of, distinct.tolist())
    merged, labels = pd.factorize(np.array([None if text in missing else text for text in texts], object))
    return np.append(merged, -1)[codes] if len(labels) < len(merged) else codes, labels


@dataclasses.dataclass(frozen=True)
class Text:
    """A column that holds text. Its values are positions in `labels`, and can only be compared."""

    codes: Any
    labels: tuple[str, ...]
    name: str
    why_not_numbers: str

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, str):
            self._refuse()
        if other in self.labels:
            return self.codes == self.labels.index(other)
        for label in self.labels:
            if label.lower() == other.lower().strip():
                raise DataError(f'column {self.name} is compared with "{other}", but the data spell it "{label}"')
        return self.codes == -1

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def _refuse(self, *_: Any) -> NoReturn:
        raise DataError(self.why_not_numbers)

    __pos__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns by lower-case name. The frame's index holds the row numbers that the user sees."""

    frame: pd.DataFrame
    spellings: dict[str, str]
    source: str
    separator: str | None = None
    stated_decimal: str | None = None

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.spellings

    def __len__(self) -> int:
        return len(self.frame)

    def keep(self, rows: np.ndarray) -> "Table":
        return self if rows.all() else self.take(np.flatnonzero(rows))

    def take(self, positions: np.ndarray) -> "Table":
        return dataclasses.replace(self, frame=self.frame.iloc[positions], stated_decimal=self.decimal)

    def only(self, *names: str) -> "Table":
        kept = {name.lower(): self.spellings[name.lower()] for name in names if name in self}
        return dataclasses.replace(self, frame=self.frame[list(kept)], spellings=kept, stated_decimal=self.decimal)

    def replace(self, name: str, cells: Any) -> "Table":
        return dataclasses.replace(self, frame=self.frame.assign(**{name.lower(): cells}), stated_decimal=self.decimal)

    def column(self, name: str) -> pd.Series:
        if name not in self:
            raise DataError(f'{self.source}: there is no column "{name}"{suggest(name, self.spellings.values())}')
        return self.frame[name.lower()]

    def place(self, position: int, name: str | None = None) -> str:
        column = f", column {self.spellings.get(name.lower(), name)}" if name else ""
        return f"{self.source}, row {self.frame.index[position]}{column}"

    def refuse(self, wrong: np.ndarray, name: str, cause: str) -> None:
        """Raise for the first row that is `wrong`. In `cause`, `{}` stands for the cell."""
        if wrong.any():
            position = int(wrong.argmax())
            cell = self.column(name).iloc[position] if name in self else None
            text = "an empty cell" if pd.isna(cell) else f'"{label_of(cell)[:60]}"'
            raise DataError(f"{self.place(position, name)}: {cause.replace('{}', text)}")

    def labels(self, name: str, missing: tuple[str, ...] = MISSING) -> tuple[np.ndarray, list[str]]:
        codes, labels = labels_of(self.column(name), missing)
        return codes, labels.tolist()

    def is_numeric(self, name: str) -> bool:
        dtype = self.column(name).dtype
        return pd.api.types.is_any_real_numeric_dtype(dtype) or pd.api.types.is_bool_dtype(dtype)

    def numbers(self, name: str, prefix: str = "", default: float = np.nan) -> np.ndarray:
        """A column as float64, with `default` for what is missing. Cells may start with `prefix`."""
        if name not in self and not np.isnan(default):
            return np.broadcast_to(np.float64(default), len(self))
        if self.is_numeric(name):
            values = self.column(name).to_numpy(float, na_value=np.nan)
        else:
            codes, labels = self.labels(name)
            texts = (self._plain(label.removeprefix(prefix)) for label in labels)
            parsed = [float(re.sub("[dD]", "e", text)) if _NUMBER.fullmatch(text) else np.nan for text in texts]
            values = np.array([*parsed, np.nan])[codes]
            if (wrong := np.isnan(values) & (codes >= 0)).any():
                self.refuse(wrong, name, "{} " + self._why_not_a_number(labels[codes[wrong.argmax()]]))
        self.refuse(np.isinf(values), name, "{} is not a finite number")
        if self.decimal == "," and (self.separator or not self.is_numeric(name)):
            self._refuse_grouping_points(name, values)
        return values if np.isnan(default) else np.where(np.isnan(values), default, values)

    def _plain(self, text: str) -> str:
        text = text.strip().replace("−", "-")
        if (grouped := _IN_THOUSANDS[self.decimal].fullmatch(text)) and (grouped[2] or grouped[1].isspace()):
            text = text.replace(grouped[1], "")
        return text.replace(",", ".") if self.decimal == "," else text

    def _why_not_a_number(self, text: str) -> str:
        if _WITH_COMMA.fullmatch(text):
            return 'is ambiguous: set decimal = "," if that is a decimal comma, or remove the thousands separator'
        if BELOW_LIMIT.fullmatch(text):
            return 'needs a limit: write it as "<0.05", or set lloq = 0.05'
        if text.startswith("<") and _NUMBER.fullmatch(text[1:].strip()):
            return "is not a number; only a PK/PD table's DV can be censored, and columns can name an output as DV"
        return 'is not a number; write "." for a missing value'

    def _refuse_grouping_points(self, name: str, values: np.ndarray) -> None:
        """Beside decimal commas, `1.250` may be a thousand and more. pandas has already read it as 1.25."""
        if self.is_numeric(name):
            pointed = (values % 1 > 0) & (np.abs(values) >= 1)
        else:
            codes, labels = self.labels(name)
            pointed = np.array([*(bool(_GROUPED["."].fullmatch(label)) for label in labels), False])[codes]
            if pointed.any():  # a workbook's real numbers have no decimal mark
                pointed &= self.column(name).map(lambda cell: isinstance(cell, str)).to_numpy(bool)
        self.refuse(pointed, name, "{} has a point, but other cells have decimal commas; use one decimal mark")

    @functools.cached_property
    def decimal(self) -> str:
        """A comma, if some cell has one that cannot be a thousands separator."""
        if self.stated_decimal:
            return self.stated_decimal
        for name in self.spellings:
            if name != "id" and not self.is_numeric(name):
                cells = [label for label in self.labels(name)[1] if _WITH_COMMA.fullmatch(label)]
                if any(self.separator == ";" or not _GROUPED[","].fullmatch(cell) for cell in cells):
                    return ","
        return "."

    def values(self, name: str) -> np.ndarray | Text:
        """A column as numbers if it can be, and otherwise as text."""
        try:
            return self.numbers(name)
        except DataError as error:
            codes, labels = self.labels(name)
            ranks = np.append(np.argsort(np.argsort(np.array(labels, object))), np.nan)
            return Text(ranks[codes], tuple(sorted(labels)), self.spellings[name.lower()], str(error))

    def where(self, condition: str) -> np.ndarray:
        """The rows for which an expression in the column names holds."""

        @functools.cache
        def look_up(name: str, rule: str | None) -> np.ndarray | Text:
            if name.lower() == "id" and not re.search(r"""(?i)\bid\s*[=!]=\s*["']|["']\s*[=!]=\s*id\b""", condition):
                return self.numbers(name)
            if name.lower() == "id":
                codes, labels = self.labels(name, missing=("",))
                return Text(codes, tuple(labels), name, f'in "{condition}", put the ID in quotes')
            return self.values(name)

        try:
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                return np.broadcast_to(np.asarray(evaluate(parse(condition).tree, look_up, ())) != 0, len(self))
        except ModelError as error:
            raise DataError(f"the condition {brief(condition)!r}: {error}") from None
