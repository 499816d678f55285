"""Padded arrays as tables, and status codes as words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, listed
from ..status import Status


def require_one_data_set(ids: np.ndarray) -> None:
    if ids.ndim != 1:
        raise InputError("this result holds several data sets; pick one with jax.tree.map(lambda x: x[i], result)")


def in_file_order(ids: np.ndarray, rows: Any, mask: Any, columns: Mapping[str, Any]) -> pd.DataFrame:
    """A row for each true entry of a (subjects, ...) `mask`, sorted by `rows`."""
    require_one_data_set(ids)
    mask = np.asarray(mask)
    order = np.argsort(np.broadcast_to(rows, mask.shape)[mask], kind="stable")
    subject = np.nonzero(mask)[0][order]
    cells = {name: np.broadcast_to(values, mask.shape)[mask][order] for name, values in columns.items()}
    frame = pd.DataFrame(cells, copy=False)
    frame.insert(0, "id", pd.array(ids, "str").take(subject), allow_duplicates=True)
    return frame


def messages(codes: Any) -> np.ndarray:
    return np.array([status.message for status in Status], object)[np.asarray(codes)]


def name_subjects(ids: np.ndarray, unit: str = "subject") -> str:
    return f"{unit}{'s' * (len(ids) > 1)} {listed(ids)}" if ids[0] else ""


def describe_statuses(codes: Any, ids: np.ndarray, about: str = "", unit: str = "subject") -> list[str]:
    """One sentence for each thing that went wrong, naming the subjects. An empty ID stands for all of them."""
    require_one_data_set(ids)
    codes, sentences = np.asarray(codes), []
    for code in np.unique(codes[codes != Status.OK]):
        place = ", ".join(filter(None, (about, name_subjects(ids[codes == code], unit))))
        sentences.append(f"{place}: {Status(code).message}" if place else Status(code).message)
    return sentences


def describe_ways(names: Sequence[str], used: np.ndarray) -> str:
    """Such as "fused", or "fused, then stiff for 3 subjects"."""
    counts = np.bincount(used, minlength=len(names))
    later = [f"then {name} for {n} subject{'s' * (int(n) > 1)}" for name, n in zip(names[1:], counts[1:]) if n]
    return ", ".join([names[0], *later])


def summary_tables(estimates: pd.DataFrame) -> list[pd.DataFrame]:
    """The shared estimates as they are, and the subjects' own in a line for each parameter."""
    own = estimates[estimates["id"] != ""]
    if own["id"].nunique() <= 1:
        return [estimates.drop(columns="id")] if len(estimates) else []
    groups = own.assign(flagged=own["status"] != "ok").groupby("parameter", sort=False)
    spread = groups["estimate"].agg(["median", "min", "max"])
    spread = spread.assign(**{"median se": groups["se"].median(), "flagged": groups["flagged"].sum()}).reset_index()
    return [table for table in (estimates[estimates["id"] == ""].drop(columns="id"), spread) if len(table)]
