"""The posterior of fitted curves, from the samplers that every model uses."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import special

from ..arrays import namespace, outer
from ..batch.driver import Driver
from ..batch.nested import in_kernel
from ..errors import InputError, suggest
from ..individual.entries import Entries
from ..individual.optimum import Finder
from ..mcmc.density import Local, Order
from ..mcmc.frame import Layout
from ..model.parameter import Parameter
from ..model.priors import JointNormalPrior, LogNormalPrior, NormalPrior, Prior, UniformPrior
from ..objective.counts import log_binomial_coefficient
from ..objective.likelihood import Evaluation
from ..objective.space import LOG, Space, space_of
from ..optimise.levenberg import LevenbergMarquardt
from ..posterior.density import ModelDensity, Posed
from ..posterior.draws import Sampling
from ..posterior.modes import MinusLogPosterior, find_modes, search_of, wide_frame
from ..posterior.priors import priors_of
from ..posterior.result import Posterior, posterior_of
from ..posterior.run import check_size, draw
from ..posterior.target import Batch, Target, seeds_for
from .analysis import Analysis
from .curve import Curve
from .derived import reaching
from .findings import has_fit
from .objective import Objective, Points, Problem
from .plateaus import explained
from .rows import LN10, effect_name

_USUAL_CHANGE = 8.0  # in the logit, over the range of the doses


class _Entry(NamedTuple):
    """A coordinate as a parameter, with arrays over curves."""

    name: str
    start: Any
    default: Prior
    moves: Any = True  # a curve whose controls hold it at 0 or 1 keeps that


class _Data(NamedTuple):
    points: Points
    anchor: Any
    space: Space
    moves: Any
    held: Any  # the point of the entries that do not move
    constant: Any  # of the log-likelihood


@dataclasses.dataclass(frozen=True)
class _Model:
    """The objective as a function of a `Space`'s coordinates. An entry that is held follows its prior alone."""

    objective: Objective
    unit: float  # of the slope, per unit of x

    def forward(self) -> "_Model":
        return self

    def point(self, theta: Any, data: _Data) -> tuple[Any, Any]:
        """The curve's coordinates, and their derivatives by the parameters."""
        xp, curve = namespace(theta, data), self.objective.curve
        shape = (1,) * (theta.ndim - 1) + (-1,)
        is_log = (curve.scales() == LOG).reshape(shape)
        unit = np.where(np.array(curve.coordinates) == "log_slope", self.unit, 1.0).reshape(shape)
        size = xp.where(is_log, theta, 1.0)
        return xp.where(data.moves, xp.where(is_log, xp.log(size / unit), theta), data.held), data.moves / size

    def evaluate(self, u: Array, data: _Data) -> Evaluation:
        theta, stretch = data.space.natural(u)
        point, slope = self.point(theta, data)
        found, slope = self.objective.evaluate(point, Problem(data.points, data.anchor, data.space)), slope * stretch
        assert found.fisher is not None
        scaled = found._replace(gradient=found.gradient * slope, fisher=found.fisher * outer(slope, slope))
        return scaled._replace(value=found.value - data.constant)


@dataclasses.dataclass(frozen=True)
class _Density(ModelDensity):
    def likelihood(self, point: Array, data: Posed, order: Order) -> Local:
        return in_kernel(_LogLikelihood(self, order), point, data)


@dataclasses.dataclass(frozen=True)
class _LogLikelihood:
    density: _Density
    order: Order

    def __call__(self, x: Array, posed: Posed) -> Local:
        found = self.density.evaluate(x, posed, self.order == Order.METRIC)
        return Local(-found.value, -found.gradient, found.fisher).up_to(self.order).unless(found.status)


def _entries(analysis: Analysis, unit: float) -> dict[str, _Entry]:
    """By coordinate. The default priors are wide beside the range of the doses, and of the responses."""
    assays, fitted, curve = analysis.assays, analysis.fitted, analysis.curve
    shape, width = fitted.shape(curve), np.where(assays.highest > assays.lowest, assays.highest - assays.lowest, 1.0)
    middle, usual = (assays.lowest + assays.highest) / 2, _USUAL_CHANGE * curve.link.relative_width / width * unit
    start = analysis.as_dose(
        np.clip(np.nan_to_num(curve.position(shape, fitted.sign, 0.5)), assays.lowest, assays.highest)
    )
    prior = LogNormalPrior(np.exp(middle), width) if curve.log_dose else NormalPrior(middle, width)
    entries = {"location": _Entry("midpoint" if "hormesis" in curve else "ED50", start, prior)}
    steepness = np.clip(abs(shape.slope) * unit, usual / 4, usual * 4)
    entries["log_slope"] = _Entry("slope" if analysis.is_quantal else "hill", steepness, LogNormalPrior(usual, 1.5))
    if analysis.is_quantal:
        for name, j in (("natural_response", 2), ("plateau", 3)) if "top" in curve else ():
            start = np.clip(fitted.point[:, j], 0.02, 0.98)
            entries[curve.coordinates[j]] = _Entry(name, start, UniformPrior(0.0, 1.0), fitted.free[:, j])
        return entries
    low, high = assays.min(assays.y), assays.max(assays.y)
    height = np.where(high > low, high - low, 1.0)
    for name, start in (("bottom", low), ("top", high)):  # a start also sets the unit, so it must not be near 0
        entries[name] = _Entry(name, np.where(abs(start) < height / 50, height / 50, start), NormalPrior(start, height))
    if "log_asymmetry" in curve:
        entries["log_asymmetry"] = _Entry("asymmetry", np.ones(len(assays)), LogNormalPrior(1.0, 1.0))
    if "hormesis" in curve:
        size = height / entries["location"].start
        entries["hormesis"] = _Entry("hormesis", size / 10, NormalPrior(0.0, 10 * size))
    sd = np.clip(np.sqrt(fitted.misfit / assays.count), height / 1e3, height)
    return entries | {"log_sd": _Entry("sd", sd, LogNormalPrior(height / 10, 2.0))}


def _parameter(analysis: Analysis, entry: _Entry, stated: Prior | None) -> tuple[str, Any, Parameter]:
    settings, prior, start = analysis.settings, stated or entry.default, entry.start
    is_shared = entry.name in settings.shared or (entry.name == "sd" and bool(settings.shared))
    if is_shared:
        start = float(np.median(start))
        prior = stated or type(prior)(*(float(np.median(it)) for it in vars(prior).values()))
    lower, upper = settings.range_of(entry.name, with_fixed=False)
    if entry.name in ("slope", "hill"):  # its size
        sizes = {(max(a, 0.0), b) for a, b in ((lower, upper), (-upper, -lower)) if b > 0}
        lower, upper = max(sizes, key=lambda it: it[1])
    least, most = entry.default.support()
    lower, upper = max(lower, least, prior.support()[0]), min(upper, most, prior.support()[1])
    if not lower < upper:
        raise InputError(f"the prior of {entry.name} leaves nothing within its bounds")
    margin = min(upper - lower, float(np.min(np.abs(start))) or 1.0) / 100
    start = np.clip(start, lower + margin, upper - margin)
    ends: dict[str, Any] = {
        "lower": None if lower == 0 and not isinstance(prior, UniformPrior) and least == 0 else lower,
        "upper": upper,
    }
    return entry.name, start, Parameter(start, **ends, shared=is_shared, prior=prior, per_subject=not is_shared)


def _heterogeneity(analysis: Analysis) -> np.ndarray:
    """Each curve's factor, where the fit has applied one."""
    applies = analysis.is_quantal and analysis.settings.estimator != "unweighted"
    return np.where(applies & np.isfinite(analysis.fitted.dispersion), analysis.fitted.dispersion, 1.0)


def _posed(analysis: Analysis, priors: Mapping[str, Prior]) -> tuple[_Model, Posed, list[_Entry]]:
    old, settings, fitted = analysis.curve, analysis.settings, analysis.fitted
    unit = LN10 if analysis.is_quantal and old.log_dose else 1.0
    by_coordinate = _entries(analysis, unit)
    entries, curve = list(by_coordinate.values()), Curve(old.link_name, tuple(by_coordinate), old.log_dose, old.hand)
    for name, prior in priors.items():
        if name not in (known := [it.name for it in entries if it.name not in settings.fixed]):
            raise InputError(f'there is no parameter "{name}" to give a prior{suggest(name, known)}')
        if not isinstance(prior, Prior) or isinstance(prior, JointNormalPrior):
            raise InputError(f"the prior of {name} must be one such as LogNormalPrior(median, sd), not {prior!r}")
    parameters = [_parameter(analysis, it, priors.get(it.name)) for it in entries]
    space, count = space_of(parameters, len(fitted.sign), False), len(fitted.sign)
    model = _Model(
        Objective(curve, "binomial" if analysis.is_quantal else "robust" if settings.robust else "normal"), unit
    )

    assays, constant = analysis.assays, np.zeros(count)
    if analysis.is_quantal:
        assays = explained(assays, old, fitted.setup)
        # Under heterogeneity each individual counts for less, or the posterior would be too narrow.
        factor = _heterogeneity(analysis)
        constant = assays.sum(log_binomial_coefficient(assays.y, assays.totals, special.gammaln)) / factor
        assays = assays.replace(y=assays.y / assays.spread(factor), total=assays.totals / assays.spread(factor))
    moves = np.column_stack([np.broadcast_to(it.moves, count) & (it.name not in settings.fixed) for it in entries])
    shape, held = fitted.shape(old), dict(zip(old.coordinates, fitted.point.T))
    held = {"location": constant, "log_sd": constant, **held, "log_slope": np.log(abs(shape.slope))}
    held_point = np.nan_to_num(np.column_stack([held[name] for name in curve.coordinates]))
    data = _Data(assays.points(), curve.anchored(fitted.sign), space, moves, held_point, constant)
    return model, Posed(data, priors_of(space, [it[2] for it in parameters], False)), entries  # type: ignore[arg-type]


def _quantities(
    analysis: Analysis, model: _Model, entries: list[_Entry], points: np.ndarray, sign: np.ndarray
) -> dict[str, Any]:
    """By name, from the curves' (curves, draws, coordinates)."""
    curve, sign = model.objective.curve, sign[:, None]
    columns = list(np.moveaxis(points, 2, 0))
    found = {it.name: np.exp(u) if scale == LOG else u for it, u, scale in zip(entries, columns, curve.scales())}
    found[entries[1].name] = found[entries[1].name] * sign * model.unit
    shape = curve.shape(columns, curve.anchored(sign))
    for percent in analysis.settings.ed:
        found.setdefault(effect_name(percent), analysis.as_dose(reaching(curve, shape, sign, percent / 100)))
    hidden = {*analysis.settings.fixed, *(it.name for it in entries if not np.any(it.moves))}
    return {name: values for name, values in found.items() if name not in hidden}


def sample_curves(analysis: Analysis, priors: Mapping[str, Prior], sampling: Sampling) -> Posterior:
    if analysis.experiment.kind == "proportions":
        raise InputError("proportions without totals have no likelihood to sample; give the totals")
    analysis, settings = analysis.take(np.flatnonzero(has_fit(analysis.fitted.finding))), analysis.settings
    model, posed, entries = _posed(analysis, priors)
    shared, count = tuple(posed.priors.space.shared[0].tolist()), len(analysis.ids)
    layout, density = Layout(shared, count if any(shared) else 1), _Density(model)  # type: ignore[arg-type]
    check_size(sampling, count // layout.subjects, layout.size)
    driver, optimiser = Driver(settings.cores, settings.progress), LevenbergMarquardt(tolerance=1e-5)
    finder = Finder(driver, MinusLogPosterior(density, True), optimiser, layout.joint, layout.subjects, False)
    nowhere = np.zeros(posed.priors.space.start.shape, bool)
    best, start = find_modes(finder, search_of(posed, nowhere), layout, 1, nowhere[0])
    if sampling.sampler == "smc":
        start = start._replace(prior=wide_frame(finder, layout, best.point, posed.priors))
    batch = Batch(
        Target(density, layout),
        posed,
        seeds_for(sampling.seed, [""] if layout.joint else list(analysis.ids)),
        settings.cores,
    )
    names: list[str] = []
    data: Any = posed.problem

    def watch(positions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        rows, size = finder.rows(groups), positions.shape[:3]
        x = np.moveaxis(layout.spread(positions), 3, 1).reshape(len(rows), -1, len(shared))
        own = jax.tree.map(lambda it: it[rows, None], (posed.priors, data._replace(points=None)))
        with np.errstate(all="ignore"):
            found = _quantities(
                analysis, model, entries, model.point(own[0].natural(x), own[1])[0], analysis.fitted.sign[rows]
            )
        names[:] = found
        values = np.stack(list(found.values()), axis=-1).reshape(len(groups), layout.subjects, *size[1:], -1)
        return np.moveaxis(values, 1, 3).reshape(*size, -1)

    found = draw(batch, start, finder.by_group(best.status).max(axis=1).astype(np.int32), sampling, watch, driver)
    tempered = (
        "the counts scatter more than binomial ones, so the log-likelihood is divided by the heterogeneity factor"
    )
    notices = [tempered] if (_heterogeneity(analysis) > 1).any() else []
    described = {"ids": analysis.ids, "status": found.status.repeat(layout.subjects), "notices": notices}
    described["unit"] = "curve"
    return posterior_of(
        found, layout, sampling, Entries(tuple((name, ()) for name in names)), way="closed form", **described
    )
