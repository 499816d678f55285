"""What can be the matter with a curve or with one of its estimates."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..status import Status


class Finding(enum.IntEnum):
    OK = 0

    # Of a whole curve.
    FLAT = enum.auto()
    TURNS_BACK = enum.auto()
    WEAK = enum.auto()
    SEPARATED = enum.auto()
    STEP = enum.auto()
    PENALISED = enum.auto()
    RUNS_OFF = enum.auto()
    ALREADY = enum.auto()
    NOT_CONVERGED = enum.auto()

    # Of one estimate.
    AT_LOWER_BOUND = enum.auto()
    AT_UPPER_BOUND = enum.auto()
    NOT_DETERMINED = enum.auto()
    BELOW_RANGE = enum.auto()
    ABOVE_RANGE = enum.auto()
    UNBOUNDED = enum.auto()
    NO_PROFILE = enum.auto()
    VAGUE = enum.auto()
    NOT_REACHED = enum.auto()
    NO_PLATEAU = enum.auto()
    REVERSED = enum.auto()
    NOT_PARALLEL = enum.auto()
    NO_ERROR = enum.auto()

    # From here on there is no fit.
    TOO_FEW_DOSES = enum.auto()
    TOO_FEW_PARTIAL = enum.auto()
    IMPOSSIBLE = enum.auto()


# `{}` stands for the doses that bracket the ED50.
MESSAGES = {
    Finding.OK: "ok",
    Finding.FLAT: "flat: the response does not change clearly with the dose; there is no ED50",
    Finding.TURNS_BACK: (
        "not monotone: higher doses are more like the controls, so there is no ED50; check the controls, or leave out "
        "the doses past the turn"
    ),
    Finding.WEAK: "weak: too few observations to tell this curve from a flat response",
    Finding.SEPARATED: "separation: the slope has no finite estimate; the ED50 lies {}",
    Finding.STEP: "a step: the slope has no finite estimate; the ED50 lies {}",
    Finding.PENALISED: "separation: only the penalty keeps the slope finite; the ED50 lies {}",
    Finding.RUNS_OFF: "outside the tested range: no plateau is in sight, so bound it; the ED50 lies {}",
    Finding.ALREADY: "outside the tested range: every dose has most of the effect; the ED50 lies {}",
    Finding.NOT_CONVERGED: "not converged: the data hardly determine this model; fix or bound a parameter",
    Finding.AT_LOWER_BOUND: "at its lower bound",
    Finding.AT_UPPER_BOUND: "at its upper bound",
    Finding.NOT_DETERMINED: "not determined by the data: fix it or share it",
    Finding.BELOW_RANGE: "outside the tested range: below the lowest dose",
    Finding.ABOVE_RANGE: "outside the tested range: above the highest dose",
    Finding.UNBOUNDED: "no finite limits: the slope is not clearly different from 0",
    Finding.NO_PROFILE: "no profile limit: the likelihood has another optimum, or cannot be followed so far",
    Finding.VAGUE: "not determined: its limits reach beyond both ends of the doses",
    Finding.NOT_REACHED: "the curve does not reach this response",
    Finding.NO_PLATEAU: "extrapolated: the doses end before the curve is halfway to this plateau",
    Finding.REVERSED: "the curve runs against the sign of hill; top is below bottom",
    Finding.NOT_PARALLEL: "not parallel: the curves differ in shape (p < 0.05), so the potency depends on the effect",
    Finding.NO_ERROR: "no standard error: there are no more observations than parameters",
    Finding.TOO_FEW_DOSES: "failed: fewer doses than parameters; fix or share some",
    Finding.TOO_FEW_PARTIAL: 'failed: this estimator needs two doses with a partial response; use "ml" or "firth"',
    Finding.IMPOSSIBLE: "failed: the data are impossible under the fixed values and bounds",
}
WITHOUT_ED50 = (Finding.FLAT, Finding.TURNS_BACK)
BRACKETED = (Finding.SEPARATED, Finding.STEP, Finding.PENALISED, Finding.RUNS_OFF, Finding.ALREADY)
_STATUSES = {
    Finding.OK: Status.OK,
    Finding.SEPARATED: Status.NO_MAXIMUM,
    Finding.STEP: Status.NO_MAXIMUM,
    Finding.RUNS_OFF: Status.NO_MAXIMUM,
    Finding.NOT_CONVERGED: Status.NOT_CONVERGED,
    Finding.TOO_FEW_DOSES: Status.TOO_FEW_OBSERVATIONS,
    Finding.TOO_FEW_PARTIAL: Status.TOO_FEW_OBSERVATIONS,
    Finding.IMPOSSIBLE: Status.ZERO_LIKELIHOOD,
}


def has_fit(finding: Any) -> Any:
    return finding < Finding.TOO_FEW_DOSES


def as_status(findings: np.ndarray) -> np.ndarray:
    return np.array([_STATUSES.get(finding, Status.NOT_DETERMINED) for finding in Finding], np.int32)[findings]


def first_found(cases: Mapping[Finding, Any], otherwise: Any = Finding.OK) -> np.ndarray:
    """The first finding whose condition holds."""
    return np.select(list(cases.values()), [np.int8(it) for it in cases], np.asarray(otherwise, np.int8))


def between(low: float, high: float, log_dose: bool) -> str:
    """Where a dose lies."""
    if low > (0 if log_dose else -np.inf):
        return f"between {low:.6g} and {high:.6g}" if np.isfinite(high) else f"above {low:.6g}"
    return f"below {high:.6g}" if np.isfinite(high) else "at an unknown dose"
