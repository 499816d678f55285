"""One transition of a chain. Each works in whitened coordinates, which is the same as preconditioning by G."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc, integrators, nuts, proposal
from jax import Array, lax

from ..tracing import cholesky, solve_factored, solve_lower
from .density import Local, Order
from .walls import bouncing_leapfrog

Look = Callable[[Array, Order], Local]
_DIVERGENCE = 1000.0  # in the energy
_FLUNG = 30.0  # in the kinetic energy, beyond twice its mean
_MOST_LEAPS, _MOST_DOUBLINGS = 100, 7


class State(NamedTuple):
    z: Any
    local: Local


class Pace(NamedTuple):
    step_size: Any
    reach: Any  # how wide the posterior is along its widest direction, which sets the length of a trajectory
    turn: Any  # counts the chain's transitions
    room: Callable[[Array], Array] | None = None  # to each wall that a trajectory bounces off

    def integrator(self) -> Any:
        return integrators.velocity_verlet if self.room is None else bouncing_leapfrog(self.room)

    def scattered(self, irrational: float) -> Array:
        """Evenly over 0 to 1, like a random number. It is the same for all chains of a chunk, so they keep in step."""
        return (self.turn + 1) * irrational % 1

    def jittered(self) -> Array:
        """Some short steps let a chain into the narrows of a posterior, and out again."""
        return self.step_size * jnp.minimum(1.0, 0.1 + 4.5 * self.scattered(np.sqrt(2)))


class Move(NamedTuple):
    acceptance: Any  # the probability
    reached: Any  # the log-density of the proposal, which tells whether its solve failed
    divergent: Any
    evaluations: Any


@dataclasses.dataclass(frozen=True)
class Kernel:
    order: ClassVar[Order]
    acceptance: ClassVar[float]  # what the step size is tuned to
    effort: ClassVar[int] = 1  # transitions for each draw at first, so that each kernel's draws are of like worth

    def first_step_size(self, size: int) -> Any:
        """What suits a standard normal of `size` dimensions."""
        raise NotImplementedError

    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        raise NotImplementedError


def differentiable(look: Look) -> Callable[[Array], Array]:
    """The log-density as blackjax wants it, with the gradient that came with the value."""
    density = jax.custom_jvp(lambda z: look(z, Order.VALUE).value)

    @density.defjvp
    def along(points: Any, directions: Any) -> Any:
        local = look(points[0], Order.GRADIENT)
        return local.value, jnp.sum(local.gradient * directions[0])

    return density


def _reached(end: Any) -> Array:
    """The log-density at a trajectory's end, or 0 if it was flung there.

    That is a divergence. Whether the model can be solved so far from the posterior says nothing about the solver.
    """
    return jnp.where(jnp.sum(end.momentum**2) / 2 < _FLUNG + len(end.momentum), end.logdensity, 0.0)


@dataclasses.dataclass(frozen=True)
class HMC(Kernel):
    """Trajectories of varying length, around the quarter turn after which a normal has forgotten its start."""

    order = Order.GRADIENT
    acceptance = 0.85

    def first_step_size(self, size: int) -> Any:
        return 1.1 * size**-0.25

    def leaps(self, pace: Pace) -> Any:
        length = pace.reach * (1.1 + 1.1 * pace.scattered((1 + np.sqrt(5)) / 2))
        return jnp.clip(jnp.round(length / pace.step_size), 1, _MOST_LEAPS).astype(int)

    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        start, leaps = hmc.HMCState(state.z, *state.local[:2]), self.leaps(pace)
        end, info = hmc.build_kernel(pace.integrator(), divergence_threshold=_DIVERGENCE)(
            key, start, differentiable(look), pace.jittered(), jnp.ones_like(state.z), leaps
        )
        move = Move(info.acceptance_rate, _reached(info.proposal), info.is_divergent, leaps)
        return State(end.position, Local(*end[1:])), move


@dataclasses.dataclass(frozen=True)
class MALA(HMC):
    """Proposes from N(z + ε²/2 ∇log p, ε² I). That is one leapfrog step, whose kernel also reports the proposal."""

    acceptance = 0.6
    effort = 4

    def first_step_size(self, size: int) -> Any:
        return 1.6 * size ** (-1 / 6)

    def leaps(self, pace: Pace) -> Any:
        return 1


@dataclasses.dataclass(frozen=True)
class NUTS(HMC):
    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        start, size = hmc.HMCState(state.z, *state.local[:2]), pace.jittered()
        end, info = nuts.build_kernel(pace.integrator(), divergence_threshold=_DIVERGENCE)(
            key, start, differentiable(look), size, jnp.ones_like(state.z), _MOST_DOUBLINGS
        )
        reached = jnp.minimum(_reached(info.trajectory_leftmost_state), _reached(info.trajectory_rightmost_state))
        move = Move(info.acceptance_rate, reached, info.is_divergent, info.num_integration_steps)
        return State(end.position, Local(*end[1:])), move


def _metropolis(key: Array, energy: Callable[[State, State], Array], old: State, new: State) -> tuple[State, Move]:
    """`energy(a, b)` is −log p(b) − log q(a | b)."""
    ratio = proposal.compute_asymmetric_acceptance_ratio(energy)(old, new)
    state, (_, acceptance, _) = proposal.static_binomial_sampling(key, ratio, old, new)
    return state, Move(acceptance, new.local.value, np.False_, 1)


@dataclasses.dataclass(frozen=True)
class RandomWalk(Kernel):
    """Moves all entries at once."""

    order = Order.VALUE
    acceptance = 0.28
    effort = 16

    def first_step_size(self, size: int) -> Any:
        return 2.38 / np.sqrt(size)

    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        noise, choice = jax.random.split(key)
        z = state.z + pace.step_size * jax.random.normal(noise, state.z.shape)
        return _metropolis(choice, lambda _, new: -new.local.value, state, State(z, look(z, Order.VALUE)))


@dataclasses.dataclass(frozen=True)
class Componentwise(RandomWalk):
    """Moves one entry at a time, each with a step size of its own."""

    acceptance = 0.4
    effort = 4

    def first_step_size(self, size: int) -> Any:
        return np.full(size, 2.6)

    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        entries = jnp.arange(len(state.z))

        def move(state: State, entry: Array) -> tuple[State, Move]:
            alone = pace._replace(step_size=jnp.where(entries == entry, pace.step_size, 0.0))
            return RandomWalk().step(jax.random.fold_in(key, entry), state, look, alone)

        state, moves = lax.scan(move, state, entries)
        return state, Move(moves.acceptance, moves.reached.min(), np.False_, len(entries))


def _half_log_determinant(root: Array) -> Array:
    return jnp.sum(jnp.log(jnp.diagonal(root)))


@dataclasses.dataclass(frozen=True)
class SMMALA(MALA):
    """Simplified manifold MALA: proposes from N(z + ε²/2 G⁻¹∇log p, ε² G⁻¹), with G at the point that it leaves."""

    order = Order.METRIC

    def log_proposal(self, origin: State, to: State, step_size: Array) -> Array:
        root = cholesky(origin.local.metric)
        drift = step_size**2 / 2 * solve_factored(root, origin.local.gradient)
        return _half_log_determinant(root) - jnp.sum((root.T @ (to.z - origin.z - drift)) ** 2) / (2 * step_size**2)

    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        noise, choice = jax.random.split(key)
        root, size = cholesky(state.local.metric), pace.jittered()
        push = size / 2 * solve_lower(root, state.local.gradient)
        z = state.z + size * solve_lower(root, push + jax.random.normal(noise, state.z.shape), transposed=True)

        def energy(old: State, new: State) -> Array:
            return -new.local.value - self.log_proposal(new, old, size)

        return _metropolis(choice, energy, state, State(z, look(z, Order.METRIC)))


@dataclasses.dataclass(frozen=True)
class RiemannianHMC(HMC):
    """H = −log p + ½ log |G| + ½ pᵀG⁻¹p, with G following the position, by the implicit midpoint rule.

    A midpoint that does not converge would break reversibility, so it rejects the trajectory. The integrator in
    blackjax carries on, and is not used for that reason.
    """

    order = Order.METRIC

    def step(self, key: Array, state: State, look: Look, pace: Pace) -> tuple[State, Move]:
        noise, choice = jax.random.split(key)
        leaps, size = self.leaps(pace), pace.jittered()

        def flow(phase: Array) -> Array:
            """(∂H/∂p, −∂H/∂z)."""
            bend, local = jax.jacfwd(lambda z: ((it := look(z, Order.METRIC)).metric, it), has_aux=True)(phase[0])
            inverse = solve_factored(cholesky(local.metric), jnp.eye(len(local.metric)))
            velocity = inverse @ phase[1]
            force = local.gradient + jnp.einsum("ij,ijk->k", jnp.outer(velocity, velocity) - inverse, bend) / 2
            return jnp.stack([velocity, force])

        def iterate(carry: Any) -> Any:
            leaps_left, tries, phase, middle, evaluations = carry
            better = phase + size / 2 * flow(middle)
            settled, end = jnp.max(abs(better - middle)) < 1e-4, 2 * better - phase
            onwards = leaps_left - 1, 0, end, end + (better - phase)
            again = leaps_left, jnp.where(jnp.all(jnp.isfinite(better)), tries + 1, 30), phase, better
            return *(jnp.where(settled, a, b) for a, b in zip(onwards, again)), evaluations + 1

        def energy(state: State, momentum: Array) -> Array:
            root = cholesky(state.local.metric)
            kinetic = jnp.sum(solve_lower(root, momentum) ** 2) / 2
            return kinetic + _half_log_determinant(root) - state.local.value

        start = jnp.stack([state.z, cholesky(state.local.metric) @ jax.random.normal(noise, state.z.shape)])
        left, _, end, _, evaluations = lax.while_loop(
            lambda carry: (carry[0] > 0) & (carry[1] < 30), iterate, (leaps, 0, start, start, 1)
        )
        new = State(end[0], look(end[0], Order.METRIC))
        gain = proposal.safe_energy_diff(energy(state, start[1]), energy(new, end[1]))
        state, (_, acceptance, _) = proposal.static_binomial_sampling(
            choice, jnp.where(left > 0, -np.inf, gain), state, new
        )
        return state, Move(acceptance, new.local.value, (left == 0) & (gain < -_DIVERGENCE), evaluations)


KERNELS: dict[str, Kernel] = {
    "nuts": NUTS(),
    "hmc": HMC(),
    "mala": MALA(),
    "smmala": SMMALA(),
    "rmhmc": RiemannianHMC(),
    "random-walk": RandomWalk(),
    "componentwise": Componentwise(),
}
