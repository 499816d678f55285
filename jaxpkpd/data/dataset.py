"""A study as padded arrays, with subjects on the first axis."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..arrays import pad_to
from ..errors import DataError

# The bits of `Data.kind`. At one record a reset comes first, then an observation, then a dose. Padding is 0.
RECORD, RESET, SAMPLE, MEASURED, DOSE = 1, 2, 4, 8, 16

STEADY_FROM_TROUGH = 3  # in `Doses.steady`: like 1, but records at the same time do not see the dose itself

CONSTANT, BY_PERIOD, OVER_TIME = range(3)  # how a column varies within a subject


class Doses(NamedTuple):
    """(subjects, doses) arrays, in record order. A column that is 0 throughout is None."""

    record: Any  # the dose's position among the subject's records
    amount: Any
    compartment: Any  # a position in `Layout.compartments`
    rate: Any = None
    duration: Any = None
    modelled: Any = None  # 1 where the model gives the rate, 2 where it gives the duration
    interval: Any = None
    repeats: Any = None
    steady: Any = None


class Observed(NamedTuple):
    """(subjects, records) arrays. A column that the table does not have is None."""

    value: Any = None  # NaN where there is none
    output: Any = None  # a position in `Layout.outputs`
    censoring: Any = None
    limit: Any = None


@dataclasses.dataclass(frozen=True)
class Column:
    """What is known about a column that has no reserved meaning."""

    name: str
    varies: int
    labels: tuple[str, ...] | None = None  # if it holds text
    why_not_numbers: str = ""
    why_no_covariate: str = ""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The part of a data set that decides what is compiled, or that only messages need."""

    columns: tuple[Column, ...]
    compartments: tuple[str, ...]
    outputs: tuple[str, ...]
    output_column: str | None  # "DVID" or "CMT"
    has_dose_rows: bool
    has_resets: bool
    has_modelled: tuple[bool, bool]  # rates, durations
    source: str = dataclasses.field(compare=False)
    notices: tuple[str, ...] = dataclasses.field(compare=False)


class Data(eqx.Module):
    """A checked study, from `read_data` or `study`. It is a pytree, so it passes through `jit`, `vmap` and `grad`.

    Attributes:
        time: (subjects, records) times.
        doses: `doses.amount`, `doses.rate` and so on, each (subjects, doses).
        observed: `observed.value` is DV, (subjects, records).
        columns: The other columns by lower-case name: (subjects,) if constant and complete, else like `time`.
    """

    id_bytes: Any  # an array rather than static text, so that another study's IDs compile nothing
    start: Any
    time: Any
    kind: Any
    row: Any  # the row of the table that each record came from
    samples: Any  # (subjects, observations) positions of the observation records, then −1
    doses: Doses | None
    observed: Observed
    columns: dict[str, Any]
    layout: Layout = eqx.field(static=True)

    def __len__(self) -> int:
        return self.time.shape[-2]

    @property
    def ids(self) -> list[str]:
        """The subjects' IDs, in order of first appearance."""
        return decode_ids(self.id_bytes).tolist()

    def __repr__(self) -> str:
        *stack, subjects, records = self.time.shape
        stacked = f"{' × '.join(map(str, stack))} sets of " if stack else ""
        return f"Data({stacked}{subjects} subjects with up to {records} records, from {self.layout.source})"


def encode_ids(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    text = np.array([name.encode() for name in ids]) if not isinstance(ids, np.ndarray) else ids
    width = -(-text.itemsize // 16) * 16
    return text.astype(f"S{width}").view(np.uint8).reshape(len(text), width)


def decode_ids(id_bytes: Any) -> np.ndarray:
    array = np.ascontiguousarray(id_bytes)
    return np.strings.decode(array.view(f"S{array.shape[-1]}")[..., 0])


def stack_data(sets: Sequence[Data]) -> Data:
    """Several data sets as one with a leading axis, for `jax.vmap`. Smaller ones gain empty subjects and records."""
    if not sets:
        raise DataError("stack_data needs at least one data set")
    layouts = [data.layout for data in sets]
    forms = {(it.output_column, *sorted((c.name.lower(), c.labels is None) for c in it.columns)) for it in layouts}
    if len(forms) > 1 or len({data.observed.value is None for data in sets}) > 1:
        raise DataError("data sets can only be stacked if they have the same columns, of the same types")
    by_name = [{column.name.lower(): column for column in layout.columns} for layout in layouts]
    layout = Layout(
        columns=tuple(_merge_columns([columns[name] for columns in by_name]) for name in by_name[0]),
        compartments=_union([layout.compartments for layout in layouts]),
        outputs=_union([layout.outputs for layout in layouts]),
        output_column=layouts[0].output_column,
        has_dose_rows=any(layout.has_dose_rows for layout in layouts),
        has_resets=any(layout.has_resets for layout in layouts),
        has_modelled=(any(it.has_modelled[0] for it in layouts), any(it.has_modelled[1] for it in layouts)),
        source="the stacked data",
        notices=sum((layout.notices for layout in layouts), ()),
    )
    aligned = [_align(data, layout, sets) for data in sets]

    def stack(path: Any, *arrays: Any) -> np.ndarray | None:
        if not (given := [np.asarray(array) for array in arrays if array is not None]):
            return None
        shape = tuple(np.max([array.shape for array in given], axis=0))
        fill = {".samples": -1, ".observed.value": np.nan, ".observed.limit": np.nan}.get(jax.tree_util.keystr(path), 0)
        if jax.tree_util.keystr(path).startswith(".columns") and len(shape) == 2:
            fill = np.nan
        none = np.zeros([0] * len(shape), given[0].dtype)
        return np.stack([pad_to(none if array is None else np.asarray(array), shape, fill) for array in arrays])

    return jax.tree.map_with_path(stack, *aligned, is_leaf=lambda node: node is None)


def _union(groups: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(sorted(set().union(*groups)))


def _merge_columns(columns: list[Column]) -> Column:
    return dataclasses.replace(
        columns[0],
        varies=max(column.varies for column in columns),
        labels=columns[0].labels and _union([column.labels or () for column in columns]),
        why_no_covariate=max(column.why_no_covariate for column in columns),
    )


def _align(data: Data, layout: Layout, sets: Sequence[Data]) -> Data:
    """`data` under the labels of `layout`, with the structure that all of `sets` can share."""

    def relabel(codes: Any, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
        table = np.array([*map(new.index, old), np.nan if codes.dtype == float else 0], codes.dtype)
        return table[np.nan_to_num(codes, nan=-1).astype(int)]

    columns, labels = {}, {column.name.lower(): column.labels for column in layout.columns}
    for column in data.layout.columns:
        values = data.columns[name := column.name.lower()]
        if column.labels:
            values = relabel(values, column.labels, labels[name] or ())
        if values.ndim < max(other.columns[name].ndim for other in sets):
            values = np.where(data.kind > 0, values[:, None], np.nan)
        columns[name] = values
    doses, observed = data.doses, data.observed
    if doses is not None:
        doses = doses._replace(compartment=relabel(doses.compartment, data.layout.compartments, layout.compartments))
    elif any(other.doses is not None for other in sets):
        doses = Doses(None, None, None)
    if observed.output is not None:
        observed = observed._replace(output=relabel(observed.output, data.layout.outputs, layout.outputs))
    return dataclasses.replace(data, doses=doses, observed=observed, columns=columns, layout=layout)
