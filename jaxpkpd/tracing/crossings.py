"""Where a rate jumps because a state crosses a threshold, as in `cp > MIC`, and what that does to the sensitivities.

A parameter moves the time τ at which the gap g of the comparison is 0, by dτ = −dg / (dg/dt). With the rates f⁻ before
and f⁺ after, the sensitivities therefore jump by (f⁻ − f⁺) dτ. Step control makes a step across a jump very short, so
interpolation within that step finds the place.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .graph import Graph, trace
from .structure import NONE, Labels, dependence, spread
from .tangents import ONE, Tangent, combine, push

Across = Callable[[Array, list[Array], Array, list[Array]], list[Array]]  # a step's two ends -> its corrected end
_ORDERINGS = {"lt", "le", "gt", "ge"}


class Passage(NamedTuple):
    """At a point (t, y), for a crossing from the old sides of the comparisons to the new ones."""

    sides: list[Any]  # that the point is really on
    gap: Any  # of a comparison that changes
    rates: list[Any]  # on the old sides
    after: list[Any]  # y once it has crossed; only sensitivities differ


@dataclasses.dataclass(frozen=True)
class Crossings:
    """`graph` gives a flat `Passage` from the old sides, the new ones, t, y, and what the field closes over."""

    graph: Graph
    count: int  # of comparisons

    @classmethod
    def of(cls, field: Graph) -> "Crossings | None":
        """For a graph of t, y and what it closes over. None if it compares nothing that depends on y."""
        size = len(field.outputs)
        ordering = [op for op in field.ops if op.name in _ORDERINGS and not op.outputs[0].aval.shape]
        marks = [{"state"} if 0 < i <= size else NONE for i in range(len(field.inputs))]
        reads = dependence(dataclasses.replace(field, outputs=[op.outputs[0] for op in ordering]), marks)
        if not (found := [op for op, read in zip(ordering, reads) if read and op.inputs[0].is_float]):
            return None
        sides, compared = [op.outputs[0] for op in found], [node for op in found for node in op.inputs]
        rest = [op for op in field.ops if op not in found]
        forced = Graph(rest, [*sides, *field.inputs], [*compared, *field.outputs], field.constants)

        def passage(old: list[Any], new: list[Any], point: list[Any]) -> Passage:
            values, gap = forced(*old, *point), jnp.zeros(())
            for was, now, left, right in zip(old, new, values[::2], values[1::2]):
                gap = jnp.where(was != now, left - right, gap)
            return Passage(field.computing(sides)(*point), gap, values[-size:], point[1 : 1 + size])

        flags = [np.False_] * len(found)
        point = [jax.ShapeDtypeStruct(it.aval.shape, it.aval.dtype) for it in field.inputs]
        return cls(trace(passage, flags, flags, point)[0], len(found))

    def _passage(self, flat: Sequence[Any]) -> Passage:
        size = (len(flat) - self.count - 1) // 2
        return Passage(list(flat[: self.count]), flat[self.count], list(flat[-2 * size : -size]), list(flat[-size:]))

    def at(self, old: Sequence[Any], new: Sequence[Any], *point: Any) -> Passage:
        return self._passage(self.graph(*old, *new, *point))

    def spread(self, labels: Sequence[Labels]) -> list[Labels]:
        """The directions in which each state's sensitivity can jump, given those of t, y and the rest."""
        moved = self._passage(spread(self.graph, [*[NONE] * 2 * self.count, *labels]))
        switched = self._passage(dependence(self.graph, [*[{"side"}] * 2 * self.count, *[NONE] * len(labels)]))
        return [own | (moved.gap if rate else NONE) for own, rate in zip(moved.after, switched.rates)]

    def pushed(
        self, old: list[Any], new: list[Any], point: list[Any], tangents: list[Tangent]
    ) -> tuple[Passage, list[Tangent], list[Tangent]]:
        """The passage, the rates of the sensitivities on the old sides, and the sensitivities once across."""
        here = self.at(old, new, *point)
        size, flags = len(here.rates), [Tangent()] * 2 * self.count
        onwards = [{0: ONE}, *({0: rate} for rate in here.rates), *[Tangent()] * (len(point) - 1 - size)]
        moved, passing = (
            self._passage(push(self.graph, [*old, *new, *point], flags + it)[1]) for it in (tangents, onwards)
        )
        delay = combine([(-1 / jnp.asarray(passing.gap.get(0, 0.0)), moved.gap)])
        later = self.at(new, old, point[0], *here.after, *point[1 + size :]).rates
        parts = zip(moved.after, passing.after, later)
        return here, moved.rates, [combine([(ONE, own), (pace.get(0, 0.0) - rate, delay)]) for own, pace, rate in parts]

    def across(self, captured: Sequence[Any]) -> Across:
        def across(t0: Array, y0: list[Array], t1: Array, y1: list[Array]) -> list[Array]:
            ends, none = [(t0, *y0), (t1, *y1)], [np.False_] * self.count
            old, new = (self.at(none, none, *end, *captured).sides for end in ends)
            first, last = (self.at(old, new, *end, *captured).gap for end in ends)
            t, *y = (a + first / (first - last) * (b - a) for a, b in zip(*ends))
            crossed = functools.reduce(jnp.logical_or, map(jnp.not_equal, old, new))
            jumps = (a - b for a, b in zip(self.at(old, new, t, *y, *captured).after, y))
            # A jump is not finite where the comparison guards a formula, or the state only touches its threshold.
            return [jnp.where(crossed & jnp.isfinite(jump), end + jump, end) for end, jump in zip(y1, jumps)]

        return across
