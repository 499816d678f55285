"""The fused ways: a Runge-Kutta or a Rosenbrock step on a list of scalars, in one lean loop."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import diffrax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import select, total
from ..status import Status, first_of
from ..tracing import Across, Field, computed_once, partials, vectorisable
from . import sparse
from .way import Control, Way

Vector = list[Array]
Allowed = Callable[[Vector], Vector]  # the error that each state may have, in a step that ends at these


def _weighted(weights: Any, stages: Sequence[Vector]) -> Vector:
    """Σ weight × stage. Written with `lax`, which traces several times faster than operators."""
    terms = [[lax.mul(np.float64(w), k) for k in stage] for w, stage in zip(weights, stages) if w]
    result = terms[0]
    for term in terms[1:]:
        result = list(map(lax.add, result, term))
    return result


def _moved(y: Vector, dt: Array, slope: Vector) -> Vector:
    return [lax.add(start, lax.mul(dt, rate)) for start, rate in zip(y, slope)]


@dataclasses.dataclass(frozen=True)
class Fused(Way):
    """Tsitouras's explicit method of order 5(4)."""

    name: ClassVar[str] = "fused"
    order: ClassVar[int] = 5
    slack: ClassVar[int] = 1  # on rtol, so that it gives about the same true error with each method
    fading: frozenset[int] = frozenset()  # states that only ever decay once their source is empty, such as a depot
    upstream: frozenset[int] = frozenset()  # those of them that matter only for what they pass on

    def reporting(self, states: Collection[int]) -> "Fused":
        return dataclasses.replace(self, upstream=self.upstream.difference(states))

    def _emptied(
        self, y: Vector, slope: Vector, dt: Array, atol: Array, owners: tuple[int, ...]
    ) -> tuple[Vector, Vector]:
        """Set to 0 what has faded to the level of the error, and decays too fast for the step.

        Left alone, it would hover there, and hold every later step to its limit of stability.
        """
        y, slope = list(y), list(slope)
        for i in (i for i, owner in enumerate(owners) if owner in self.fading):
            spent = (abs(y[i]) < atol) & (dt * slope[i] * y[i] < -1.5 * y[i] * y[i])
            y[i], slope[i] = jnp.where(spent, 0.0, y[i]), jnp.where(spent, 0.0, slope[i])
        return y, slope

    def attempt(
        self, field: Field, t: Array, y: Vector, slope: Vector, dt: Array, allowed: Allowed
    ) -> tuple[Vector, Vector, Vector]:
        """One step: the new state, the slope there, and the estimated error divided by `dt`."""
        tableau, stages = diffrax.Tsit5.tableau, [slope]
        field = vectorisable(field, t, y)
        for row, fraction in zip(tableau.a_lower, tableau.c):
            new = _moved(y, dt, _weighted(row, stages))
            stages.append(computed_once(field(t + fraction * dt, new)))
        return new, stages[-1], _weighted(tableau.b_error, stages)

    def integrate(
        self,
        field: Field,
        t0: Array,
        t1: Array,
        y: Vector,
        control: Control,
        owners: tuple[int, ...],
        across: Across | None,
    ) -> tuple[Vector, Control]:
        # What an upstream state's error does downstream is controlled there, so its own tolerance can be loose.
        rtols = [min(self.rtol * self.slack * (100 if i in self.upstream else 1), 0.1) for i in owners]
        atol = control.atol

        def step(carry: Any) -> Any:
            t, y, slope, (status, steps_left, h) = carry
            dt = jnp.minimum(h, t1 - t)
            y, slope = self._emptied(y, slope, dt, atol, owners)

            def allowed(new: Vector) -> Vector:
                """A sensitivity is held to the tolerance of its state, or to its own if that is looser."""
                size = [lax.max(lax.abs(b), lax.abs(new[i])) for b, i in zip(new, owners)]
                return [atol + rtol * lax.max(s, lax.abs(y[i])) for s, i, rtol in zip(size, owners, rtols)]

            new, new_slope, error = self.attempt(field, t, y, slope, dt, allowed)
            squared = dt**2 / len(y) * total((e / most) ** 2 for e, most in zip(error, allowed(new)))
            if across is not None:
                new = across(t, y, t + dt, new)
                new_slope = field(t + dt, new)
            accepted, arrives = squared <= 1, h >= t1 - t
            # In float32, since only there does XLA vectorise the logarithm.
            growth = 0.9 * jnp.exp(jnp.log(squared.astype(np.float32) + 1e-30) * (-0.5 / self.order)).astype(np.float64)
            proposed = dt * jnp.where(growth > 0.2, jnp.minimum(growth, 10), 0.2)  # NaN shrinks the step too
            done = accepted & arrives
            t = jnp.where(done, t1, jnp.where(accepted, t + dt, t))
            status = first_of(
                (~done & ~(proposed > 1e-15 * jnp.maximum(abs(t), 1e-15 * abs(t1))), Status.BLEW_UP),
                (~done & (steps_left <= 1), Status.TOO_MANY_STEPS),
            )
            h = jnp.where(done, jnp.maximum(h, proposed), proposed)
            y, slope = select(accepted, (new, new_slope), (y, slope))
            return t, y, slope, (status, steps_left - 1, h)

        def going(carry: Any) -> Array:
            return (carry[0] < t1) & (carry[3][0] == Status.OK)

        _, y, _, memory = lax.while_loop(going, step, (t0, y, field(t0, y), control[:3]))
        return y, Control(*memory, atol=atol)


@dataclasses.dataclass(frozen=True)
class Stiff(Fused):
    """RODAS, Hairer and Wanner's L-stable Rosenbrock method of order 4(3). With J = ∂f/∂y, each stage solves

    (I/(γ dt) − J) u_i = f(t + α_i dt, y + Σ a_ij u_j) + Σ c_ij u_j / dt + d_i dt ∂f/∂t
    """

    name: ClassVar[str] = "stiff"
    order: ClassVar[int] = 4
    slack: ClassVar[int] = 10

    def attempt(
        self, field: Field, t: Array, y: Vector, slope: Vector, dt: Array, allowed: Allowed
    ) -> tuple[Vector, Vector, Vector]:
        _, rows = partials(lambda z: field(z[-1], z[:-1]), [*y, t])
        by_time = [row.get(len(y)) for row in rows]
        by_state = [{j: entry for j, entry in row.items() if j < len(y)} for row in rows]
        field, per_time = vectorisable(field, t, y), 1 / dt
        factors = computed_once(sparse.factorise(sparse.shifted_negative(by_state, per_time / _GAMMA)))
        stages: list[Vector] = []
        point, right = y, slope
        for a, c, alpha, d in zip(_A, _C, _ALPHA, _D):
            if stages:
                point = list(map(lax.add, y, _weighted(a, stages)))
                right = _moved(field(t + alpha * dt, point), per_time, _weighted(c, stages))
            right = [r if ft is None or not d else r + d * dt * ft for r, ft in zip(right, by_time)]
            stages.append(computed_once(sparse.substitute(factors, right)))
        new = list(map(lax.add, point, stages[-1]))
        return new, field(t + dt, new), [u * per_time for u in stages[-1]]


_GAMMA = 0.25
_ALPHA = (0.0, 0.386, 0.21, 0.63, 1.0, 1.0)
_D = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)
_A = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950),
    (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950, 1.0),
)
_C = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)
