"""The result of a fit, and its tables."""

import dataclasses
import itertools
import math
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from scipy import special

from ..arrays import is_traced, namespace
from ..data.dataset import Data, decode_ids
from ..errors import suggest
from ..model.base import Model
from ..model.parameter import take_apart, with_values
from ..objective.observation import HALF_LOG_2PI, Measured
from ..objective.space import LINEAR, LOG, LOGIT
from ..report.tables import describe_statuses, in_file_order, messages, require_one_data_set
from ..status import Status, failed


@dataclasses.dataclass(frozen=True)
class Description:
    """What a fit's arrays mean."""

    names: tuple[str, ...]  # of all parameters
    shapes: tuple[tuple[int, ...], ...]
    estimated: tuple[int, ...]  # positions in `names`
    shared: tuple[bool, ...]  # for each estimated number
    constants: tuple[str, ...]
    outputs: tuple[str, ...]
    method: str
    way: str
    omega_unused: bool

    def spans(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        """Where each estimated parameter and each constant lies among the entries, and its shape."""
        shapes = {self.names[i]: self.shapes[i] for i in self.estimated}
        shapes |= {f"{name} (output)" if name in self.names else name: () for name in self.constants}
        edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes.values()), initial=0))
        return {name: (slice(*edge), shape) for (name, shape), edge in zip(shapes.items(), edges)}

    def labels(self) -> list[str]:
        return [
            name + (str(list(index)) if index else "")
            for name, (_, shape) in self.spans().items()
            for index in np.ndindex(shape)
        ]


class Fit(eqx.Module):
    """Estimates for every subject. `fit["CL"]` and `fit.se["CL"]` have one value per subject, even if shared.

    Attributes:
        status: Each subject's `Status` code; 0 is success.
        log_likelihood: Each subject's, with all constants and without the priors.
        objective: What was minimised: minus that, plus ½ z² for each of the subject's own priors.
        covariance: (subjects, n, n) for the estimated numbers, in the order of `estimates`.
        iterations: How many times the objective was evaluated.
    """

    entries: Any  # (subjects, estimated numbers and constants)
    entry_se: Any
    entry_status: Any
    df: Any
    covariance: Any
    status: Any
    log_likelihood: Any
    objective: Any
    iterations: Any
    predicted: list[Any]
    weighted_residual: list[Any]
    measured: list[Measured]
    bounds: tuple[Any, Any, Any]  # the scale, and the lower and upper bounds
    values: list[Any]
    initial_model: Model
    data: Data
    description: Description = eqx.field(static=True)

    def _by_name(self, entries: Any) -> dict[str, Any]:
        spans = self.description.spans()
        return {name: entries[..., span].reshape(*entries.shape[:-1], *shape) for name, (span, shape) in spans.items()}

    @property
    def estimates(self) -> dict[str, Any]:
        """The estimated parameters, and the model's outputs that are constant in time."""
        return self._by_name(self.entries)

    @property
    def se(self) -> dict[str, Any]:
        """Standard errors; NaN for an estimate whose status is not `ok`."""
        return self._by_name(self.entry_se)

    @property
    def way(self) -> str:
        """How the equations were solved."""
        return self.description.way

    def __getitem__(self, name: str) -> Any:
        names = self.description.names
        if name in (estimates := self.estimates):
            return estimates[name]
        if name not in names:
            raise KeyError(f'there is no parameter "{name}"{suggest(name, {*names, *estimates})}')
        value, shape = self.values[names.index(name)], self.description.shapes[names.index(name)]
        leading = np.shape(value)[: np.ndim(value) - len(shape)]
        by_subject = value.reshape(*leading, *[1] * (self.status.ndim - len(leading)), *shape)
        return namespace(value).broadcast_to(by_subject, (*self.status.shape, *shape))

    @property
    def model(self) -> Model:
        """The model at the estimates, to simulate with. Unless all are shared, it is for these same subjects."""
        about, count = self.description, len(take_apart(self.initial_model).names)
        first = namespace(self.status).argmin(failed(self.status))
        own, common = {}, {}
        for i in about.estimated:
            if i < count and about.shared[about.spans()[about.names[i]][0].start]:
                common[i] = self[about.names[i]][first]
            elif i < count:
                own[i] = self[about.names[i]]
        return with_values(self.initial_model, own, common)

    @property
    def ofv(self) -> Any:
        """Each subject's −2 × log-likelihood without the 2π terms, as NONMEM prints it."""
        xp = namespace(self.measured)
        exact = (~xp.isnan(it.value) & (True if it.censoring is None else it.censoring == 0) for it in self.measured)
        return -2 * (self.log_likelihood + HALF_LOG_2PI * sum(mask.sum(axis=-1) for mask in exact))

    def intervals(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Wald limits for each entry, symmetric on the scale of estimation; Student's t if an SD was estimated."""
        estimate, df = np.asarray(self.entries, float), np.asarray(self.df, float)
        padding = [(0, 0)] * (estimate.ndim - 1) + [(0, len(self.description.constants))]
        scale, low, high = (
            np.pad(it, padding, constant_values=fill) for it, fill in zip(self.bounds, (LINEAR, -np.inf, np.inf))
        )
        half = np.asarray(self.entry_se) * special.stdtrit(df, (1 + level) / 2)
        with np.errstate(all="ignore"):
            share = (estimate - low) / (high - low)
            limits = (
                np.select(
                    [scale == LOG, scale == LOGIT],
                    [
                        estimate * np.exp(step / estimate),
                        low
                        + (high - low) * special.expit(special.logit(share) + step / ((estimate - low) * (1 - share))),
                    ],
                    estimate + step,
                )
                for step in (-half, half)
            )
            lower, upper = (np.clip(limit, low, high) for limit in limits)
        return lower, upper

    def _common(self) -> np.ndarray:
        """Which entries are the same for all subjects by construction."""
        shared, entries = self.description.shared, np.asarray(self.entries)
        fitted = entries[~failed(np.asarray(self.status)), len(shared) :]
        return np.append(shared, all(shared) & np.all(fitted == fitted[:1], axis=0)).astype(bool) & any(shared)

    def _representative(self) -> int:
        """The subject whose entries stand for the shared ones: one that was fitted, or else the one that failed."""
        status = np.asarray(self.status)
        return int(np.argmin(np.where(status == Status.NO_OBSERVATIONS, len(Status), status)))

    def to_frame(self) -> pd.DataFrame:
        """A row for each estimate, with its error, 95% limits and status. `id` is empty for a shared one."""
        ids, common = decode_ids(self.data.id_bytes), self._common()
        require_one_data_set(ids)
        lower, upper = self.intervals()
        columns = {
            "estimate": self.entries,
            "se": self.entry_se,
            "lower": lower,
            "upper": upper,
            "status": self.entry_status,
        }
        one = self._representative()
        columns = {name: np.concatenate([np.asarray(it)[one : one + 1], it]) for name, it in columns.items()}
        mask = np.concatenate([common[None], np.broadcast_to(~common, (len(ids), len(common)))])
        labels = np.array(self.description.labels(), object)
        frame = in_file_order(np.append("", ids), 0, mask, {"parameter": labels, **columns})
        return frame.assign(status=messages(frame["status"]))

    def predictions(self) -> pd.DataFrame:
        """A row for each observation, in file order, with its prediction, residual, and residual in SDs."""
        observed, predicted, weighted = (
            np.stack(columns, axis=-1)
            for columns in ([it.value for it in self.measured], self.predicted, self.weighted_residual)
        )
        columns = {
            "time": np.asarray(self.data.time)[..., None],
            "output": np.array(self.description.outputs, object),
            "observed": observed,
            "predicted": predicted,
            "residual": observed - predicted,
            "weighted_residual": weighted,
        }
        if self.measured[0].censoring is not None:
            censoring = np.asarray(self.measured[0].censoring)[..., None]
            columns |= {
                name: np.where(censoring == 0, columns[name], np.nan) for name in ("residual", "weighted_residual")
            }
            columns["censored"] = censoring
        rows = np.asarray(self.data.row)[..., None]
        return in_file_order(decode_ids(self.data.id_bytes), rows, ~np.isnan(observed), columns)

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the fit, in words."""
        ids, status, codes = decode_ids(self.data.id_bytes), np.asarray(self.status), np.asarray(self.entry_status)
        found = [*self.data.layout.notices, *describe_statuses(np.where(status == Status.NO_MAXIMUM, 0, status), ids)]
        if self.description.omega_unused:
            found.append("a pooled fit has no variability between subjects, so omega was not used")
        codes, one = np.where(codes == status[:, None], Status.OK, codes), self._representative()
        if (codes == Status.NO_STANDARD_ERROR).any():
            return [*found, Status.NO_STANDARD_ERROR.message]
        for label, common, column in zip(self.description.labels(), self._common(), codes.T):
            found += describe_statuses(*((column[one : one + 1], np.array([""])) if common else (column, ids)), label)
        return found

    def __repr__(self) -> str:
        heading = f"Fit ({self.description.method}, {self.way})"
        if is_traced(self) or np.ndim(self.status) > 1:
            return heading
        fitted = ~failed(np.asarray(self.status))
        log_likelihood = np.asarray(self.log_likelihood)[fitted].sum()
        total = f"{fitted.sum()} of {len(fitted)} subjects, log-likelihood {log_likelihood:.3f}"
        frame = self.to_frame()
        if len(fitted) > 1 and (frame["id"] != "").any():
            own = frame[frame["id"] != ""].groupby("parameter", sort=False)
            table = own["estimate"].agg(["median", "min", "max"]).assign(median_se=own["se"].median()).reset_index()
            tables = [frame[frame["id"] == ""].drop(columns="id"), table.rename(columns={"median_se": "median se"})]
        else:
            tables = [frame.drop(columns="id")]
        shown = [
            table.to_string(index=False, float_format="{:.4g}".format, max_rows=60) for table in tables if len(table)
        ]
        return "\n".join([f"{heading}: {total}", *shown, *(f"! {warning}" for warning in self.warnings)])
