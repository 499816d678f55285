"""`fit_dose_response`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .analysis import analyse
from .layouts import Columns
from .reading import read_experiment
from .result import DoseResponse
from .settings import Settings


def fit_dose_response(
    data: "str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any]",
    dose: str | None = None,
    response: str | None = None,
    total: str | int | None = None,
    group: str | Sequence[str] | None = None,
    *,
    where: str | None = None,
    percent: bool = False,
    decimal: str | None = None,
    sheet: str | None = None,
    dose_scale: str = "log",
    already_log: str | bool | None = None,
    link: str | None = None,
    estimator: str | None = None,
    natural_response: bool | float | None = None,
    plateau: bool | float | None = None,
    heterogeneity: bool | None = None,
    model: str | None = None,
    parameters: int | None = None,
    robust: bool | None = None,
    absolute: float | None = None,
    fixed: Mapping[str, float] | None = None,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    shared: str | Sequence[str] = (),
    ed: float | Sequence[float] = 50,
    interval: str | None = None,
    information: str = "expected",
    level: float = 0.95,
    flat: float = 0.05,
    cores: int | None = None,
    progress: bool = True,
) -> DoseResponse:
    """Fit a dose-response curve to each group of a table.

    The response is quantal if there is a `total`, if it is 0 or 1 in every row, or if a quantal option is given.
    Otherwise it is continuous.

    Args:
        data: A text file, an .xlsx workbook, a DataFrame, or a dict of columns.
        dose, response: Column names. Leave both out if the header holds the doses and each row is a curve.
        total: The column of numbers exposed, or one number for all rows.
        group: The column, or columns, that tell the curves apart.
        where: Keep the rows that meet this condition, such as `'month == "May" and dose > 0'`.
        percent: A quantal response is in percent.
        decimal, sheet: `"."` or `","`; a sheet's name. Needed only where the file leaves it open.
        dose_scale: The curve is a function of `"log"` dose, or of the dose as given, `"linear"`.
        already_log: The doses are logarithms: `"log10"`, `"log2"` or `"ln"`. Results are still doses.
        link: Quantal: `"logit"` (the default), `"probit"` or `"cloglog"`.
        estimator: Quantal: `"ml"` (the default), `"pearson"`, `"berkson"`, `"firth"` or `"unweighted"`.
        natural_response, plateau: Quantal: the least and the greatest probability. True estimates it, False holds
            it at 0 or 1, and a number fixes it. By default the one at dose 0 is estimated if the controls call for it.
        heterogeneity: Quantal: False keeps the binomial errors even where Pearson's test has p < 0.15.
        model: Continuous: `"log-logistic"` (the default), `"log-normal"`, `"weibull"`, `"weibull-2"` or
            `"brain-cousens"`.
        parameters: Continuous: 3 fixes `bottom` at 0, and 5 adds `asymmetry`. Brain-Cousens has 5 or 4.
        robust: Continuous: errors follow Student's t, so that an outlier hardly pulls.
        absolute: Continuous: the response that defines the absolute ED50. By default half of a falling curve's top.
        fixed, bounds, shared: Such as `{"top": 100}`, `{"hill": (-5, None)}` and `["hill"]`.
        ed: The effects to find doses for, in percent. The ED50 is always given.
        interval: For those doses: `"fieller"` (the default if quantal), `"delta"` (on the scale of the fit; the
            default if continuous), `"symmetric"` (on the scale of the dose) or `"profile"`.
        information: Errors come from the `"expected"` or the `"observed"` information, or a `"sandwich"`.
        level: Of the intervals.
        flat: A curve gets no ED50 unless it differs from a flat one at this significance level; 1 lifts that.

    Raises:
        InputError: With the option, or the row and column, and the cause.

    >>> assay = {"dose": [1, 10], "dead": [2, 8], "n": [10, 10]}
    >>> fit_dose_response(assay, "dose", "dead", "n")["LD50"].round(4)
    array([3.1623])
    """
    given: dict[str, Any] = dict(locals())
    given |= {"fixed": fixed or {}, "bounds": bounds or {}, "robust": robust or None}
    columns = Columns(*(given.pop(name) for name in Columns._fields))
    settings = Settings(**{name: value for name, value in given.items() if name != "data"})
    with np.errstate(all="ignore"):
        return DoseResponse(analyse(read_experiment(data, columns, settings), settings))
