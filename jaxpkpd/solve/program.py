"""Matching a model with a data set: what to compile, and which way to advance."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from ..data.dataset import Data, Doses, Layout
from ..data.table import Text
from ..errors import DataError, InputError, ModelError, listed, suggest
from ..model.base import Covariates, Dosing, Model
from ..model.parameter import Parts, Skeleton
from ..tracing import Graph, dependence, has_offset, is_affine, is_elementwise, trace
from .covariates import Use, present, resolve
from .exact import Exact
from .fused import Fused, Stiff
from .general import Diffrax
from .settings import Solver
from .way import Way

MAX_STATES = 500
_MOST_EXACT, _MOST_FUSED, _MOST_STIFF = 10, 40, 16  # states; beyond these, compiling scalar code takes too long
_MANY_WEIGHTS = 32  # numbers in array parameters; beyond this, reverse mode takes over
_TIME, _VARYING = "time", "varying"


class Subject(NamedTuple):
    """The arrays of one subject that a solve reads."""

    start: Any
    time: Any
    kind: Any
    doses: Doses | None
    columns: dict[str, Any]
    baseline_factor: Any = None  # on the initial values of `Program.assumed`


@dataclasses.dataclass(frozen=True)
class Program:
    """All that decides the compiled code of a solve, and nothing else."""

    skeleton: Skeleton
    states: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: tuple[str, ...]  # the outputs that do not change with time
    reads: tuple[frozenset[int], ...]  # for each output, the states that it is computed from
    uses: tuple[Use, ...]
    targets: tuple[int, ...]  # the state that each compartment label stands for
    has_resets: bool
    linear: bool
    smooth_in_time: bool  # whether the rates depend on t other than piecewise linearly
    lags: frozenset[int]  # the parameters that are a lag as they stand
    inert: frozenset[int]  # states that only accumulate, such as an AUC
    assumed: frozenset[int]  # states that start away from 0, but have no parameter of their own for it
    atol: float
    way: Way

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.states, *self.outputs)


def plan(parts: Parts, data: Data, solver: Solver | None, can_retry: bool) -> list[Program]:
    """The program to run, then those to try in turn on subjects that run out of steps."""
    if not isinstance(data, Data):
        raise InputError(f"data must come from read_data or study, not be a {type(data).__name__}")
    if not isinstance(solver, Solver | None):
        raise InputError(f"solver must be a Solver, such as Solver(rtol=1e-8), not {solver!r}")
    if data.time.ndim != 2:
        raise DataError("stacked data sets need jax.vmap over their first axis")
    for name, value, setting in zip(parts.names, parts.values, parts.settings):
        if setting.per_subject and len(value) != len(data):
            raise ModelError(f"parameter {name} has {len(value)} values, but the data have {len(data)} subjects")
        if clash := [column.name for column in data.layout.columns if column.name.lower() == name.lower()]:
            raise DataError(
                f"{name} is both a parameter and a column of {data.layout.source}; "
                f'drop the parameter to use the column, or set ignore = ["{clash[0]}"]'
            )
    shapes = tuple(
        jax.ShapeDtypeStruct(value.shape[setting.per_subject :], float if value.dtype.kind == "f" else value.dtype)
        for value, setting in zip(parts.values, parts.settings)
    )
    doses = data.doses
    infuses = doses is not None and any(column is not None for column in (doses.rate, doses.duration, doses.modelled))
    with jax.enable_x64(True):
        programs = _plan(parts.skeleton, tuple(parts.names), shapes, data.layout, infuses, solver or Solver())
    if can_retry or len(programs) == 1:
        return list(programs)
    patient = dataclasses.replace(programs[0].way, max_steps=(n := programs[-1].way.max_steps), steps_per_event=n)
    return [dataclasses.replace(programs[0], way=patient)]


@functools.lru_cache(maxsize=256)
def _plan(
    skeleton: Skeleton, names: tuple[str, ...], shapes: tuple[Any, ...], layout: Layout, infuses: bool, solver: Solver
) -> tuple[Program, ...]:
    states, outputs, uses, dosing, lags = _explore(skeleton, names, shapes, layout)
    targets = tuple(_target(label, states, layout) for label in layout.compartments)
    for used, setting, code in zip(layout.has_modelled, ("rate", "duration"), (-1, -2)):
        if used and not any(setting in dosing.get(states[i], ()) for i in targets):
            raise DataError(f"{layout.source}: RATE {code} needs the model to give that compartment's {setting}")

    def equations(t: Any, y: list[Any], columns: list[Any], values: list[Any]) -> list[Any]:
        model, state, covariates = skeleton.build(values), dict(zip(states, y)), present(dict(zip(uses, columns)))
        rates, results = model.rates(t, state, covariates), model.outputs(t, state, covariates)
        return [
            jnp.asarray(x, float) for x in (*(rates[name] for name in states), *(results[name] for name in outputs))
        ]

    zero, size = np.float64(0), len(states)
    graph, _ = trace(equations, zero, [zero] * size, [zero] * len(uses), list(shapes))
    marks = [{"constant": (), "linear": (_TIME, _VARYING)}.get(use.rule, (_VARYING,)) for use in uses]
    reads = dependence(graph, [(_TIME,), *((i,) for i in range(size)), *marks, *[()] * len(shapes)])
    field, driven_by = graph.computing(graph.outputs[:size]), frozenset().union(*reads[:size])
    linear = is_affine(field, graph.inputs[1 : 1 + size])

    infused = (i for i in targets if infuses or "release" in dosing.get(states[i], ()))
    fed = {*infused, *(i for i, has in enumerate(has_offset(field, graph.inputs[1 : 1 + size])) if has)}
    budget = solver.rtol, int(solver.max_steps), int(solver.max_steps)
    exact = Exact(*budget, tuple(sorted(fed)), _VARYING not in driven_by) if linear and _TIME not in driven_by else None
    weights = sum(shape.size for shape in shapes if shape.ndim)
    ways = _ways(solver, exact, _chains(field, reads[:size]), size, is_elementwise(field), weights > _MANY_WEIGHTS)
    program = functools.partial(
        Program,
        skeleton=skeleton,
        states=states,
        outputs=outputs,
        constants=tuple(name for name, read in zip(outputs, reads[size:]) if not read),
        reads=tuple(read - {_TIME, _VARYING} for read in reads[size:]),
        uses=uses,
        targets=targets,
        has_resets=layout.has_resets,
        linear=linear,
        smooth_in_time=not is_affine(field, graph.inputs[:1], piecewise=True),
        lags=lags,
        inert=_inert(reads[:size]),
        assumed=_assumed(skeleton, states, uses, shapes, graph),
        atol=solver.atol,
    )
    return tuple(program(way=way) for way in ways)


def _assumed(
    skeleton: Skeleton, states: Sequence[str], uses: Sequence[Use], shapes: Any, equations: Graph
) -> frozenset[int]:
    def initial(columns: list[Any], values: list[Any]) -> list[Any]:
        found = skeleton.build(values).initial(present(dict(zip(uses, columns))))
        return [found[name] for name in states]

    graph, _ = trace(initial, [np.float64(0)] * len(uses), list(shapes))
    parameters = [{i} for i in range(len(shapes))]
    elsewhere = frozenset().union(*dependence(equations, [*[()] * (len(equations.inputs) - len(shapes)), *parameters]))
    reads = dependence(graph, [*[()] * len(uses), *parameters])
    is_zero = [node in graph.constants and graph.constants[node] == 0 for node in graph.outputs]
    return frozenset(i for i in range(len(states)) if not is_zero[i] and reads[i] <= elsewhere)


def _inert(reads: Sequence[frozenset[Any]]) -> frozenset[int]:
    """The states that no rate depends on, but those of other such states."""
    active = set(range(len(reads)))
    while unread := active.difference(*(reads[i] for i in active)):
        active -= unread
    return frozenset(range(len(reads))) - active


def _chains(field: Graph, reads: Sequence[frozenset[Any]]) -> tuple[frozenset[int], frozenset[int]]:
    """`Fused.fading`, the states of linear chains with constant rates, and `Fused.upstream`, those read linearly."""
    states = field.inputs[1 : 1 + len(reads)]
    linear = [i for i, read in enumerate(reads) if i in read and is_affine(field.computing([field.outputs[i]]), states)]
    found: set[int] = set()
    while more := {i for i in linear if i not in found and reads[i] <= found | {i}}:
        found |= more
    return frozenset(found), frozenset(i for i in found if is_affine(field, [states[i]]))


def _ways(
    solver: Solver, exact: Exact | None, chains: Any, states: int, elementwise: bool, many_weights: bool
) -> list[Way]:
    rtol, steps = solver.rtol, int(solver.max_steps)
    adjoint = solver.adjoint or (diffrax.RecursiveCheckpointAdjoint() if many_weights else None)
    explicit = Diffrax(rtol, steps, steps, solver.method or diffrax.Tsit5(), adjoint)
    implicit = Diffrax(rtol, steps, steps, diffrax.Kvaerno5(), adjoint)
    if solver.way == "exact" and exact is None:
        raise ModelError("the exact way needs rates that are linear in the states, and constant between records")
    named = {"exact": exact, "fused": Fused(rtol, steps, steps, *chains), "stiff": Stiff(rtol, steps, steps)}
    if chosen := named.get(solver.way):
        return [chosen]
    if solver.method:
        return [explicit]
    if solver.way == "diffrax" or adjoint:
        return [explicit, implicit]
    if exact and states <= _MOST_EXACT:
        return [exact]
    # An explicit stepper that needs this many steps is almost always held back by stability, not accuracy.
    effort = max(1.0, (1e-6 / rtol) ** 0.2)
    brief: dict[str, Any] = {"max_steps": min(steps, int(1000 * effort)), "steps_per_event": int(30 * effort)}
    if not elementwise or states > _MOST_FUSED:
        return [dataclasses.replace(explicit, **brief), implicit]
    return [
        Fused(rtol, brief["max_steps"], brief["steps_per_event"], *chains),
        *([Stiff(rtol, steps, steps)] if states <= _MOST_STIFF else []),
        implicit,
    ]


def _explore(
    skeleton: Skeleton, names: Sequence[str], shapes: Sequence[Any], layout: Layout
) -> tuple[tuple[str, ...], tuple[str, ...], tuple[Use, ...], dict[str, set[str]], frozenset[int]]:
    """Call each of the model's methods once, to check them and to learn its states, outputs, columns and dosing."""
    uses: dict[Use, None] = {}
    states: list[str] = []
    outputs: list[str] = []
    dosing: dict[str, set[str]] = {}
    lags: set[int] = set()

    def look_up(name: str, rule: str | None) -> Any:
        use, column = resolve(name, rule, layout, [*names, *states])
        uses[use] = None
        return jnp.zeros(()) if use.labels is None else Text(jnp.zeros(()), use.labels, name, column.why_not_numbers)

    def call_all(values: Sequence[Any]) -> None:
        model, covariates, t = skeleton.build(values), Covariates(look_up), jnp.zeros(())
        if not isinstance(model, Model):
            raise ModelError(
                f"the model must come from from_equations or derive from Model, not be a {type(model).__name__}"
            )
        states.extend(_scalars("initial", model.initial(covariates)))
        if len(states) > MAX_STATES:
            raise ModelError(f"the model has {len(states)} states; the limit is {MAX_STATES}")
        state = dict.fromkeys(states, t)
        if unmatched := set(_scalars("rates", model.rates(t, state, covariates))) ^ set(states):
            raise ModelError(
                f"initial and rates must name the same states, but only one has {listed(sorted(unmatched))}"
            )
        outputs.extend(_scalars("outputs", model.outputs(t, state, covariates)))
        if both := set(outputs) & set(states):
            raise ModelError(f"{listed(sorted(both))} is both a state and an output; states are reported anyway")
        for name, given in model.dosing(t, covariates).items():
            if name not in states or not isinstance(given, Dosing):
                raise ModelError(f'dosing must give a Dosing for a state, but has "{name}"{suggest(name, states)}')
            dosing[name] = set(
                _scalars("dosing", {key: value for key, value in vars(given).items() if value is not None})
            )
            lags.update(i for i, value in enumerate(values) if value is given.lag)
        model.breakpoints(covariates)

    jax.eval_shape(call_all, list(shapes))
    return tuple(states), tuple(outputs), tuple(uses), dosing, frozenset(lags)


def _scalars(method: str, result: Any) -> list[str]:
    if not hasattr(result, "items"):
        raise ModelError(f"{method} must return a dict from names to scalars, not a {type(result).__name__}")
    for name, value in result.items():
        if jnp.shape(+value if isinstance(value, Text) else value):
            raise ModelError(
                f'{method} must give a scalar for "{name}", not shape {jnp.shape(value)}; '
                "a model is written for one subject, and per_subject(values) gives each its own value"
            )
    return list(result)


def _target(label: str, states: tuple[str, ...], layout: Layout) -> int:
    numbered = {str(i + 1): i for i in range(len(states))} | {name.lower(): i for i, name in enumerate(states)}
    if label in states or label.lower() in numbered:
        return states.index(label) if label in states else numbered[label.lower()]
    choices = listed((f"{i + 1} ({name})" for i, name in enumerate(states)), 20) or "none"
    raise DataError(
        f'{layout.source}, column CMT: a dose goes into "{label}", but the model\'s compartments are {choices}'
    )
