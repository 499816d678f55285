"""A model, its inputs and a study, put together as one problem for every subject."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..batch.task import Padded, is_marker
from ..data.dataset import Data
from ..errors import DataError, InputError, ModelError, suggest
from ..individual.problem import Settings, Study, assemble
from ..individual.setup import subject_arguments
from ..mcmc.frame import Layout
from ..model.base import Model
from ..model.parameter import take_apart
from ..objective.matching import check_observe
from ..objective.observation import Observation
from ..posterior.density import MOST_ENTRIES, pose
from ..solve.collocation import Collocation
from ..solve.planning import plan
from ..solve.stepwise import Stepwise
from .driven import CLOCK, WithInputs, level_name, node_names
from .objective import InputObjective, Limits, Setup
from .settings import Input
from .windows import Piece, clock_of, curve_of, design_of, pieces_of, with_breakpoints

# Of the default prior of a positive parameter. It is narrower than in `sample`, because a flexible input can make up
# for almost any value: an SD near 0, or a volume so small that the input is the data's own shape.
LOG_SD = 1.0
_MOST_BYTES = 2**32  # of all curves' designs


class InputProblem(NamedTuple):
    study: Study  # of the model with its inputs, on the data with their breakpoints
    data: Data  # those
    pieces: list[Piece]
    objectives: list[InputObjective]  # to try in turn; they differ in the way to advance
    setup: Setup  # as the driver's arguments
    start: np.ndarray  # (subjects, entries)
    shared: np.ndarray  # (entries,), as are the next two
    is_sd: np.ndarray
    is_weight: np.ndarray

    @property
    def objective(self) -> InputObjective:
        return self.objectives[0]

    def layout(self) -> Layout:
        return Layout(tuple(self.shared.tolist()), len(self.start) if self.shared.any() else 1)

    def levels(self) -> list[np.ndarray]:
        return [curve.level for curve in self.setup.curves]

    def by_collocation(self) -> "InputProblem":
        last = self.objectives[-1]
        way = last.solve.program.way
        program = dataclasses.replace(last.solve.program, way=Collocation(way.rtol, way.max_steps, way.max_steps))
        model = dataclasses.replace(last.model, program=program)
        solve = dataclasses.replace(last.solve, program=program)
        return self._replace(objectives=[dataclasses.replace(last, model=model, solve=solve)])

    def on(self, data: Data, setup: Setup, subjects: np.ndarray) -> Setup:
        """The `setup` of these subjects, moved to the records of `data`, which include the breakpoints."""
        problem = setup.posed.problem._replace(
            subject=_rigid(subject_arguments(self.objective.solve.program, data)), measured=[]
        )
        designs = (design_of(piece, data, subjects) for piece in self.pieces)
        curves = [curve._replace(design=design, on=on) for curve, (design, on) in zip(setup.curves, designs)]
        return Setup(setup.posed._replace(problem=problem), curves, clock_of(data), setup.amount)


def _rigid(arguments: Any) -> Any:
    """The driver may not change the padding of the records, since a curve's arrays run along them too."""
    return jax.tree.map(lambda it: it.value if isinstance(it, Padded) else it, arguments, is_leaf=is_marker)


def _check(model: Model, data: Data, inputs: Mapping[str, Input]) -> None:
    if not isinstance(model, Model) or not isinstance(data, Data):
        plan(take_apart(model), data, None, False)  # for its message
    if taken := inputs.keys() & set(take_apart(model).names):
        raise ModelError(f"{min(taken)} is both an input and a parameter; drop the parameter")
    if equations := getattr(model, "equations", None):
        free = equations.reads() - equations.by_kind["definition"].keys() - equations.by_kind["d/dt"].keys()
        if unused := {name for name, it in inputs.items() if it.compartment is None} - free:
            raise ModelError(f"the input {min(unused)} is no unknown name of the equations{suggest(min(unused), free)}")
    if data.doses is not None and data.doses.steady is not None:
        raise DataError(f"{data.layout.source}: a steady state cannot be combined with an unknown input")


def pose_inputs(
    model: Model,
    data: Data,
    observe: Mapping[str, Observation],
    inputs: Mapping[str, Input],
    bounded: Sequence[str],
    options: Settings,
) -> InputProblem:
    _check(model, data, inputs)
    check_observe(observe)
    pieces, subjects = pieces_of(data, inputs, list(observe)), np.arange(len(data))
    data, forms = with_breakpoints(data, pieces, subjects), tuple(piece.form for piece in pieces)
    size = sum(form.size for form in forms)
    if size > MOST_ENTRIES or 32 * size * data.time.size > _MOST_BYTES:
        raise InputError(f"{size:,} coefficients for each of {len(data):,} subjects are too many; take fewer at a time")
    each = list({form.name: dataclasses.replace(form, size=0) for form in forms}.values())
    study = assemble(WithInputs.of(model, each), data, observe, options)
    still = plan(take_apart(WithInputs.of(model, each, moving=False)), data, options.solver, False)[0]
    for name in bounded:
        if name not in still.names:
            raise ModelError(f'"{name}" is bounded, but is no state or output{suggest(name, still.names)}')

    place, count, objectives = study.parts.names.index, len(still.skeleton.places), []
    own = tuple(place(name) for form in each for name in node_names(form))
    given = tuple(map(place, (*CLOCK, *map(level_name, each))))
    for likelihood in study.likelihoods:
        way = likelihood.program.way.forward()
        program = dataclasses.replace(likelihood.program, way=way, smooth_in_time=still.smooth_in_time)
        solve = Stepwise(program, (*observe, *bounded), tuple(i for i in study.estimated if i < count), own, given)
        objectives.append(
            InputObjective(dataclasses.replace(likelihood, program=program), solve, forms, len(study.shared))
        )

    posed = _rigid(pose(study, LOG_SD))
    curves, starts = zip(*(curve_of(piece, data) for piece in pieces))
    no, weights = np.zeros(size, bool), np.ones(len(pieces), bool)
    problem = InputProblem(
        study,
        data,
        pieces,
        objectives,
        Setup(posed, list(curves), clock_of(data), np.ones(len(data))),
        np.column_stack([posed.priors.start(), np.zeros((len(data), len(pieces))), *starts]),
        shared=np.r_[study.shared, [piece.setting.shared_weight for piece in pieces], no],
        is_sd=np.r_[study.is_sd, ~weights, no],
        is_weight=np.r_[study.shared & False, weights, no],
    )
    return problem


def limits_of(problem: InputProblem, bounds: Mapping[str, Sequence[Any]]) -> Limits | None:
    """None if nothing is bounded."""
    ends: dict[str, list[np.ndarray]] = {}
    for piece, curve in zip(problem.pieces, problem.setup.curves):
        old = ends.get(piece.form.name, [np.full((1, 1, piece.form.nodes), it) for it in (-np.inf, np.inf)])
        own = [np.asarray(bound / curve.level)[:, None, None] for bound in piece.setting.bounds]
        if piece.form.is_log:
            own = [np.log(it, out=np.full(it.shape, -np.inf), where=it > 0) for it in own]
        ends[piece.form.name] = [np.where(curve.on[..., None], *pair) for pair in zip(own, old)]
    columns, real = list(ends.values()), (problem.data.kind > 0)[..., None]
    for name, pair in bounds.items():
        given = [none if it is None else it for it, none in zip(pair, (-np.inf, np.inf))] if np.ndim(pair) == 1 else []
        if len(given) != 2 or len(pair) != 2 or not given[0] < given[1]:
            raise InputError(f"the bounds of {name} must be (lower, upper), the lower first, not {pair!r}")
        columns.append([np.where(real, it, none) for it, none in zip(given, (-np.inf, np.inf))])
    lower, upper = (np.concatenate(it, axis=2) for it in zip(*columns))
    return Limits(lower, upper) if np.isfinite([lower, upper]).any() else None
