"""The result of `fit_dose_response`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ..batch.task import take
from ..errors import InputError, suggest
from . import comparing, remarks, tables
from .analysis import Analysis
from .findings import as_status, has_fit
from .fitted import count_parameters
from .rows import Rows
from .settings import canonical

_MOST_LISTED, _MOST_SHOWN = 4, 30  # curves: printed row by row, and printed at all
Method = TypeVar("Method", bound=Callable[..., Any])


def _quietly(method: Method) -> Method:
    """A curve without an answer has NaN, which needs no warning from NumPy."""
    return np.errstate(all="ignore")(method)


class DoseResponse:
    """Fitted curves. `fit["ED50"]` has a value for each curve, in the order of `fit.ids`; `to_frame()` has them all."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self._rows = analysis, functools.cache(lambda: Rows(analysis))

    def __getstate__(self) -> Analysis:
        return self.analysis

    def __setstate__(self, analysis: Analysis) -> None:
        DoseResponse.__init__(self, analysis)

    @property
    def ids(self) -> np.ndarray:
        return self.analysis.ids

    @property
    def status(self) -> np.ndarray:
        """Each curve's `Status` code; 0 is success. `statistics()` has it in words."""
        return as_status(self.analysis.fitted.finding)

    @property
    def way(self) -> str:
        return "closed form"

    @_quietly
    def __getitem__(self, name: str) -> np.ndarray:
        rows, name = self._rows(), canonical(name)
        if name not in rows.recipes:
            raise KeyError(f'there is no estimate "{name}"{suggest(name, rows.recipes)}')
        return rows[name].estimate.copy()

    @_quietly
    def to_frame(self) -> pd.DataFrame:
        """A row for each estimate, with its error, limits and status. `id` is empty for a shared one."""
        return tables.estimates(self._rows())

    @functools.cached_property
    def _statistics(self) -> pd.DataFrame:
        with np.errstate(all="ignore"):
            return tables.statistics(self.analysis)

    def statistics(self) -> pd.DataFrame:
        """A row for each curve: its goodness of fit, its test against a flat response, and its status."""
        return self._statistics.copy(deep=False)

    @_quietly
    def table(self) -> pd.DataFrame:
        """A row for each curve, as a paper has it: the slope, each effective dose with its limits, and the fit."""
        return tables.by_curve(self._rows(), self._statistics)

    @_quietly
    def intervals(self) -> pd.DataFrame:
        """Each effective dose with its limits by every method."""
        return tables.intervals(self._rows())

    @_quietly
    def predictions(self) -> pd.DataFrame:
        """A row for each observation, with its prediction and residual. A count is shown as a proportion."""
        return tables.predictions(self.analysis)

    @_quietly
    def predict(self, doses: Sequence[float] | np.ndarray) -> np.ndarray:
        """(curves, doses): the mean response. These are doses, even if the table's were logarithms."""
        curve, setup, x = self.analysis.curve, self.analysis.fitted.setup, np.array(doses, float, ndmin=1)
        if x.ndim > 1 or np.isnan(x).any() or (curve.log_dose and (x < 0).any()):
            raise InputError("doses must be a list of numbers" + " from 0" * curve.log_dose)
        setup = take(setup, np.arange(len(self.ids))[:, None])
        shape = curve.shape(list(np.moveaxis(setup.start, -1, 0)), setup.anchor)
        found = curve.response(shape, setup.anchor.sign, np.log(x) if curve.log_dose else x)[0]
        return np.where(has_fit(self.analysis.fitted.finding)[:, None], found, np.nan)

    @_quietly
    def compare_links(self, links: Sequence[str] = ("logit", "probit")) -> pd.DataFrame:
        """A quantal fit under each link, side by side."""
        return comparing.compare_links(self.analysis, tuple(links))

    @_quietly
    def compare_groups(self, reference: str | None = None) -> comparing.GroupComparison:
        """Tests of parallel curves and of equal ED50s, and potencies relative to `reference`, by default the first."""
        return comparing.compare_groups(self.analysis, reference)

    def sample(self, priors: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """A `Posterior` of each curve that has a fit. `options` are `sampler`, `chains`, `ess`, `seed` and their like.

        `priors` are by name, such as `{"ED50": LogNormalPrior(5, 1)}`; one of `slope` or `hill` is for its size.
        """
        from ..posterior.draws import Sampling
        from .posterior import sample_curves

        named = {canonical(name): prior for name, prior in (priors or {}).items()}
        return sample_curves(self.analysis, named, Sampling(**options))

    def totals(self) -> dict[str, float]:
        """`log_likelihood`, `ofv`, `aic`, `parameters` and `observations` over the curves that were fitted."""
        analysis, found = self.analysis, self._statistics[has_fit(self.analysis.fitted.finding)]
        log_likelihood, n = (float(found[name].sum(skipna=False)) for name in ("log_likelihood", "n"))
        sds = 0 if analysis.is_quantal else 1 if analysis.fitter.shared else len(found)
        k = int(count_parameters(analysis.fitter, analysis.fitted.setup).sum()) + len(analysis.settings.shared) + sds
        ofv = -2 * log_likelihood - (0 if analysis.is_quantal else n * float(np.log(2 * np.pi)))
        sizes = {"parameters": k, "observations": int(n)}
        return {"log_likelihood": log_likelihood, "ofv": ofv, "aic": 2 * (k - log_likelihood), **sizes}

    @functools.cached_property
    def notes(self) -> list[str]:
        """How the table was read, and what the controls were used for."""
        with np.errstate(all="ignore"):
            return remarks.notes(self.analysis)

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What is wrong, in words."""
        with np.errstate(all="ignore"):
            return remarks.warnings(self._rows())

    def heading(self) -> str:
        return remarks.heading(self.analysis)

    @_quietly
    def summary(self) -> list[pd.DataFrame]:
        """Tables to read: every estimate of a few curves, a line for each of some more, and a screen's quantiles."""
        count = len(self.ids)
        if count > _MOST_SHOWN:
            return tables.of_screen(self._rows())
        estimates, statistics = self.to_frame(), self.statistics().drop(columns="status")
        estimates["status"] = estimates["status"].str.split(":").str[0]  # the warnings have the rest
        if count > _MOST_LISTED:
            main = estimates["parameter"].str.startswith("ED") | estimates["parameter"].isin(["slope", "hill"])
            estimates = estimates[main | (estimates["id"] == "")]
        return [table.drop(columns="id" if count == 1 else []) for table in (estimates, statistics)]

    # The charts take a `DoseResponse`, so they are imported when they are used.

    @_quietly
    def plot(self, ids: str | Sequence[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each of these curves; by default all, or a choice from a screen."""
        from ..report.figure import to_figure
        from .plots import chosen_curves, curve_charts

        return to_figure(curve_charts(self._rows(), chosen_curves(self._rows(), ids)))

    @_quietly
    def report(self, *more: Any) -> str:
        """One self-contained HTML page. `more` may hold results of `compare_groups` and `compare_estimators`."""
        from .page import page_of

        return page_of(self, self._rows(), more)

    def __repr__(self) -> str:
        shown = (it.to_string(index=False, float_format="{:.4g}".format, na_rep="–") for it in self.summary())
        return "\n".join([self.heading(), *shown, *self.notes, *(f"! {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        from ..report.page import overview

        return overview(" ".join([f"{self.heading()}.", *self.notes]), self.warnings, self.summary())
