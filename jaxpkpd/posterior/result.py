"""Draws from a posterior, and their tables."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..errors import InputError, listed, suggest
from ..individual.entries import Entries, by_entry, representative
from ..individual.result import quantile
from ..mcmc.diagnostics import geweke, raftery_lewis
from ..mcmc.frame import Layout
from ..mcmc.kernels import KERNELS
from ..report.page import Summarised
from ..report.tables import describe_statuses, messages
from ..status import Status, failed
from .draws import Draws, Sampling


def summary_of(values: np.ndarray, level: float = 0.95) -> dict[str, np.ndarray]:
    """The median, SD and central interval of (subjects, chains, draws, ...) values."""
    flat = values.reshape(len(values), -1, *values.shape[3:])
    with np.errstate(all="ignore"):
        estimate, lower, upper = np.quantile(flat, [0.5, 1 - quantile(level), quantile(level)], axis=1)
        return {"estimate": estimate, "se": flat.std(axis=1, ddof=1), "lower": lower, "upper": upper}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(Summarised):
    """Draws for every subject. `posterior["CL"]` has each one's median, even of a shared parameter.

    Attributes:
        status: Each subject's `Status` code; 0 if its draws have converged.
        way: How the equations were solved.
    """

    values: np.ndarray  # (subjects, chains, draws, entries)
    mixing: np.ndarray  # (subjects, entries, 3)
    entry_status: np.ndarray
    status: np.ndarray
    ids: np.ndarray
    entries: Entries
    common: np.ndarray  # whether an entry is the same for all subjects
    defaulted: tuple[str, ...]  # the entries that have the default prior
    groups: Draws  # without their values
    joint: bool
    settings: Sampling
    way: str
    notices: Sequence[str]
    predictive: Any  # a `Predictive`, if there are curves to draw
    unit: str  # what an ID names

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """(subjects, chains, draws) for each estimated parameter, and each output that is constant in time."""
        return self.entries.by_name(self.values)

    @functools.cached_property
    def _summary(self) -> dict[str, np.ndarray]:
        return summary_of(self.values)

    @property
    def estimates(self) -> dict[str, np.ndarray]:
        """The medians."""
        return self.entries.by_name(self._summary["estimate"])

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in (estimates := self.estimates):
            raise KeyError(f'there are no draws of "{name}"{suggest(name, estimates)}')
        return estimates[name]

    @property
    def log_evidence(self) -> np.ndarray:
        """The logarithm of the marginal likelihood: each subject's, or one for a study with shared parameters.

        It is from `"smc"`, or by importance sampling from `"laplace"` and `"variational"`; otherwise NaN.
        """
        return self.groups.figures["log_evidence"]

    def _table(self, columns: dict[str, Any]) -> pd.DataFrame:
        return by_entry(self.ids, self.entries.labels(), self.common, self.status, columns)

    def to_frame(self) -> pd.DataFrame:
        """A row for each parameter: its median as `estimate`, its SD as `se`, 95% limits, and a status."""
        frame = self._table(self._summary | {"status": self.entry_status})
        return frame.assign(status=messages(frame["status"]))

    def diagnostics(self) -> pd.DataFrame:
        """A row for each parameter: its mean, bulk and tail ESS, R-hat, Geweke's z and Raftery and Lewis's run length.

        `geweke` is that of the chain in which it is largest. `raftery_lewis` is the number of kept draws, over all
        chains, that would put the probability below the lower limit within 0.005 of 0.025.
        """
        series, slabs = np.moveaxis(self.values, 3, 1), 1 + self.values.size // 2**22
        z, needed = (
            np.concatenate([f(it) for it in np.array_split(series, min(slabs, len(series)))])
            for f in (geweke, raftery_lewis)
        )
        columns = {
            "mean": series.mean(axis=(2, 3)),
            **dict(zip(("ess_bulk", "ess_tail", "rhat"), np.moveaxis(self.mixing, 2, 0))),
        }
        largest = np.take_along_axis(z, np.nan_to_num(abs(z)).argmax(axis=2)[..., None], axis=2)[..., 0]
        return self._table(columns | {"geweke": largest, "raftery_lewis": needed})

    def runs(self) -> pd.DataFrame:
        """A row for each subject, or one for a study with shared parameters: what the sampler did, and why it ended."""
        status, figures = self.groups.status, self.groups.figures
        at_limit = (status == Status.CHAINS_NOT_CONVERGED) | (status == Status.DIVERGENCES)
        ended = np.select([failed(status), at_limit], ["failed", "at the limit"], "at the target")
        frame = pd.DataFrame({"id": [""] if self.joint else self.ids, **figures}).dropna(axis=1, how="all")
        return frame.assign(ended=ended) if self.settings.sampler in KERNELS else frame

    def derive(self, function: Callable[[dict[str, Any]], Any], level: float = 0.95) -> pd.DataFrame:
        """The posterior of a function of the parameters, which is given arrays of draws.

        For example `posterior.derive(lambda p: np.log(2) * p["V"] / p["CL"])`.
        """
        fixed = self.predictive.fixed() if self.predictive else {}
        with jax.enable_x64(True):
            values = np.asarray(function(fixed | self.draws), float)
        if values.shape != self.values.shape[:3]:
            raise InputError(
                f"the function must give a number for each draw, {self.values.shape[:3]}, not {values.shape}"
            )
        return pd.DataFrame({"id": self.ids, **summary_of(values, level), "status": messages(self.status)})

    def draws_frame(self) -> pd.DataFrame:
        """A row for each draw of each subject, with a column for each parameter."""
        subject, chain, draw = np.indices(self.values.shape[:3]).reshape(3, -1)
        places = pd.DataFrame({"id": pd.array(self.ids, "str").take(subject), "chain": chain + 1, "draw": draw + 1})
        return pd.concat(
            [places, pd.DataFrame(self.values.reshape(len(places), -1), columns=self.entries.labels())], axis=1
        )

    def to_arviz(self) -> Any:
        """The draws for ArviZ, with a dimension `id` for what is a subject's own. Needs the package arviz."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                import arviz
        except ImportError:
            raise ImportError("to_arviz() needs ArviZ: pip install arviz") from None
        one, spans = representative(self.status), self.entries.spans()
        own = {name for name, (span, _) in spans.items() if not self.common[span].all()}
        posterior = {name: np.moveaxis(it, 0, 2) if name in own else it[one] for name, it in self.draws.items()}
        stats = {"lp": self.groups.log_density, "diverging": self.groups.divergent}
        groups = {
            "posterior": posterior,
            "sample_stats": {"lp": np.nansum(stats["lp"], 0), "diverging": stats["diverging"].any(0)},
        }
        labels = {"coords": {"id": self.ids}, "dims": {name: ["id"] for name in own}}
        return (
            arviz.from_dict(**groups, **labels)
            if arviz.__version__.startswith("0.")
            else arviz.from_dict(groups, **labels)
        )

    def _curves(self) -> Any:
        if self.predictive is None:
            raise InputError("this posterior has no curves over time")
        return self.predictive

    def bands(self, times: Sequence[float] | None = None, level: float = 0.95) -> pd.DataFrame:
        """Each observed output's median curve, with credible and predictive bands, at `times` or on a fine grid."""
        return self._curves().bands(np.arange(len(self.ids)), times, level)

    def predictions(self) -> pd.DataFrame:
        """A row for each observation, in file order, with the median of its prediction and 95% limits."""
        return self._curves().predictions()

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What is wrong with the draws, in words, and what to do next."""
        found = [*self.notices, *describe_statuses(self.status, self.ids, unit=self.unit)]
        if self.joint and self.groups.status[0] != Status.OK and not failed(self.groups.status[0]):
            found = [*self.notices, *describe_statuses(self.groups.status, np.array([""]))]
        vague = np.where(self.entry_status == Status.MOSTLY_DEFAULT_PRIOR, self.entry_status, Status.OK)
        for label, common, codes in zip(self.entries.labels(), self.common, vague.T):
            found += describe_statuses(
                *((codes.max(keepdims=True), np.array([""])) if common else (codes, self.ids)), label, self.unit
            )
        return found

    def heading(self) -> str:
        settings, figures, sound = self.settings, self.groups.figures, ~failed(self.status)
        parts = [
            f"{np.count_nonzero(sound):,} of {len(sound):,} {self.unit}s",
            f"{settings.chains} × {settings.draws:,} draws",
        ]
        if settings.sampler in KERNELS and sound.any():
            ended = self.runs()["ended"].value_counts()
            short = ended.get("at the limit", 0)
            parts += [
                f"{'' if self.joint else f'{short:,} '}stopped at the limit"
                if short
                else f"the target ESS of {settings.ess:,g} was met",
                f"least ESS {np.nanmin(self.mixing[..., :2], initial=np.inf):,.0f}",
                f"largest R-hat {np.nanmax(self.mixing[..., 2], initial=0):.3f}",
                f"{np.nansum(figures['divergences']):,.0f} divergent",
            ]
        elif sound.any():
            parts.append(f"log evidence {np.nansum(self.log_evidence):.2f}")
        parts.append(f"{np.nansum(figures['failed_solves']):,.0f} failed solves")
        priors = f" Default priors for {listed(self.defaulted)}." if self.defaulted else ""
        return f"Posterior ({settings.sampler}, {self.way}): {', '.join(parts)}.{priors}"

    # This module takes a `Posterior`, so it is imported when it is used.

    def plot(self) -> Any:
        """A matplotlib figure of the data with the posterior's bands, and of the densities."""
        from ..report.figure import to_figure
        from .plots import band_charts, density_charts

        return to_figure([*band_charts(self), *density_charts(self)])

    def report(self) -> str:
        """One self-contained HTML page."""
        from .plots import page_of

        return page_of(self)


def posterior_of(
    found: Draws,
    layout: Layout,
    settings: Sampling,
    entries: Entries,
    *,
    ids: np.ndarray,
    status: np.ndarray,
    mostly_default: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    defaulted: Sequence[bool] | np.ndarray = (),
    way: str,
    notices: Sequence[str] = (),
    predictive: Any = None,
    unit: str = "subject",
) -> Posterior:
    """`found.values` holds each subject's `entries` in turn. The first of those are the ones that `defaulted` marks."""
    groups, chains, draws, _ = found.values.shape
    values = np.moveaxis(found.values.reshape(groups, chains, draws, layout.subjects, -1), 3, 1).reshape(
        len(ids), chains, draws, -1
    )
    sound, size = values[~failed(status)], len(defaulted)
    common = np.all(sound == sound[:1], axis=(0, 1, 2)) & layout.joint
    if len(sound) < 2:  # nothing to compare
        common = np.append(layout.shared, np.full(values.shape[3], all(layout.shared)))[: values.shape[3]]
    values[failed(status) & (not layout.joint)] = np.nan
    values[np.ix_(failed(status), range(chains), range(draws), ~common)] = np.nan
    entry_status = np.where(common[None], found.status.repeat(layout.subjects)[:, None], status[:, None]).astype(
        np.int32
    )
    undefined = np.isnan(values)
    entry_status[undefined.any(axis=(1, 2)) & (entry_status == Status.OK) & ~undefined.all(axis=(1, 2))] = (
        Status.UNDEFINED_OUTPUT
    )
    posterior = Posterior(
        values,
        found.mixing.reshape(len(ids), -1, 3),
        entry_status,
        status.astype(np.int32),
        ids,
        entries,
        common,
        tuple(label for label, it in zip(entries.labels(), defaulted) if it),
        found._replace(values=None),
        layout.joint,
        settings,
        way,
        notices,
        predictive,
        unit,
    )
    if mostly_default:
        vague = mostly_default(*(posterior._summary[it][:, :size] for it in ("lower", "upper")))
        entry_status[:, :size][vague & (entry_status[:, :size] == Status.OK)] = Status.MOSTLY_DEFAULT_PRIOR
    return posterior
