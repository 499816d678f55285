"""Running an estimator over all of an experiment's curves."""

import contextvars
import dataclasses
import functools
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ..batch.driver import Driver
from ..batch.place import core_count
from ..batch.running import current
from ..batch.task import put, take
from ..errors import DataError, InputError, listed
from . import continuous, quantal
from .assays import Assays
from .curve import Curve
from .findings import MESSAGES, Finding
from .fitted import Fitted
from .reading import Experiment
from .settings import Settings
from .solving import Fitter, Setup

_PART = 2**19  # curves


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    experiment: Experiment
    settings: Settings  # with its defaults filled in
    fitter: Fitter
    fitted: Fitted

    @property
    def curve(self) -> Curve:
        return self.fitter.objective.curve

    @property
    def assays(self) -> Assays:
        return self.experiment.assays

    @property
    def is_quantal(self) -> bool:
        return self.experiment.kind != "continuous"

    @functools.cached_property
    def ids(self) -> np.ndarray:
        labels = self.experiment.labels
        return labels if labels.dtype == object else np.array(list(map(str, labels.tolist())), object)

    def again(self, **changes: Any) -> "Analysis":
        return analyse(self.experiment, self.settings.replace(**changes))

    def take(self, curves: np.ndarray) -> "Analysis":
        return dataclasses.replace(self, experiment=self.experiment.take(curves), fitted=take(self.fitted, curves))

    def batches(self) -> Iterator[tuple[slice, Assays, Setup]]:
        for span in self.assays.spans():
            yield span, self.assays.part(span), jax.tree.map(operator.itemgetter(span), self.fitted.setup)

    def as_dose(self, x: Any) -> Any:
        return np.exp(x) if self.curve.log_dose else x


def _blank(like: Fitted, count: int) -> Fitted:
    return jax.tree.map(lambda it: np.full((count, *it.shape[1:]), np.nan if it.dtype == float else 0, it.dtype), like)


def analyse(experiment: Experiment, settings: Settings) -> Analysis:
    assays, driver = experiment.assays, Driver(settings.cores, settings.progress)
    if settings.shared and len(assays) == 1:
        raise InputError(f"there is only one curve to share {listed(settings.shared)} between; give a group")
    if experiment.kind == "continuous":
        settings = settings.for_continuous()
        fitter, unusable = continuous.fitter_for(settings, driver.quiet()), continuous.unusable
        estimate: Any = continuous.estimate
    else:
        settings = settings.for_quantal()
        fitter, unusable = quantal.fitter_for(assays, settings, driver.quiet()), quantal.unusable
        estimate = functools.partial(quantal.estimate, has_totals=experiment.kind == "counts")

    reasons = unusable(assays, fitter, settings).astype(np.int8)
    if not len(usable := np.flatnonzero(reasons == Finding.OK)):
        why = MESSAGES[Finding(reasons[0])].removeprefix("failed: ")
        raise DataError(f"{experiment.source}: no curve can be fitted: {why}")

    def run(curves: np.ndarray) -> Fitted:
        return _in_batches(estimate, assays.take(curves), fitter, settings, driver)

    def about() -> Any:
        return repr(settings.replace(cores=None, progress=True)), vars(assays.replace())

    fitted = run(usable) if fitter.shared else driver.in_parts(run, usable, _PART, about)
    if len(usable) < len(assays):
        put(whole := _blank(fitted, len(assays)), usable, fitted)
        fitted = whole._replace(finding=np.where(reasons, reasons, whole.finding))
    return Analysis(experiment, settings, fitter, fitted)


def _in_batches(estimate: Any, assays: Assays, fitter: Fitter, settings: Settings, driver: Driver) -> Fitted:
    """Where there are many, each core takes whole batches, so that the work in NumPy is spread too."""
    first, *others = [slice(0, len(assays))] if fitter.shared else assays.spans()
    cores, context = core_count(settings.cores), contextvars.copy_context()

    @np.errstate(all="ignore")
    def run(fitter: Fitter, span: slice) -> Fitted:
        found = estimate(assays.part(span), fitter, settings)
        bar.update(span.stop - span.start)
        return found

    with driver.bar(len(assays), " curves") as bar, ThreadPoolExecutor(cores) as pool:
        found = [run(fitter, first)]  # which compiles
        if 1 < cores <= len(others) and not current().hosts:
            alone = dataclasses.replace(fitter, driver=Driver(1, False))
            found += pool.map(lambda span: context.copy().run(run, alone, span), others)
        else:
            found += [run(fitter, span) for span in others]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found) if others else found[0]
