"""Which way to advance, and which to try next on subjects that run out of steps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import diffrax

from ..errors import ModelError
from ..tracing import Graph, has_offset, is_affine, is_elementwise
from ..tracing.structure import degrees
from .exact import Exact
from .fused import Fused, Stiff
from .general import Diffrax
from .settings import Solver
from .way import Way

_MOST_EXACT, _MOST_FUSED, _MOST_STIFF = 10, 40, 16  # states; beyond these, compiling scalar code takes too long
_MOST_OPERATIONS = 500  # on the states; a fused step has six copies of each, and compile time outgrows their number
_MANY_WEIGHTS = 32  # numbers in array parameters; beyond this, reverse mode takes over
TIME, VARYING = "time", "varying"  # what a rate can depend on, beside the states by their numbers


def choose_ways(
    solver: Solver, field: Graph, reads: Sequence[frozenset[Any]], infused: set[int], weights: int
) -> list[Way]:
    """`field` takes the time, then the states. `reads` says what each rate depends on."""
    size, rtol, steps = len(reads), solver.rtol, int(solver.max_steps)
    states, driven_by = field.inputs[1 : 1 + size], frozenset().union(*reads)
    exact = None
    if is_affine(field, states) and TIME not in driven_by:
        fed = infused | {i for i, has in enumerate(has_offset(field, states)) if has}
        exact = Exact(rtol, steps, steps, tuple(sorted(fed)), constant=VARYING not in driven_by)
    elif solver.way == "exact":
        raise ModelError("the exact way needs rates that are linear in the states, and constant between records")

    def fused() -> Fused:  # on demand, since it takes a pass over the equations for each state
        return Fused(rtol, steps, steps, *_chains(field, reads))

    stiff = Stiff(rtol, steps, steps)
    if named := fused() if solver.way == "fused" else {"exact": exact, "stiff": stiff}.get(solver.way):
        return [named]

    adjoint = solver.adjoint or (diffrax.RecursiveCheckpointAdjoint() if weights > _MANY_WEIGHTS else None)
    explicit = Diffrax(rtol, steps, steps, solver.method or diffrax.Tsit5(), adjoint)
    implicit = dataclasses.replace(explicit, method=diffrax.Kvaerno5())
    if solver.method:
        return [explicit]
    if solver.way == "diffrax" or adjoint:
        return [explicit, implicit]
    if exact and size <= _MOST_EXACT:
        return [exact]
    if not is_elementwise(field) or size > _MOST_FUSED or len(degrees(field, states)) - size > _MOST_OPERATIONS:
        return [_impatient(explicit), implicit]
    return [_impatient(fused()), *[stiff] * (size <= _MOST_STIFF), implicit]


def _impatient(way: Way) -> Way:
    """An explicit stepper that needs this many steps is almost always held back by stability, not accuracy."""
    effort = max(1.0, (1e-6 / way.rtol) ** 0.2)
    return dataclasses.replace(way, max_steps=min(way.max_steps, int(1000 * effort)), steps_per_event=int(30 * effort))


def _chains(field: Graph, reads: Sequence[frozenset[Any]]) -> tuple[frozenset[int], frozenset[int]]:
    """`Fused.fading`, the states of linear chains with constant rates, and `Fused.upstream`, those read linearly."""
    states = field.inputs[1 : 1 + len(reads)]
    linear = [i for i, read in enumerate(reads) if i in read and is_affine(field.computing([field.outputs[i]]), states)]
    found: set[int] = set()
    while more := {i for i in linear if i not in found and reads[i] - found <= {i}}:
        found |= more
    return frozenset(found), frozenset(i for i in found if is_affine(field, [states[i]]))
