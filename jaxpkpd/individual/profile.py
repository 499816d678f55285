"""`profile`: likelihood intervals, for all subjects, parameters and both sides as one batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from ..batch.task import take
from ..errors import InputError, suggest
from ..objective.likelihood import Likelihood, Problem
from ..objective.space import LINEAR
from ..optimise.limits import AT_BOUND, BETTER, OPEN, UNSOLVED, LimitSearch
from ..status import Status, failed
from .optimum import changed
from .problem import Study
from .result import Fit, quantile

_MOST_ROWS = 2**16
_FARTHEST_LOG, _FARTHEST_LINEAR = 9.0, 1e4  # a limit beyond a factor of 8,000, or so many first steps, is open
_STIFFNESS = 30.0  # how much more firmly a constant is held than the data hold it

_WORDS = {
    OPEN: "open {}",
    AT_BOUND: "ends at its bound {}",
    UNSOLVED: "the model cannot be fitted further {}",
    BETTER: "a better optimum lies {}: fit again from there",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """`to_frame()` has the intervals. `curves` has each point that was fitted, with twice the objective's rise."""

    intervals: pd.DataFrame
    curves: pd.DataFrame
    level: float

    def to_frame(self) -> pd.DataFrame:
        return self.intervals

    def plot(self) -> Any:
        """A matplotlib figure with a panel for each parameter."""
        from ..report.figure import to_figure
        from .plots import profile_charts

        return to_figure(profile_charts(self))

    def __repr__(self) -> str:
        table = self.intervals.to_string(index=False, float_format="{:.4g}".format, max_rows=60)
        return f"{self.level:.0%} profile intervals\n{table}"


def profile(
    fit: Fit, parameters: Sequence[str] | None = None, *, level: float = 0.95, subjects: Sequence[str] | None = None
) -> Profile:
    """Profile-likelihood intervals. Priors count as part of the likelihood.

    Args:
        parameters: Estimated parameters, or outputs of the model that are constant in time. By default all;
            but where some are shared only those, since each point is then a fit of the whole study.
        subjects: The IDs to do it for; by default all.

    An interval that does not close has an infinite or zero limit, and a status that says so.
    """
    labels, common, ids = fit.description.labels(), fit.common(), fit.ids
    for kind, given, known in (("estimate", parameters, labels), ("subject", subjects, ids.tolist())):
        if unknown := [name for name in ([given] if isinstance(given, str) else given or ()) if name not in set(known)]:
            raise InputError(f'the fit has no {kind} "{unknown[0]}"{suggest(unknown[0], known[:1000])}')
    wanted = (
        np.isin(labels, parameters)
        if parameters is not None
        else common
        if common.any()
        else np.ones(len(labels), bool)
    )
    chosen = np.ones(len(ids), bool) if subjects is None else np.isin(ids, subjects)
    mask = wanted[None] & np.where(
        common[None], (np.arange(len(ids)) == fit.representative())[:, None], chosen[:, None]
    )
    subject, entry = np.nonzero(mask & ~failed(fit.status)[:, None])

    study, limits = fit.study(), np.full((2, *mask.shape), np.nan)
    outcomes, traces = (
        np.zeros(limits.shape, int),
        [pd.DataFrame({"subject": subject, "entry": entry, "value": fit.entries[subject, entry], "rise": 0.0})],
    )
    batch = max(1, _MOST_ROWS // study.finder(study.likelihoods[0]).size // 2)
    with np.errstate(all="ignore"):
        for is_constant in (False, True):  # holding a constant takes other compiled code
            targets = np.flatnonzero((entry >= fit.size) == is_constant)
            for part in np.split(targets, range(batch, len(targets), batch)) if len(targets) else ():
                side = np.repeat([0, 1], len(part))
                search = _Search(fit, study, np.tile(subject[part], 2), np.tile(entry[part], 2), 2.0 * side - 1, level)
                limits[side, search.subject, search.entry], outcomes[side, search.subject, search.entry] = search.run()
                traces += search.traces

    frame = fit.table(
        {
            "estimate": fit.entries,
            "lower": limits[0],
            "upper": limits[1],
            "below": outcomes[0],
            "above": outcomes[1],
            "shown": mask,
            "status": np.broadcast_to(fit.status[:, None], mask.shape),
        }
    )
    frame = frame[frame.pop("shown")].reset_index(drop=True)
    frame["status"] = [_describe(*codes) for codes in zip(frame["status"], frame.pop("below"), frame.pop("above"))]
    curves = pd.concat(traces).dropna().sort_values(["subject", "entry", "value"], ignore_index=True)
    at, which = curves.pop("subject").to_numpy(), curves.pop("entry").to_numpy()
    curves.insert(0, "parameter", np.array(labels)[which])
    curves.insert(0, "id", np.where(common[which], "", ids[at]))
    return Profile(frame, curves, level)


def _describe(status: int, below: int, above: int) -> str:
    if failed(status):
        return Status(status).message
    return "; ".join(_WORDS[code].format(side) for code, side in ((below, "below"), (above, "above")) if code) or "ok"


@dataclasses.dataclass(frozen=True)
class _Constants:
    likelihood: Likelihood

    def __call__(self, point: Array, problem: Problem) -> tuple[Array, Array]:
        return self.likelihood.constants(point, problem)


def constants_at(study: Study, point: np.ndarray, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    return study.driver.quiet().map(_Constants(study.likelihoods[0]), point, problem)


def _critical_roots(fit: Fit, subject: np.ndarray, entry: np.ndarray, sign: np.ndarray, level: float) -> np.ndarray:
    """With an estimated SD the χ² limit is too short in small samples. These limits are exact for a linear model."""
    probability, n, df = quantile(level), fit.n[subject, entry], fit.df[subject, entry]
    if not any(fit.description.is_sd) or fit.description.settings.information == "sandwich":
        df = np.full(len(n), np.inf)
    roots = np.where(
        np.isfinite(df), np.sqrt(n * np.log1p(special.stdtrit(df, probability) ** 2 / df)), special.ndtri(probability)
    )
    limits, m = fit.sd_limits(level)
    ratio = (fit.entries[subject, entry] / limits[(sign > 0).astype(int), subject, entry]) ** 2
    exact = np.where(sign * (1 - ratio) > 0, np.sqrt(m[subject, entry] * (ratio - 1 - np.log(ratio))), 0.0)
    return np.where(np.isnan(ratio), roots, np.maximum(exact, 0.2))


class _Search(LimitSearch):
    """One limit for each (subject, entry, sign)."""

    def __init__(
        self, fit: Fit, study: Study, subject: np.ndarray, entry: np.ndarray, sign: np.ndarray, level: float
    ) -> None:
        self.fit, self.study, self.subject, self.entry, self.sign = fit, study, subject, entry, sign
        self.finder, self.is_constant = study.finder(study.likelihoods[0]), entry[0] >= fit.size
        self.critical = _critical_roots(fit, subject, entry, sign, level)
        self.members = self.finder.rows(subject // self.finder.size).reshape(
            len(subject), -1
        )  # the rows of each search
        self.leader = subject % self.finder.size
        self.traces: list[pd.DataFrame] = []

        space, size, each = fit.space, fit.size, np.arange(len(subject))
        covariance = (
            np.zeros((len(subject), size, size))
            if fit.point_covariance is None
            else np.nan_to_num(fit.point_covariance[subject])
        )
        if self.is_constant:
            self.origin, self.room = fit.entries[subject, entry], np.full(len(subject), np.inf)
            slopes = constants_at(study, fit.point, study.problem)[1][subject, entry - size, :size]
            unit, is_linear = np.where(self.origin != 0, abs(self.origin), 1.0), np.True_
        else:
            self.origin, slopes = fit.point[subject, entry], np.eye(size)[entry]
            self.room = abs(np.where(sign < 0, space.lower[subject, entry], space.upper[subject, entry]) - self.origin)
            unit, is_linear = np.ones(len(subject)), space.scale[subject, entry] == LINEAR
        along = np.einsum("kpq,kq->kp", covariance, slopes)
        variance = (along * slopes).sum(axis=1)
        trusted = (variance > 0) & (is_linear | (variance < 1)) & (fit.entry_status[subject, entry] == Status.OK)
        self.first = np.where(trusted, np.sqrt(variance), unit / 3)
        self.is_fixed = self.is_constant & ~slopes.any(axis=1)
        # A parameter that has run off to one end must be able to come all the way back.
        travelled = (
            0 if self.is_constant else np.maximum(sign * (study.problem.space.start[subject, entry] - self.origin), 0)
        )
        self.farthest = np.where(is_linear, _FARTHEST_LINEAR * np.maximum(self.first, unit), _FARTHEST_LOG) + travelled
        self.point = np.asarray(fit.point)[self.members]  # at the farthest distance known to be inside
        self.drift = np.zeros_like(self.point)  # of the point, per unit of distance
        self.drift[each, self.leader, :size] = np.where(
            trusted[:, None], sign[:, None] * along / variance[:, None], 0.0
        )
        self.drift = np.where(study.shared, self.drift[each, self.leader][:, None], self.drift)
        at_optimum = np.nan_to_num(np.asarray(fit.objective))[self.members].sum(axis=1)
        self.least = at_optimum + self.finder.shared_penalty(fit.point[subject], take(space, subject))

    def value(self, k: np.ndarray, x: np.ndarray) -> np.ndarray:
        coordinate = self.origin[k] + self.sign[k] * x
        if self.is_constant:
            return coordinate
        space = jax.tree.map(lambda it: it[self.subject[k], self.entry[k]], self.fit.space)
        return space.natural(np.clip(coordinate, space.lower, space.upper))[0]

    def fit_at(self, k: np.ndarray, x: np.ndarray, inner: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distance reached, twice the objective's rise there, and the point."""
        study, each, entry = self.study, np.arange(len(k)), self.entry[k]
        problem, shape = take(study.problem, self.members[k].ravel()), self.point[k].shape
        space, coordinate = problem.space, self.origin[k] + self.sign[k] * x
        start = self.point[k] + np.clip(self.drift[k] * (x - inner)[:, None, None], -2, 2)
        # Another parameter may have run off along the way. So far out it has no effect, and may be past solving.
        home, is_linear = self.fit.point[self.members[k]], space.scale.reshape(shape) == LINEAR
        start = np.where(is_linear, start, np.clip(start, home - _FARTHEST_LOG, home + _FARTHEST_LOG))
        target = np.zeros((*shape[:2], len(self.fit.description.constants) if self.is_constant else shape[2]), bool)
        target[each, self.leader[k], entry - self.fit.size * self.is_constant] = True
        held, weight = space.held, _STIFFNESS / np.maximum(self.first[k], x / 3)
        if self.is_constant:
            aim = (np.where(target, it[:, None, None], 0.0).reshape(len(held), -1) for it in (weight, coordinate))
            problem = problem._replace(aim=(next(aim), next(aim)))
        else:
            target |= study.shared & target.any(axis=1, keepdims=True)
            start, held = np.where(target, coordinate[:, None, None], start), held | target.reshape(held.shape)
        problem = changed(problem, start=np.clip(start.reshape(held.shape), space.lower, space.upper), held=held)
        found = study.refit(problem, driver=study.driver.quiet())
        rise = 2 * (self.finder.score(found, space) - self.least[k])
        if self.is_constant:  # the pull towards the target is not part of the objective; it ends a little short
            reached = constants_at(study, found.point, problem)[0].reshape(target.shape)[target]
            rise, x = rise - (weight * (reached - coordinate)) ** 2, self.sign[k] * (reached - self.origin[k])
        return x, rise, found.point.reshape(shape)

    def record(self, k: np.ndarray, x: np.ndarray, rise: np.ndarray) -> None:
        columns = {"subject": self.subject[k], "entry": self.entry[k], "value": self.value(k, x), "rise": rise}
        self.traces.append(pd.DataFrame(columns))

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """The limits, and their outcomes."""
        distance, outcome = self.distances(max(1e-5, 3 * np.sqrt(self.study.likelihoods[0].program.way.precision)))
        return self.value(np.arange(len(distance)), distance), outcome
