"""Matching a model with a data set: what to compile."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..data.dataset import Data, Layout
from ..errors import DataError, InputError
from ..model.parameter import Parts, Skeleton
from ..tracing import Graph, dependence, is_affine, trace
from .choice import TIME, VARYING, choose_ways
from .covariates import Use, present
from .explore import explore, target_of
from .program import Program
from .settings import Solver


def plan(parts: Parts, data: Data, solver: Solver | None, can_retry: bool) -> list[Program]:
    """The program to run, then those to try in turn on subjects that run out of steps."""
    if not isinstance(data, Data):
        raise InputError(f"data must come from read_data or study, not be a {type(data).__name__}")
    if not isinstance(solver, Solver | None):
        raise InputError(f"solver must be a Solver, such as Solver(rtol=1e-8), not {solver!r}")
    if data.time.ndim != 2:
        raise DataError("stacked data sets need jax.vmap over their first axis")
    parts.check_subjects(len(data))
    columns = {column.name.lower(): column.name for column in data.layout.columns}
    for name in parts.names:
        if clash := columns.get(name.lower()):
            raise DataError(
                f"{name} is both a parameter and a column of {data.layout.source}; "
                f'drop the parameter to use the column, or set ignore = ["{clash}"]'
            )
    kinds = (float if value.dtype.kind == "f" else value.dtype for value in parts.values)
    shapes = tuple(jax.ShapeDtypeStruct(parts.shape(i), kind) for i, kind in enumerate(kinds))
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
    states, outputs, uses, dosing, lags = explore(skeleton, names, shapes, layout)
    targets = tuple(target_of(label, states, layout) for label in layout.compartments)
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
    marks = [{"constant": (), "linear": (TIME, VARYING)}.get(use.rule, (VARYING,)) for use in uses]
    reads = dependence(graph, [(TIME,), *((i,) for i in range(size)), *marks, *[()] * len(shapes)])
    field = graph.computing(graph.outputs[:size])
    infused = {i for i in targets if infuses or "release" in dosing.get(states[i], ())}
    ways = choose_ways(solver, field, reads[:size], infused, weights=sum(shape.size for shape in shapes if shape.ndim))
    program = functools.partial(
        Program,
        skeleton=skeleton,
        states=states,
        outputs=outputs,
        constants=tuple(name for name, read in zip(outputs, reads[size:]) if not read),
        reads=tuple(read - {TIME, VARYING} for read in reads[size:]),
        uses=uses,
        targets=targets,
        has_resets=layout.has_resets,
        linear=is_affine(field, graph.inputs[1 : 1 + size]),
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
