"""Estimated inputs, and their tables."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from ..batch.nested import across, map_chunks
from ..batch.task import take
from ..data.dataset import Data
from ..data.grid import resampled
from ..errors import suggest
from ..individual.bands import band_frame
from ..individual.entries import by_entry
from ..individual.result import ofv_of, quantile
from ..model.base import Model
from ..objective.continuous import Continuous
from ..objective.observation import Observation
from ..objective.space import LINEAR
from ..posterior.predictive import CURVES, in_slabs, limits_of, predictions_frame
from ..posterior.result import Posterior
from ..report.page import Summarised
from ..report.tables import describe_statuses, in_file_order, messages, name_subjects
from ..status import Status, failed
from .appraisal import Appraisal
from .objective import InputObjective, Setup
from .optimum import Maximiser
from .quantities import Quantities, grid_of
from .uncertainty import Cloud
from .weights import Sweep, criteria, sweep
from .windows import with_breakpoints

_LABELS = {"mcmc": "MCMC", "quadratic": "quadratic approximation", "bootstrap": "bootstrap", "none": "no uncertainty"}


@dataclasses.dataclass(frozen=True)
class _Laws:
    objective: InputObjective

    def __call__(self, points: Array, setup: Setup) -> Any:
        def laws(x: Array) -> Any:
            objective, path = self.objective, self.objective.predict(x, setup)
            errors = objective.model.models(objective.values(objective.theta(x, setup)[0], setup.posed.problem))
            curves = [it + 0 / (path.status == Status.OK) for it in objective.observed(path.values)]  # NaN if it failed
            return [(it, [part + 0 * it for part in error.law(it)[:3]]) for error, it in zip(errors, curves)]

        return across(laws, points)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class InputEstimate(Summarised):
    """Each subject's inputs. `result["bioavailability(u)"]` has a value for each, as has any row of `to_frame`.

    Attributes:
        status: Each subject's `Status` code; 0 is success.
        posterior: The `Posterior` of the rows of `to_frame` and of each input at 12 times, if there was MCMC.
    """

    status: np.ndarray
    posterior: Posterior | None
    method: str
    cloud: Cloud
    maximiser: Maximiser
    seen: Appraisal
    at_end: np.ndarray  # (subjects, curves): whether the rule for the weight found no optimum
    data: Data
    observe: Mapping[str, Observation]
    model: Model

    @property
    def uncertainty(self) -> str:
        """Where the limits come from: `"mcmc"`, `"quadratic"`, `"bootstrap"` or `"none"`."""
        return self.cloud.kind

    @property
    def way(self) -> str:
        """How the equations were solved."""
        return self.maximiser.problem.objective.solve.program.way.name

    @property
    def ids(self) -> np.ndarray:
        return np.array(self.data.ids)

    @property
    def log_likelihood(self) -> np.ndarray:
        """Each subject's, at the MAP."""
        return np.where(failed(self.status), np.nan, self.seen.log_likelihood)

    @property
    def ofv(self) -> np.ndarray:
        """−2 × that, without the 2π terms."""
        return ofv_of(self.log_likelihood, self.maximiser.problem.study.measured, self.observe.values())

    @property
    def log_evidence(self) -> np.ndarray:
        """Each subject's marginal likelihood at the MAP's weights and SDs, by Laplace's method, without the bounds."""
        unknown = any(it.form.kind == "entropy" for it in self.maximiser.problem.pieces)  # its prior lacks a constant
        return np.where(failed(self.status) | unknown, np.nan, self.seen.log_evidence)

    @property
    def quantities(self) -> Quantities:
        return Quantities(self.maximiser.problem)

    @functools.cached_property
    def _values(self) -> np.ndarray:
        """(subjects, points, rows of `to_frame`)."""
        quantities, points, everyone = self.quantities, self.cloud.points, np.arange(len(self.data))
        values = quantities(points[:, :1] if self.posterior else points, everyone)
        if self.posterior:
            values = np.concatenate([values, self.posterior.values.reshape(len(values), -1, values.shape[2])], axis=1)
        return values[..., : len(quantities.entries(watched=False).labels())]

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """(subjects, draws) for each row of `to_frame`, from MCMC or the bootstrap."""
        kept = self._values[:, 1:] if self.uncertainty in ("mcmc", "bootstrap") else self._values[:, :0]
        return self.quantities.entries(watched=False).by_name(kept)

    @functools.cached_property
    def _summary(self) -> dict[str, np.ndarray]:
        problem, labels = self.maximiser.problem, self.quantities.entries(watched=False).labels()
        totals = tuple(
            f"{name}({it.label})"
            for it in problem.pieces
            if it.setting.is_positive
            for name in ("total", "bioavailability")
        )
        log = np.array([label in totals for label in labels])
        log[: problem.objective.parameters] = problem.setup.posed.priors.space.scale[0] != LINEAR
        summary = self.cloud.summary(self._values, log=log[None])
        if self.posterior:
            summary["estimate"] = np.median(self._values[:, 1:], axis=1)
        held = ~(np.ptp(self._values, axis=1) != 0)  # a weight that is not sampled has no limits
        return {name: it if name == "estimate" else np.where(held, np.nan, it) for name, it in summary.items()}

    @property
    def estimates(self) -> dict[str, np.ndarray]:
        return self.quantities.entries(watched=False).by_name(self._summary["estimate"])

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in (estimates := self.estimates):
            raise KeyError(f'there is no estimate of "{name}"{suggest(name, estimates)}')
        return estimates[name]

    def to_frame(self) -> pd.DataFrame:
        """A row for each parameter, and each input's total, bioavailability and weight. MCMC gives medians."""
        problem, labels = self.maximiser.problem, self.quantities.entries(watched=False).labels()
        common = np.pad(problem.study.shared, (0, len(labels) - len(problem.study.shared)))
        status = self.posterior.entry_status[:, : len(labels)] if self.posterior else self.status[:, None] + 0 * common
        if self.uncertainty == "quadratic":
            first, own = problem.objective.parameters, status[:, : problem.objective.parameters]
            vague = problem.setup.posed.priors.mostly_default(
                *(self._summary[it][:, :first] for it in ("lower", "upper"))
            )
            own[vague & ~problem.study.is_sd & (own == Status.OK)] = Status.MOSTLY_DEFAULT_PRIOR
        frame = by_entry(self.ids, labels, common, self.status, self._summary | {"status": status})
        frame = frame[frame["estimate"].notna() | failed(frame["status"])]  # not the inputs that a subject lacks
        return frame.assign(status=messages(frame["status"])).reset_index(drop=True)

    def inputs(self, times: Sequence[float] | None = None, level: float = 0.95, subjects: Any = None) -> pd.DataFrame:
        """Each input with its pointwise band, and its integral so far, on a fine grid or at the `times` in its span.

        `estimate` is the mean under MCMC, and otherwise the MAP, which is also the column `map`.
        """
        frames, quantities, ids = [], self.quantities, self.ids
        for i in range(len(ids)) if subjects is None else subjects:
            for j, piece in enumerate(self.maximiser.problem.pieces):
                if window := piece.windows[i]:
                    at = grid_of(window) if times is None else (np.asarray(times, float) - window.begin) / window.length
                    at, points = at[(at > -1e-12) & (at < 1 + 1e-12)].clip(0, 1), self.cloud.points[i : i + 1]
                    values, sums = (f(j, i, points, at) for f in (quantities.values, quantities.cumulative))
                    own, so_far = (self.cloud.summary(it, level, piece.setting.is_positive) for it in (values, sums))
                    columns = {
                        name: own[name][0].clip(*piece.setting.bounds) for name in ("estimate", "lower", "upper")
                    }
                    columns |= {"map": values[0, 0].clip(*piece.setting.bounds), "cumulative": so_far["estimate"][0]}
                    columns |= {f"cumulative_{name}": so_far[name][0] for name in ("lower", "upper")}
                    time = np.round(window.begin + window.length * at, 12 - int(np.log10(window.length)))
                    frames.append(pd.DataFrame({"id": ids[i], "input": piece.label, "time": time, **columns}))
        return pd.concat(frames, ignore_index=True).assign(uncertainty=self.uncertainty)

    def _limits(self, data: Data, subjects: np.ndarray, level: float) -> Any:
        """For each output, the columns of its band at the records of `data`."""
        problem, points = self.maximiser.problem, self.cloud.points[subjects]
        if self.uncertainty == "mcmc":
            points = points[:, np.linspace(0, points.shape[1] - 1, CURVES).astype(int)]
        setup = problem.on(data, take(problem.setup, subjects), subjects)

        @np.errstate(all="ignore")
        def band(error: Observation, curves: np.ndarray, law: list[np.ndarray]) -> list[np.ndarray]:
            if self.uncertainty == "mcmc":
                return [self.cloud.summary(curves)["estimate"], *limits_of(error, curves, law, level)[1:]]
            own = self.cloud.summary(law[0], level)
            if not isinstance(error, Continuous):
                return [curves[:, 0], own["lower"], own["upper"], *[own["se"] * np.nan] * 2]
            wide = special.ndtri(quantile(level)) * np.hypot(own["se"], law[1][:, 0])
            return [
                curves[:, 0],
                *map(error.restore, (own["lower"], own["upper"], law[0][:, 0] - wide, law[0][:, 0] + wide)),
            ]

        def limits(rows: np.ndarray) -> Any:
            outputs = map_chunks(
                _Laws(problem.objective), *take((points, setup), rows), cores=problem.study.driver.cores, lanes=1
            )
            return [band(error, curves, law) for error, (curves, law) in zip(self.observe.values(), outputs)]

        return in_slabs(limits, data)

    def bands(self, times: Sequence[float] | None = None, level: float = 0.95, subjects: Any = None) -> pd.DataFrame:
        """Each observed output's curve, with its band and that of new observations, at `times` or on a fine grid."""
        subjects = np.arange(len(self.data)) if subjects is None else subjects
        data = with_breakpoints(resampled(self.data, subjects, times), self.maximiser.problem.pieces, subjects)
        return band_frame(data, dict(zip(self.observe, self._limits(data, subjects, level))))

    def predictions(self) -> pd.DataFrame:
        """A row for each observation, in file order, with its prediction and 95% limits."""
        problem = self.maximiser.problem
        limits = self._limits(problem.data, np.arange(len(self.data)), 0.95)
        return predictions_frame(problem.data, self.observe, problem.study.measured, limits)

    @functools.cached_property
    def sweeps(self) -> dict[int, Sweep]:
        point = np.where(failed(self.status)[:, None], self.maximiser.problem.start, self.cloud.points[:, 0])
        pieces = enumerate(self.maximiser.problem.pieces)
        return {j: sweep(self.maximiser, point, j) for j, piece in pieces if piece.setting.has_weight}

    def sweep(self) -> pd.DataFrame:
        """The MAP at 16 weights around each chosen one: its total, its fit, and what each rule minimises."""
        problem, frames, everyone = self.maximiser.problem, [], np.arange(len(self.data))
        for j, swept in self.sweeps.items():
            piece, found = problem.pieces[j], self.quantities.entries().by_name(self.quantities(swept.point, everyone))
            columns = {"input": piece.label, **{it: found[f"{it}({piece.label})"] for it in ("weight", "total")}}
            columns |= {
                "squares": swept.found.squares,
                "roughness": swept.found.roughness[..., j],
                "freedom": swept.found.freedom,
            }
            shown = (piece.present() & ~failed(self.status))[:, None] & np.isfinite(swept.found.squares)
            frames.append(in_file_order(self.ids, 0, shown, columns | criteria(swept, j, problem.study.counts)))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What is wrong with the estimate, in words, and what to do next."""
        problem, sound = self.maximiser.problem, ~failed(self.status)
        found = [
            *self.data.layout.notices,
            *(self.posterior.warnings if self.posterior else describe_statuses(self.status, self.ids)),
        ]
        for piece, at_end in zip(problem.pieces, self.at_end.T):
            if (at_end & sound).any():
                found.append(
                    f"{piece.label}, {name_subjects(self.ids[at_end & sound])}: the rule for the weight has no optimum "
                    "within a factor of 3,000 of the likeliest weight, so that weight or the end of the range was taken"
                )
            least = self._summary["lower"] if self.uncertainty != "none" else self._summary["estimate"] / 1.2
            fraction = self.quantities.entries(watched=False).by_name(least).get(f"bioavailability({piece.label})")
            if fraction is not None and (fraction > 1).any():
                found.append(
                    f"{piece.label}, {name_subjects(self.ids[fraction > 1])}: the input adds up to more than the dose; "
                    "check the units, and the model's clearance"
                )
        priors, first = problem.setup.posed.priors, problem.objective.parameters
        pull = abs(self.cloud.points[:, 0, :first] - problem.start[:, :first]) * priors.space.weight
        strained = priors.is_default & (priors.space.scale != LINEAR) & (pull > 2.5)
        for label, far in zip(problem.study.entries().labels(), strained.T):
            if far.any():
                found.append(
                    f"{label}, {name_subjects(self.ids[far])}: it is over 12 times off its starting value, to which "
                    "the default prior draws it; start it nearer, or give it a prior"
                )
        spare = np.maximum(problem.study.counts - self.seen.freedom, 1)
        if (poor := sound & (special.chdtrc(spare, self.seen.squares) < 0.001 / len(sound))).any():
            found.append(
                f"{name_subjects(self.ids[poor])}: the residuals are too large for the error model, so the bands are "
                "too narrow; estimate the SD, allow a rougher input, or check the model and the bounds"
            )
        return found

    def heading(self) -> str:
        count = f"{np.count_nonzero(~failed(self.status)):,} of {len(self.status):,} subjects"
        sampler = f" {self.posterior.heading()}" if self.posterior else ""
        return f"Inputs ({self.method}, {self.way}; limits by {_LABELS[self.uncertainty]}): {count}.{sampler}"

    # This module takes an `InputEstimate`, so it is imported when it is used.

    def plot(self) -> Any:
        """A matplotlib figure of each subject's inputs, beside its data and fitted curves."""
        from ..report.figure import to_figure
        from .plots import subject_charts

        return to_figure(subject_charts(self))

    def report(self) -> str:
        """One self-contained HTML page."""
        from .plots import page_of

        return page_of(self)
