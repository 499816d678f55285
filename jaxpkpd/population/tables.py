"""A population's estimates as tables and as a heading."""

from typing import TYPE_CHECKING

import pandas as pd

from ..status import Status, failed

if TYPE_CHECKING:
    from .result import PopulationFit

MESSAGES = {
    Status.NO_STANDARD_ERROR: "given: it was not estimated",
    Status.NOT_DETERMINED: "not determined by the data: fix it, drop it or give it a prior",
    Status.RUNS_AWAY: "runs off: the fit is best at the end of its range; fix it there, or give it a bound or a prior",
    Status.SD_COLLAPSED: (
        "failed: an error SD collapsed to 0, so the likelihood has no maximum; fix it, or leave out the values that "
        "are predicted exactly, such as a 0 before the first dose"
    ),
    Status.ANOTHER_SUBJECT_FAILED: "failed: another subject failed",
}


def _messages(fit: "PopulationFit") -> list[str]:
    """For each of `Population.labels`."""
    found = []
    for i, code in enumerate(map(Status, fit.uncertainty.status)):
        is_effect = i >= fit.population.typical
        if is_effect and code == Status.RUNS_TO_ZERO:
            found.append("collapsed to 0: the data show no such variability, so drop it")
        elif is_effect and code in (Status.AT_LOWER_BOUND, Status.AT_UPPER_BOUND):
            found.append(f"at {'−1' if code == Status.AT_LOWER_BOUND else '1'}: one effect will do for both parameters")
        else:
            found.append(MESSAGES.get(code, code.message))
    return found


def estimates(fit: "PopulationFit", level: float) -> pd.DataFrame:
    lower, upper = fit.intervals(level)
    columns = {"estimate": fit.values, "se": fit.uncertainty.errors, "lower": lower, "upper": upper}
    frame = pd.DataFrame({"id": "", "parameter": fit.population.labels, **columns, "status": _messages(fit)})
    return frame[~fit.population.space.held].reset_index(drop=True)


def summary(fit: "PopulationFit") -> pd.DataFrame:
    frame = fit.population_frame().drop(columns="id")
    shrinkage = {} if failed(fit.solution.status) else fit.shrinkage
    effects = frame["parameter"].str.replace(r"^omega\(", "eta(", regex=True).str.replace("omega_occasion(", "kappa(")
    frame.insert(3, "rse %", (100 * frame["se"] / abs(frame["estimate"])).round(1))
    frame.insert(6, "shrinkage %", (100 * effects.map(shrinkage).astype(float)).round(1))
    return frame.assign(status=frame["status"].str.split(":").str[0])


def heading(fit: "PopulationFit") -> str:
    totals, settings = fit.totals(), fit.population.settings
    outcome = f"{'converged in' if fit.converged else 'not converged after'} {fit.iterations} iterations"
    if failed(fit.solution.status):
        outcome = "failed"
    elif not settings.estimates:
        outcome = "at the given values"
    error = f" ± {totals['ofv_se']:.2g}" if "ofv_se" in totals else ""
    return (
        f"Population fit ({fit.method}, {fit.way}): {len(fit.data):,} subjects, {totals['observations']:,} "
        f"observations, {outcome}. OFV {fit.ofv:.3f}{error}, AIC {totals['aic']:.1f}, BIC {totals['bic']:.1f}"
    )
