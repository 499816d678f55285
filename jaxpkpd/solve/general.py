"""The diffrax way: any solver and adjoint, for any model. It is also the reference for the other ways."""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..status import Status, first_of, flag
from ..tracing import Across, Field
from .way import Control, Motion, Way

_CHECKPOINTS = 32
_MOST_UNROLLED = 4096  # loop iterations, for the one adjoint that needs a bound


class _Corrected(diffrax.AbstractWrappedSolver):
    """A solver whose steps end where `correct` moves them, so that no step can reuse the last one's slope."""

    solver: diffrax.AbstractSolver  # type: ignore[misc]
    correct: Callable[..., Array]

    term_structure = property(lambda self: self.solver.term_structure)  # type: ignore[assignment]
    interpolation_cls = property(lambda self: self.solver.interpolation_cls)  # type: ignore[assignment]
    scan_kind = property(lambda self: self.solver.scan_kind)
    root_finder = property(lambda self: self.solver.root_finder)

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def init(self, *args: Any) -> Any:  # type: ignore[override]
        return self.solver.init(*args)

    def func(self, *args: Any) -> Any:  # type: ignore[override]
        return self.solver.func(*args)

    def step(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any) -> Any:
        y1, *rest = self.solver.step(terms, t0, t1, y0, args, solver_state, jnp.array(True))
        return self.correct(t0, y0, t1, y1), *rest


@dataclasses.dataclass(frozen=True)
class Diffrax(Way):
    method: diffrax.AbstractSolver
    adjoint: diffrax.AbstractAdjoint | None

    @property
    def name(self) -> str:  # type: ignore[override]
        return "diffrax implicit" if isinstance(self.method, diffrax.AbstractImplicitSolver) else "diffrax"

    @property
    def has_adjoint(self) -> bool:
        return self.adjoint is not None

    def forward(self) -> "Diffrax":
        return dataclasses.replace(self, adjoint=None)

    def integrate(
        self,
        field: Field,
        t0: Array,
        t1: Array,
        y: list[Array],
        control: Control,
        owners: tuple[int, ...],
        across: Across | None,
    ) -> tuple[list[Array], Control]:
        # Solving on s in [0, 1] keeps the derivative by t1 when t1 = t0, which diffrax would lose.
        span = jnp.where(control.status == Status.OK, t1 - t0, 0.0)
        start = jnp.stack(y)
        sound = jnp.all(jnp.isfinite(jnp.stack(field(t0, y)))) & jnp.all(jnp.isfinite(start))

        def scaled(s: Any, z: Array) -> Array:
            return jnp.where(sound, span * jnp.stack(field(t0 + s * span, list(z))), 0.0)

        explicit, captured = jax.closure_convert(scaled, np.float64(0), start)  # some adjoints cannot see a closure
        sizes = lax.stop_gradient(jnp.where(sound, abs(start)[np.array(owners)], 0.0))
        is_sensitivity = np.arange(len(y)) != owners
        atol = control.atol + self.rtol * sizes * is_sensitivity

        def corrected(s0: Any, z0: Array, s1: Any, z1: Array) -> Array:
            assert across is not None
            return jnp.stack(across(t0 + s0 * span, list(z0 * atol), t0 + s1 * span, list(z1 * atol))) / atol

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda s, z, args: explicit(s, z * args[0], *args[1]) / args[0]),
            self.method if across is None else _Corrected(self.method, corrected),
            t0=0.0,
            t1=1.0,
            dt0=1.0,
            y0=jnp.where(sound, start, 0.0) / atol,  # in units of atol, which differs by component and subject
            args=(atol, captured),
            stepsize_controller=diffrax.PIDController(self.rtol, 1.0, dtmin=1e-15, force_dtmin=False),
            adjoint=self.adjoint or diffrax.ForwardMode(),
            max_steps=self.max_steps,
            throw=False,
        )
        assert solution.ys is not None
        steps_left = control.steps_left - solution.stats["num_steps"].astype(np.int32)
        outcome = first_of(
            ((solution.result == diffrax.RESULTS.max_steps_reached) | (steps_left < 0), Status.TOO_MANY_STEPS),
            ((solution.result != diffrax.RESULTS.successful) | ~sound, Status.BLEW_UP),
        )
        status = flag(control.status, True, outcome)
        end = jnp.where(status == Status.OK, solution.ys[0] * atol, 0.0)
        return list(end), control._replace(status=status, steps_left=steps_left)

    def advance(self, field: Field, motion: Motion, until: Array) -> Motion:
        if self.adjoint is None:
            return super().advance(field, motion, until)
        # Step control sees no adjoint, so a state at rest would be crossed in steps too long for its derivatives.
        # A probe w' = (∂f/∂y) w, which moves whenever a perturbation would, keeps the steps short enough.
        size = len(motion.y)

        def probed(t: Array, z: list[Array]) -> list[Array]:
            rates, probe_rates = jax.jvp(lambda y: field(t, y), (z[:size],), (z[size:],))
            return [*rates, *lax.stop_gradient(probe_rates)]

        floor = motion.control.atol / self.rtol
        probe = lax.stop_gradient([(abs(y) + floor) * (1 + np.sin(i + 1.0) / 2) for i, y in enumerate(motion.y)])
        z, owners = [*motion.y, *probe], (*range(size),) * 2
        z, control = self.integrate(probed, motion.t, until, z, motion.control, owners, None)
        return Motion(until, z[:size], control, ())

    def loop(self, going: Callable[[Any], Any], body: Callable[[Any], Any], start: Any) -> Any:
        if isinstance(self.adjoint, diffrax.ForwardMode | None):
            return super().loop(going, body, start)
        if isinstance(self.adjoint, diffrax.DirectAdjoint):
            return eqxi.while_loop(going, body, start, kind="bounded", max_steps=_MOST_UNROLLED)
        return eqxi.while_loop(going, body, start, kind="checkpointed", checkpoints=_CHECKPOINTS)

    def if_needed(self, needed: Array, work: Callable[[Any], Any], value: Any) -> Any:
        return work(value) if self.has_adjoint else super().if_needed(needed, work, value)
