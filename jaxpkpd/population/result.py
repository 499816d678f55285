"""The result of a population fit."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..data.dataset import Data
from ..errors import InputError, suggest
from ..individual.simulate import Simulation
from ..model.base import Model
from ..objective.observation import Measured, Observation
from ..report.tables import describe_ways
from ..status import Status, failed
from . import tables
from .conditional import Conditional
from .estimation import Solution, misfits
from .individuals import Individuals, modes_at, placed, status_of
from .problem import Population
from .restating import options_at, started_at
from .simulation import replicates, simulate_new
from .uncertainty import Uncertainty, limits

_MOST_REPLICATES, _LEAST_REPLICATES, _ALL_SIMULATED = 1000, 200, 10_000_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PopulationFit:
    """A fitted population. `fit["CL"]`, `fit["omega(CL)"]` and `fit.se["CL"]` are numbers; NaN if the fit failed."""

    conditional: Conditional
    solution: Solution
    uncertainty: Uncertainty

    @property
    def population(self) -> Population:
        return self.conditional.population

    @property
    def data(self) -> Data:
        return self.population.data

    @property
    def measured(self) -> list[Measured]:
        return self.population.study.measured

    @property
    def method(self) -> str:
        """Such as "FOCEI", or "Laplace with interaction"."""
        return self.population.settings.title

    @property
    def way(self) -> str:
        """How the equations were solved."""
        return describe_ways([it.program.way.name for it in self.population.likelihoods], self.conditional.used)

    @property
    def converged(self) -> bool:
        return self.solution.status == Status.OK

    @property
    def iterations(self) -> int:
        return self.solution.iterations

    @property
    def status(self) -> np.ndarray:
        """Each subject's `Status` code. If one fails, all do."""
        lost, whole = self.solution.lost, self.solution.status
        others = Status.ANOTHER_SUBJECT_FAILED if failed(whole) and failed(lost).any() else whole
        return np.where(failed(lost) & failed(whole), lost, others).astype(np.int32)

    def require_success(self) -> None:
        if failed(self.solution.status):
            raise InputError(f"this fit has no result: {self.warnings[0]}")

    @functools.cached_property
    def values(self) -> np.ndarray:
        """For `Population.labels`, the fixed ones too."""
        return self.population.described(self.solution.theta) * (np.nan if failed(self.solution.status) else 1.0)

    def _by_label(self, values: np.ndarray) -> dict[str, float]:
        population = self.population
        return {
            label: float(it) for label, it, held in zip(population.labels, values, population.space.held) if not held
        }

    @property
    def estimates(self) -> dict[str, float]:
        """Typical values, the errors' SDs, `omega(CL)` as an SD, and `correlation(CL, V)`."""
        return self._by_label(self.values)

    @property
    def se(self) -> dict[str, float]:
        """Standard errors; NaN for an estimate whose status is not `ok`."""
        return self._by_label(self.uncertainty.errors)

    @property
    def covariance(self) -> pd.DataFrame:
        """Of `estimates`."""
        labels, free = self.population.labels, ~self.population.space.held
        return pd.DataFrame(self.uncertainty.covariance, labels, labels).loc[free, free]

    def __getitem__(self, name: str) -> Any:
        parts, known = self.population.study.parts, dict(zip(self.population.labels, self.values.tolist()))
        known = dict(zip(parts.names, (value[()] for value in parts.values))) | known
        if name not in known:
            raise KeyError(f'there is no parameter "{name}"{suggest(name, known)}')
        entries = [value for label, value in known.items() if label.startswith(f"{name}[")]
        return np.reshape(entries, np.shape(known[name])) if entries else known[name]

    @property
    def omega(self) -> pd.DataFrame:
        """The covariance matrix of the between-subject effects: variances, as NONMEM prints them."""
        population, (names, entries) = self.population, self.population.varying(by_occasion=False)
        units = np.concatenate([[], *(block.units for block in population.blocks if not block.by_occasion)])
        factor = population.each_subject(self.solution.theta)[1][0, entries] * units[:, None]
        return pd.DataFrame(factor @ factor.T * (np.nan if failed(self.solution.status) else 1.0), names, names)

    @functools.cached_property
    def _misfits(self) -> tuple[np.ndarray, float]:
        return misfits(self.conditional, self.solution)

    @property
    def log_likelihood(self) -> float:
        """With all constants and without the priors. After SAEM it comes from importance sampling, on first use."""
        return -float(self._misfits[0].sum())

    @property
    def ofv(self) -> float:
        """−2 × log-likelihood without the 2π terms, as NONMEM prints it."""
        return float(-2 * self.log_likelihood - self.population.constants.sum())

    def totals(self) -> dict[str, float]:
        """`log_likelihood`, `ofv`, `aic`, `bic`, `parameters` and `observations`; after SAEM, `ofv_se` too."""
        k, n, twice = len(self.estimates), int(self.population.study.counts.sum()), 2 * self.log_likelihood
        totals = {
            "log_likelihood": self.log_likelihood,
            "ofv": self.ofv,
            "aic": 2 * k - twice,
            "bic": k * math.log(n) - twice,
        }
        sampled = {"ofv_se": 2 * self._misfits[1]} if self.population.settings.method == "saem" else {}
        return totals | {"parameters": k, "observations": n} | sampled

    def intervals(self, level: float = 0.95) -> np.ndarray:
        """Wald limits for `values`, symmetric on the log or logit scale where there is one, with Student's t."""
        return limits(self.population, self.values, self.uncertainty.cautious, level)

    def population_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each of `estimates`, with its error, limits and status."""
        return tables.estimates(self, level)

    def to_frame(self) -> pd.DataFrame:
        """The population's estimates, whose `id` is empty, then each subject's own."""
        return pd.concat([self.population_frame(), self.individuals().to_frame()], ignore_index=True)

    @functools.cached_property
    def _individuals(self) -> Individuals:
        modes, theta = self.solution.shares.visit, self.solution.theta
        if self.population.settings.method == "fo" and not failed(self.solution.status):
            modes = modes_at(self.conditional, theta)
        return Individuals(self.conditional, theta, modes, np.maximum(self.status, status_of(modes)))

    def individuals(self, data: Data | None = None) -> Individuals:
        """The MAP estimates of the study's subjects, or of new ones from their own doses and samples.

        With the population as their prior, a sample or two will do. Each new subject stands or fails alone.
        """
        if data is None:
            return self._individuals
        self.require_success()
        return placed(self.population, self.solution.theta, data)

    def sample(self, data: Data | None = None, **options: Any) -> Any:
        """The `Posterior` of each new subject, or of the study's, with the population as its prior.

        `options` are those of `pk.sample` on how to sample, such as `ess` and `seed`.
        """
        from ..posterior.draws import Sampling
        from .bayes import posterior_from

        self.require_success()
        if unknown := options.keys() - (known := {field.name for field in dataclasses.fields(Sampling)}):
            raise InputError(f'sample has no option "{min(unknown)}"{suggest(min(unknown), known)}')
        data, exact = self.data if data is None else data, {"method": "focei", "interaction": None}
        return posterior_from(placed(self.population, self.solution.theta, data, **exact), Sampling(**options))

    def etas(self) -> pd.DataFrame:
        """A row for each subject, with its random effects and its part of the `ofv`."""
        return self.individuals().etas().assign(ofv=2 * self._misfits[0] - self.population.constants)

    @property
    def shrinkage(self) -> dict[str, float]:
        """1 − SD(estimates)/omega for each effect, and 1 − SD(IWRES) for each output as `epsilon(cp)`."""
        from .checks import shrinkage_of

        return shrinkage_of(self)

    @property
    def model(self) -> Model:
        """The model with the estimates as its values and omegas: the typical subject, or the start of another fit."""
        self.require_success()
        return started_at(self.population, self.solution.theta, self.population.model)

    @property
    def observe(self) -> dict[str, Observation]:
        """The observation models at the estimates."""
        self.require_success()
        return {
            name: started_at(self.population, self.solution.theta, it, name)
            for name, it in self.population.observe.items()
        }

    @property
    def options(self) -> dict[str, Any]:
        """The rest of the estimates, for `fit_population(fit.model, data, observe=fit.observe, **fit.options)`."""
        return options_at(self.population, self.values)

    def simulate(
        self, data: Data, *, seed: int, noise: bool = False, patient: Any = None, **options: Any
    ) -> Simulation:
        """New subjects from this population, one for each of `data`'s; `options` are those of `pk.simulate`.

        With `noise`, `result["observed(cp)"]` has the measurement error too. With `patient`, the result of `sample` for
        one subject, they are drawn from its posterior instead.
        """
        self.require_success()
        return simulate_new(self.population, self.solution.theta, data, seed, noise, patient, options)

    @functools.cached_property
    def simulated(self) -> np.ndarray:
        """(replicates, observations), for the NPDE and the predictive checks."""
        count = np.clip(_ALL_SIMULATED // self.population.study.counts.sum(), _LEAST_REPLICATES, _MOST_REPLICATES)
        return replicates(self.conditional, self.solution.theta, int(count), self.population.settings.seed)

    # These modules take a `PopulationFit`, so they are imported when they are used.

    def predictions(self) -> pd.DataFrame:
        """A row for each observation, in file order, with PRED, IPRED, IWRES, CWRES and NPDE."""
        return self._predictions.copy()

    @functools.cached_property
    def _predictions(self) -> pd.DataFrame:
        from .residuals import npde, table_of

        self.require_success()
        if not self.population.can_draw:
            return table_of(self.individuals(), {"NPDE": np.array(np.nan)})
        return table_of(
            self.individuals(), {"NPDE": npde(self.population, self.simulated, self.population.settings.seed)}
        )

    def vpc(
        self,
        *,
        corrected: bool = False,
        against: str = "time",
        by: str | None = None,
        bins: int | Sequence[float] | None = None,
    ) -> Any:
        """A visual predictive check: percentiles of the data, beside their 95% ranges in simulations of the study.

        Args:
            corrected: Scale each value by its bin's median PRED over its own, which takes out doses and covariates.
            against: `"time"`, `"time_after_dose"` or a column.
            by: A column with a few values, for a check of each.
            bins: How many, or their edges.
        """
        from .vpc import check_of

        return check_of(self, corrected, against, by, bins)

    def bootstrap(self, replicates: int = 1000, *, seed: int = 0, by: str | None = None) -> Any:
        """Fit again to subjects drawn with replacement, within each value of the column `by`. See `pk.bootstrap`."""
        from .bootstrap import bootstrap

        return bootstrap(self, replicates, seed, by)

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What is wrong with the fit, in words, and what to do next."""
        from .checks import warnings_of

        return warnings_of(self)

    def plot(self) -> Any:
        """A matplotlib figure of the goodness of fit."""
        from ..report.figure import to_figure
        from .plots import residual_charts

        return to_figure(residual_charts(self))

    def report(self, *, vpc: Mapping[str, Any] | None = None, bootstrap: Any = None, comparison: Any = None) -> str:
        """One self-contained HTML page. It takes options for `vpc`, and results of `pk.bootstrap` and `pk.compare`."""
        from .page import page_of

        self.require_success()
        return page_of(self, vpc or {}, bootstrap, comparison)

    def heading(self) -> str:
        return tables.heading(self)

    def summary(self) -> pd.DataFrame:
        """The population's estimates for reading: with the relative error and the shrinkage, in percent."""
        return tables.summary(self)

    def __repr__(self) -> str:
        table = self.summary().to_string(index=False, float_format="{:.4g}".format, na_rep="–")
        return "\n".join([self.heading(), table, *(f"! {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        from ..report.page import overview

        return overview(self.heading(), self.warnings, [self.summary()])
