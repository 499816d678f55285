"""Checking what a user asks for, and putting the `Population` together."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import is_traced
from ..batch.task import Common
from ..data.dataset import Data
from ..errors import InputError, ModelError, listed, suggest
from ..individual import problem as individual
from ..model.base import Model
from ..model.parameter import Parameter, Parts, take_apart
from ..objective.continuous import Gaussian
from ..objective.likelihood import Likelihood, Problem
from ..objective.observation import Measured, Observation
from ..objective.space import LINEAR, LOG, Space, space_of
from ..solve.program import Subject
from .occasions import numbered, with_occasions
from .problem import Population
from .settings import Settings
from .variability import Block, Cells, Effect, blocks_of

MAX_COORDINATES = 200
_FLOOR = 3e-4  # of an SD on the log scale: its variance no longer matters, but its gradient can still lift it
_SDS = ("additive(", "proportional(", "lognormal(")


class _Coordinates(Space):
    """A subject's. The population supplies the prior, and the bounds hold for typical values alone."""

    def penalty(self, u: Array, counted: Any) -> Any:
        return 0.0, 0.0, 0.0


@dataclasses.dataclass(frozen=True)
class _WithoutInteraction(Likelihood):
    """The error's size follows the typical subject. The values end with its twin of each that `varies`."""

    varies: tuple[int, ...] = ()

    def predict(self, values: Sequence[Any], subject: Subject) -> tuple[list[Array], Array]:
        own, twins = values[: -len(self.varies)], dict(zip(self.varies, values[-len(self.varies) :]))
        predictions, status = super().predict(own, subject)
        typical, other = super().predict([twins.get(i, value) for i, value in enumerate(own)], subject)
        return [*predictions, *typical], jnp.maximum(status, other)

    def laws(self, values: Sequence[Any], predictions: Sequence[Array], measured: Sequence[Measured]) -> list[Any]:
        laws = []
        for model, own, typical, data in zip(self.models(values), predictions, predictions[len(measured) :], measured):
            centred, scaled = (model.law(jnp.where(jnp.isnan(data.value), 0.5, it)) for it in (own, typical))
            law = model.given_earlier((centred[0], *scaled[1:]), data)
            laws.append(tuple(jnp.broadcast_to(part, data.value.shape) for part in law))
        return laws


def _labels(parts: Parts, i: int) -> list[str]:
    return [parts.names[i] + (str(list(index)) if index else "") for index in np.ndindex(parts.shape(i))]


def _one_row(parameters: Sequence[tuple[str, Any, Parameter]]) -> Space:
    return jax.tree.map(lambda it: it[0], space_of(parameters, 1, pooled=False))


def _block_parameters(block: Block, settings: Settings, is_linear: np.ndarray) -> list[tuple[str, Any, Parameter]]:
    """The diagonal moves on the log scale, down to a floor."""
    entries = []
    for label, i, j in zip(block.labels(), *np.tril_indices(len(block.names))):
        value, prior = float(block.factor[i, j]), (settings.priors or {}).get(label)
        if prior is not None and (len(block.names) > 1 or block.units[0] != 1):
            raise ModelError(f"{label} can have a prior only outside a correlated block, and on a log or logit scale")
        size = np.linalg.norm(block.factor[i]) if is_linear[block.entries[0, i]] else 1.0
        lower = min(_FLOOR * size, value) if i == j else -np.inf
        entries.append((label, np.asarray(value if i == j else 0.0), Parameter(value, lower=lower, prior=prior)))
    return entries


def check_names(blocks: list[Block], typical: list[str], fixed: Sequence[str], priors: Any) -> None:
    omegas = [label for block in blocks for label in block.labels() if label.startswith("omega")]
    for name in fixed:
        if name not in omegas:
            hint = "; fix a typical value where it is given" if name in typical else suggest(name, omegas)
            raise InputError(f'fixed: there is no omega "{name}"{hint}')
    for name in priors or {}:
        if name not in (known := (*typical, *omegas)):
            raise InputError(f'priors: there is no typical value or omega "{name}"{suggest(name, known)}')


def _moving(parts: Parts, settings: Settings) -> tuple[list[int], list[int]]:
    """The positions of the parameters that have a typical value in θ, and of the occasions' effects."""
    for name, setting in zip(parts.names, parts.settings):
        if setting.per_subject and (not setting.fixed or setting.omega is not None):
            raise ModelError(
                f"parameter {name} has a value per subject; a population fit needs one typical value to start from, "
                "or these fixed and without an omega"
            )
    effects = [i for i, name in enumerate(parts.names) if settings.omega_occasion and name.startswith("kappa(")]
    return [i for i, it in enumerate(parts.settings) if not it.fixed or it.omega is not None], effects


def _blocks(parts: Parts, owners: np.ndarray, coordinates: Space, settings: Settings) -> list[Block]:
    between_subjects = {}
    for i in dict.fromkeys(owners):
        if parts.settings[i].omega is not None:
            sds = np.broadcast_to(parts.settings[i].omega, parts.shape(i)).ravel()
            for label, sd, k in zip(_labels(parts, i), sds, np.flatnonzero(owners == i).tolist()):
                between_subjects[label] = Effect(sd, coordinates.unit[k] if coordinates.scale[k] == LINEAR else 1, [k])
    between_occasions = {
        name: Effect(sd, 1.0, [k for k, i in enumerate(owners) if parts.names[i].startswith(f"kappa({name}, ")])
        for name, sd in (settings.omega_occasion or {}).items()
    }
    if not between_subjects and not between_occasions:
        raise ModelError(
            "no parameter has an omega, so nothing varies between subjects; give some one to start from, "
            'such as omega = 0.3, or use the method "pooled"'
        )
    return [
        *blocks_of(between_subjects, settings.correlated, settings.fixed, by_occasion=False),
        *blocks_of(between_occasions, settings.correlated_occasion, settings.fixed, by_occasion=True),
    ]


def _twinned(parts: Parts, varies: list[int], observe: Mapping[str, Observation], settings: Settings) -> list[int]:
    """Without interaction, what `varies` has a twin that stays typical. It matters if an SD follows the curve."""
    if settings.interacts:
        return []
    if errors := [parts.names[i] for i in varies if i >= len(parts.skeleton.places)]:
        raise ModelError(f'an omega on {listed(errors)} needs a method with interaction, such as "focei"')
    return varies if any(getattr(it, "proportional", None) is not None for it in observe.values()) else []


def _described(parts: Parts, i: int, settings: Settings) -> tuple[str, Any, Parameter]:
    """An omega decides the scale of what varies. An infinite one does so without being a prior."""
    name, setting = parts.names[i], parts.settings[i]
    varies = setting.omega is not None or name in (settings.omega_occasion or {})
    return name, parts.values[i], dataclasses.replace(setting, omega=np.inf if varies else None)


def _coordinates(parts: Parts, moving: list[int], settings: Settings) -> Space:
    if (size := sum(math.prod(parts.shape(i)) for i in moving)) > MAX_COORDINATES:
        raise ModelError(f"a population fit can have {MAX_COORDINATES} parameters and effects, not {size:,}")
    once = list(dict.fromkeys(moving))
    space, owners = _one_row([_described(parts, i, settings) for i in once]), _owners(parts, once)
    order = np.concatenate([np.flatnonzero(owners == i) for i in moving])
    space = jax.tree.map(lambda it: it[order], space._replace(d=None, df=None, mixing=None))
    return _Coordinates(*space)._replace(lower=np.full(size, -np.inf), upper=np.full(size, np.inf))


def _owners(parts: Parts, positions: list[int]) -> np.ndarray:
    return np.repeat(np.array(positions, int), [math.prod(parts.shape(i)) for i in positions])


def _space(typical: list[Any], blocks: list[Block], settings: Settings, coordinates: Space) -> Space:
    """θ's."""
    names = [name for name, value, _ in typical for _ in range(np.size(value))]
    fixed = [setting.fixed for _, value, setting in typical for _ in range(np.size(value))]
    is_linear = coordinates.scale == LINEAR
    space = _one_row([*typical, *(it for block in blocks for it in _block_parameters(block, settings, is_linear))])
    if (changed := np.flatnonzero(space.scale[: len(names)] != coordinates.scale[: len(names)])).size:
        raise ModelError(
            f"the prior of {(name := names[changed[0]])} has another range than {name} itself; give it the same bounds"
        )
    cells = np.concatenate([block.factor[np.tril_indices(len(block.names))] for block in blocks])
    start = np.where(space.scale == LINEAR, np.r_[space.start[: len(names)], cells], space.start)
    held = np.r_[fixed, [block.fixed for block in blocks for _ in block.labels()]].astype(bool)
    return space._replace(start=start, held=held, shared=~held)


def _likelihood(given: Likelihood, estimated: tuple[int, ...], varies: tuple[int, ...]) -> Likelihood:
    fields = vars(dataclasses.replace(given.forward(), estimated=estimated))
    return _WithoutInteraction(**fields, varies=varies) if varies else Likelihood(**fields)


def assemble(model: Model, data: Data, observe: Mapping[str, Observation], settings: Settings) -> Population:
    if not isinstance(data, Data):
        raise InputError(f"data must come from read_data or study, not be a {type(data).__name__}")
    if is_traced((model, data, list(observe.values()))):
        raise InputError("a population fit cannot run under jit, vmap or grad; pk.fit and pk.objective can")
    solved, occasions = model, np.ones(len(data), int)
    if settings.omega_occasion:
        data, occasions = numbered(data, settings.occasion)
        solved = with_occasions(model, occasions.max(), list(settings.omega_occasion))
    _moving(take_apart(model), settings)  # before `individual.assemble` speaks of a pooled fit
    options = individual.Settings("pooled", solver=settings.solver, cores=settings.cores, progress=settings.progress)
    study = individual.assemble(solved, data, observe, options)
    parts, (typical, effects) = study.parts, _moving(study.parts, settings)
    if settings.method == "fo" and not (
        all(isinstance(it, Gaussian) for it in observe.values()) and not np.any(study.measured[0].censoring)
    ):
        raise ModelError('the method "fo" needs normal or log-normal errors, and no censored values; use "laplace"')
    varies = _twinned(parts, [i for i in typical if parts.settings[i].omega is not None] + effects, observe, settings)
    twins = [i for i in varies if not parts.settings[i].fixed]

    coordinates = _coordinates(parts, [*typical, *effects, *twins], settings)
    owners, of_typical = _owners(parts, [*typical, *effects]), _owners(parts, typical)
    spread = np.eye(len(of_typical), len(coordinates.scale))
    spread[np.flatnonzero(np.isin(of_typical, twins)), np.arange(len(owners), spread.shape[1])] = 1
    cells, priors = Cells.of(blocks := _blocks(parts, owners, coordinates, settings)), settings.priors or {}
    check_names(blocks, [parts.names[i] for i in typical], settings.fixed, priors)
    parameters = [
        (name, value, dataclasses.replace(setting, prior=priors.get(name, setting.prior)))
        for name, value, setting in (_described(parts, i, settings) for i in typical)
    ]
    is_sd = np.array([i >= len(parts.skeleton.places) and parts.names[i].startswith(_SDS) for i in owners])
    values = [*study.problem.values, *(study.problem.values[i] for i in varies)]
    estimated = (*typical, *effects, *(len(parts.names) + varies.index(i) for i in twins))
    return Population(
        settings=settings,
        model=model,
        solved=solved,
        observe=observe,
        data=data,
        occasions=occasions,
        study=study,
        likelihoods=[_likelihood(it, estimated, tuple(varies)) for it in study.likelihoods],
        problem=Problem._make([*study.problem[:2], values, Common(coordinates), None]),
        coordinates=coordinates,
        owners=owners,
        spread=spread,
        blocks=blocks,
        cells=cells,
        space=_space(parameters, blocks, settings, coordinates),
        labels=[*(it for i in typical for it in _labels(parts, i)), *(it for block in blocks for it in block.labels())],
        parameters=parameters,
        sds=np.setdiff1d(np.flatnonzero(is_sd & (coordinates.scale[: len(owners)] == LOG)), cells.rows),
    )
