"""`study`: a data set from a design, without a file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..errors import DataError
from .dataset import CONSTANT, Column, Data, encode_ids
from .limits import check_shape
from .read import read_data
from .records import RESERVED, Dose
from .table import label_of

MAX_SUBJECTS, MAX_RECORDS = 100_000_000, 2_000_000_000  # subjects of one group share their arrays


def study(
    times: Any,
    doses: Dose | Sequence[Dose] = (),
    *,
    subjects: int = 1,
    groups: Mapping[str, Sequence[Any]] | None = None,
    covariates: Mapping[str, Any] | None = None,
) -> Data:
    """A study in which everyone is sampled at `times`. A sample at the time of a dose is taken before it.

    Args:
        doses: A `Dose` may name a column of `groups` for any of its numbers, or in its `where`.
        subjects: How many in each group.
        groups: Columns with an entry for each group, such as `{"dose": [0, 10, 100]}`. The model can read them too.
        covariates: Columns with one number for all, or a number for each subject of the study.

    >>> study([1, 2, 4], Dose("mg", interval=24, repeats=6), subjects=2, groups={"mg": [10, 50]}).ids
    ['10-1', '10-2', '50-1', '50-2']
    """
    try:
        times, arms = np.sort(np.asarray(times, float).reshape(-1)), pd.DataFrame(groups or {"": [""]})
    except (TypeError, ValueError) as error:
        raise DataError(f"a study needs numbers for times, and lists of one length for groups: {error}") from None
    if not len(times) or not np.isfinite(times).all() or arms.empty:
        raise DataError("a study needs at least one sampling time and one group, and finite times")
    check_shape("the study, with one subject in each group", len(times) * len(arms), len(arms.columns))
    most = min(MAX_SUBJECTS, MAX_RECORDS // len(times)) // len(arms)
    if not isinstance(subjects, int | np.integer) or not 1 <= subjects <= most:
        raise DataError(
            f"subjects must be a whole number from 1 to {most:,}, not {subjects!r}; "
            f"the limits are {MAX_SUBJECTS:,} subjects and {MAX_RECORDS:,} records"
        )
    for name in (*(groups or ()), *(covariates or ())):
        if name.upper() in RESERVED:
            raise DataError(f"{name} is a reserved column, so it cannot name a group or a covariate")

    template = arms.assign(ID=range(len(arms))).merge(pd.DataFrame({"TIME": times}), how="cross")
    one_each = read_data(template, doses=[doses] if isinstance(doses, Dose) else doses)
    count = subjects * len(arms)

    def repeated(array: np.ndarray) -> np.ndarray:
        return (
            np.broadcast_to(array, (count, *array.shape[1:])) if len(arms) == 1 else np.repeat(array, subjects, axis=0)
        )

    data = jax.tree.map(repeated, one_each)
    numbers = np.arange(1, subjects + 1).astype(f"S{len(str(subjects))}")
    labels = ["/".join(map(label_of, arm)).encode() for arm in arms.itertuples(index=False)]
    if len(set(labels)) < len(labels):
        raise DataError("two groups are the same; to have more subjects, raise subjects")
    ids = (
        np.array(labels)
        if groups and subjects == 1
        else np.concatenate([(label + b"-" * bool(groups)) + numbers for label in labels])
    )
    extra = {name: _covariate(name, values, count) for name, values in (covariates or {}).items()}
    columns = (*data.layout.columns, *(Column(name, CONSTANT) for name in extra))
    if len({column.name.lower() for column in columns}) < len(columns):
        raise DataError("two groups or covariates have the same name, in some letter case")
    return dataclasses.replace(
        data,
        id_bytes=encode_ids(ids),
        row=np.broadcast_to(np.int32(0), data.row.shape),
        columns=data.columns | {name.lower(): values for name, values in extra.items()},
        layout=dataclasses.replace(data.layout, columns=columns, source="the study"),
    )


def _covariate(name: str, values: Any, count: int) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray_chkfinite(values, float), count)
    except (TypeError, ValueError):
        raise DataError(
            f"covariate {name} must be one finite number, or {count} of them; text goes in groups"
        ) from None
