"""The result of a fit, and its tables."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from ..arrays import is_traced, namespace
from ..data.dataset import Data, decode_ids
from ..errors import InputError, suggest
from ..model.base import Model
from ..model.parameter import take_apart, with_values
from ..objective.continuous import HALF_LOG_2PI, Continuous
from ..objective.counts import Binomial
from ..objective.observation import Measured, Observation, count_values
from ..objective.space import LINEAR, LOG, LOGIT, Space
from ..report.page import Summarised
from ..report.tables import in_file_order, messages, require_one_data_set
from ..status import Status, failed
from .entries import Entries, by_entry, representative
from .multistart import Rivals
from .problem import Settings, Study, assemble


@dataclasses.dataclass(frozen=True)
class Description:
    """What a fit's arrays mean. Its entries are the estimated numbers, then the model's constants."""

    names: tuple[str, ...]  # of all parameters
    shapes: tuple[tuple[int, ...], ...]
    estimated: tuple[int, ...]  # positions in `names`
    shared: tuple[bool, ...]  # for each estimated number
    is_sd: tuple[bool, ...]
    constants: tuple[str, ...]
    outputs: tuple[str, ...]
    way: str
    settings: Settings

    def entries(self) -> Entries:
        return Entries.of({self.names[i]: self.shapes[i] for i in self.estimated}, self.constants, self.names)

    def spans(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        return self.entries().spans()

    def labels(self) -> list[str]:
        return self.entries().labels()


def observed_values(measured: Sequence[Measured], observations: Iterable[Observation]) -> list[np.ndarray]:
    """Each output's values on the scale of its prediction: a binomial count is a proportion."""
    pairs = zip(measured, observations)
    return [np.asarray(it.value / it.extra if isinstance(model, Binomial) else it.value) for it, model in pairs]


def ofv_of(log_likelihood: Any, measured: Sequence[Measured], observations: Iterable[Observation]) -> Any:
    xp, pairs = namespace(measured), zip(measured, observations)
    densities = (it for it, model in pairs if isinstance(model, Continuous))
    exact = (~xp.isnan(it.value) & (True if it.censoring is None else it.censoring == 0) for it in densities)
    return -2 * (log_likelihood + HALF_LOG_2PI * sum(mask.sum(axis=-1) for mask in exact))


def quantile(level: float) -> float:
    """The upper tail's probability point for a two-sided `level`."""
    if not (isinstance(level, float) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
    return (1 + level) / 2


class Fit(Summarised, eqx.Module):
    """Estimates for every subject. `fit["CL"]` and `fit.se["CL"]` have one value per subject, even if shared.

    Attributes:
        status: Each subject's `Status` code; 0 is success.
        log_likelihood: Each subject's, with all constants and without the priors.
        objective: What was minimised: minus that, less the subject's own log priors without their constants.
        iterations: How many times the objective was evaluated, from the start that won.
    """

    entries: Any  # (subjects, entries), as are the next four
    entry_se: Any
    entry_status: Any
    n: Any
    df: Any
    spare: Any  # each subject's n − p
    point: Any  # in `space`
    point_covariance: Any
    status: Any
    log_likelihood: Any
    objective: Any
    iterations: Any
    predicted: list[Any]  # for each output, (subjects, records)
    weighted_residual: list[Any]
    measured: list[Measured]
    space: Space
    rivals: Rivals | None
    baseline_shift: Any
    values: list[Any]
    initial_model: Model
    observations: tuple[Observation, ...]
    data: Data
    description: Description = eqx.field(static=True)

    @property
    def size(self) -> int:
        """How many numbers were estimated for a subject."""
        return len(self.description.shared)

    def by_name(self, entries: Any) -> dict[str, Any]:
        return self.description.entries().by_name(entries)

    @property
    def estimates(self) -> dict[str, Any]:
        """The estimated parameters, and the model's outputs that are constant in time."""
        return self.by_name(self.entries)

    @property
    def se(self) -> dict[str, Any]:
        """Standard errors; NaN for an estimate whose status is not `ok`."""
        return self.by_name(self.entry_se)

    @property
    def covariance(self) -> Any:
        """(subjects, n, n) for the estimated numbers, in the order of `estimates`; NaN for those not determined."""
        slope = self.space.natural(self.point)[1][..., : self.size]
        slope = namespace(slope).where(self.entry_status[..., : self.size] >= Status.NO_STANDARD_ERROR, np.nan, slope)
        return (
            (np.nan if self.point_covariance is None else self.point_covariance)
            * slope[..., None]
            * slope[..., None, :]
        )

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

    def study(self, data: Data | None = None) -> Study:
        """The problem that was solved, for the analyses that start from a fit."""
        require_one_data_set(self.ids)
        observe = dict(zip(self.description.outputs, self.observations))
        return assemble(self.initial_model, self.data if data is None else data, observe, self.description.settings)

    @property
    def ids(self) -> np.ndarray:
        return decode_ids(self.data.id_bytes)

    @property
    def counts(self) -> Any:
        """Each subject's number of observations."""
        return count_values(self.measured)

    @property
    def ofv(self) -> Any:
        """Each subject's −2 × log-likelihood without the 2π terms, as NONMEM prints it."""
        return ofv_of(self.log_likelihood, self.measured, self.observations)

    def totals(self) -> dict[str, float]:
        """`log_likelihood`, `ofv`, `aic`, `bic`, `parameters` and `observations` over the subjects that were fitted."""
        fitted, shared = ~failed(np.asarray(self.status)), sum(self.description.shared)
        log_likelihood, ofv, n = (
            np.asarray(it)[fitted].sum().item() for it in (self.log_likelihood, self.ofv, self.counts)
        )
        k = shared + int(fitted.sum()) * (self.size - shared)
        criteria = {"aic": 2 * k - 2 * log_likelihood, "bic": k * math.log(max(n, 1)) - 2 * log_likelihood}
        return {"log_likelihood": log_likelihood, "ofv": ofv, **criteria, "parameters": k, "observations": n}

    def intervals(self, level: float = 0.95) -> tuple[np.ndarray, ...]:
        """Wald limits for each entry, symmetric on the scale of estimation; Student's t if an SD was estimated."""
        estimate, df = np.asarray(self.entries, float), np.asarray(self.df, float)
        padding = [(0, 0)] * (estimate.ndim - 1) + [(0, len(self.description.constants))]
        ranges = (self.space.scale, LINEAR), (self.space.low, -np.inf), (self.space.high, np.inf)
        scale, low, high = (np.pad(it[..., : self.size], padding, constant_values=fill) for it, fill in ranges)
        half = np.asarray(self.entry_se) * special.stdtrit(df, quantile(level))

        def limit(step: np.ndarray) -> np.ndarray:
            share = (estimate - low) / (high - low)
            logit = low + (high - low) * special.expit(special.logit(share) + step / ((estimate - low) * (1 - share)))
            moved = np.select(
                [scale == LOG, scale == LOGIT], [estimate * np.exp(step / estimate), logit], estimate + step
            )
            return np.clip(moved, low, high)

        with np.errstate(all="ignore"):
            least, most = self.sd_limits(level)[0]  # with many parameters, even the lower can be above the estimate
            sd_limits = np.clip(least, low, estimate), np.clip(most, estimate, high)
            return tuple(np.where(np.isnan(exact), limit(step), exact) for exact, step in zip(sd_limits, (-half, half)))

    def sd_limits(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Both limits of the entries that are SDs, NaN for others; and m, how many observations inform each.

        An ML estimate of an SD is too small, but m σ̂²/σ² is χ² with m (n − p)/n degrees of freedom.
        """
        is_sd = np.append(self.description.is_sd, [False] * len(self.description.constants)).astype(bool)
        estimate, se, kept = (np.asarray(it, float) for it in (self.entries, self.entry_se, self.df / self.n))
        m = (estimate / se) ** 2 / 2 / kept
        m = np.where(is_sd & (m >= 4), m, np.nan)
        return np.stack(
            [estimate * np.sqrt(m / special.chdtri(m * kept, p)) for p in (1 - quantile(level), quantile(level))]
        ), m

    def common(self) -> np.ndarray:
        """Which entries are the same for all subjects by construction."""
        shared, entries = self.description.shared, np.asarray(self.entries)
        fitted = entries[~failed(np.asarray(self.status)), len(shared) :]
        return np.append(shared, all(shared) & np.all(fitted == fitted[:1], axis=0)).astype(bool) & any(shared)

    def representative(self) -> int:
        return representative(self.status)

    def table(self, columns: dict[str, Any]) -> pd.DataFrame:
        """(subjects, entries) arrays as a row for each shared entry, then for each subject's own."""
        return by_entry(self.ids, self.description.labels(), self.common(), self.status, columns)

    def to_frame(self) -> pd.DataFrame:
        """A row for each estimate, with its error, 95% limits and status. `id` is empty for a shared one."""
        lower, upper = self.intervals()
        frame = self.table(
            {"estimate": self.entries, "se": self.entry_se, "lower": lower, "upper": upper, "status": self.entry_status}
        )
        return frame.assign(status=messages(frame["status"]))

    def derive(self, function: Callable[[dict[str, Any]], Any], level: float = 0.95) -> pd.DataFrame:
        """A function of the parameters for each subject, with its error by the delta method.

        For example `fit.derive(lambda p: jnp.log(2) * p["V"] / p["CL"])`.
        """
        about, spans = self.description, self.description.spans()
        fixed = {name: self[name] for name in about.names if name not in spans}

        def of_entries(entries: Any, fixed: dict[str, Any]) -> Any:
            estimated = {
                name: entries[span].reshape(shape) for name, (span, shape) in spans.items() if name in about.names
            }
            return jnp.asarray(function(estimated | fixed), float)

        with jax.enable_x64(True):
            found = jax.vmap(jax.value_and_grad(of_entries))(self.entries[:, : self.size], fixed)
            estimate, slopes = map(np.asarray, found)
        weights = slopes[:, :, None] * slopes[:, None, :]
        se = np.sqrt(np.where(weights == 0, 0, weights * self.covariance).sum(axis=(1, 2)))
        half = se * special.stdtrit(np.min(self.df, axis=1), quantile(level))
        return pd.DataFrame(
            {"id": self.ids, "estimate": estimate, "se": se, "lower": estimate - half, "upper": estimate + half}
        )

    def observed(self) -> list[np.ndarray]:
        return observed_values(self.measured, self.observations)

    def predictions(self) -> pd.DataFrame:
        """A row for each observation, in file order, with its prediction, residual, and residual in SDs."""
        observed, predicted, weighted = (
            np.stack(it, axis=-1) for it in (self.observed(), self.predicted, self.weighted_residual)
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
        return in_file_order(self.ids, np.asarray(self.data.row)[..., None], ~np.isnan(observed), columns)

    # These modules take a `Fit`, so they are imported when they are used.

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the fit, in words, and what to do next."""
        from .checks import warnings_of

        return warnings_of(self)

    def optima(self) -> pd.DataFrame:
        """The distinct optima that the starts found: how far each is above the best, and how many starts found it."""
        from .checks import optima_of

        return optima_of(self)

    def bands(self, times: Sequence[float] | None = None, level: float = 0.95) -> pd.DataFrame:
        """Each observed output's curve, with confidence and prediction bands, at `times` or on a fine grid."""
        from .bands import bands_of

        return bands_of(self, np.arange(len(self.data)), times, level)

    def plot(self) -> Any:
        """A matplotlib figure of the data with fitted curves, observed against predicted, and residuals."""
        from ..report.figure import to_figure
        from .plots import fit_charts, residual_charts

        return to_figure([*fit_charts(self), *residual_charts(self)])

    def report(self, profile: Any = None) -> str:
        """One self-contained HTML page. Without a `profile` to show, it computes one for a few subjects."""
        from .plots import page_of

        return page_of(self, profile)

    def heading(self) -> str:
        totals, fitted = self.totals(), np.count_nonzero(~failed(np.asarray(self.status)))
        return (
            f"Fit ({self.description.settings.method}, {self.way}): {fitted:,} of {len(self.data):,} subjects, "
            f"log-likelihood {totals['log_likelihood']:.3f}, AIC {totals['aic']:.1f}, BIC {totals['bic']:.1f}"
        )

    @property
    def _has_tables(self) -> bool:
        return not is_traced(self) and np.ndim(self.status) == 1

    def __repr__(self) -> str:
        return super().__repr__() if self._has_tables else f"Fit ({self.description.settings.method}, {self.way})"

    def _repr_html_(self) -> str | None:  # type: ignore[override]
        return super()._repr_html_() if self._has_tables else None
