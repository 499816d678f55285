"""A stretch of one chain: a kernel's transitions, with jumps and Gibbs steps between them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from blackjax.adaptation.step_size import dual_averaging_adaptation
from jax import Array, lax

from ..arrays import select
from ..mcmc.density import Local, Order, status_of
from ..mcmc.frame import Frame
from ..mcmc.kernels import Kernel, Pace, State
from ..mcmc.moves import Modes, Precisions
from ..mcmc.walls import Walls
from ..status import Status
from .target import Target

STRETCH = 50  # draws


class Counts(NamedTuple):
    transitions: Any
    acceptance: Any  # summed
    evaluations: Any
    failed: Any  # proposals whose solve failed
    stalled: Any  # those of them that ran out of steps


class Chain(NamedTuple):
    key: Any
    state: State
    step_size: Any
    counts: Counts


class Plan(NamedTuple):
    """What all chains of a group follow."""

    frame: Frame
    thin: Any  # transitions for each draw
    acceptance: Any  # what to tune the step size to
    reach: Any  # as in `Pace`
    modes: Modes | None
    precisions: Precisions | None
    walls: Walls | None


class Trace(NamedTuple):
    state: State  # without the metric
    divergent: Any


@dataclasses.dataclass(frozen=True)
class Stretch:
    target: Target
    kernel: Kernel
    precisions_in_prior: bool  # if so, a Gibbs step needs no new solve, and the kernel's Jacobian serves again

    def __call__(self, chain: Chain, plan: Plan, tuning: Array, data: Any) -> tuple[Chain, Trace]:
        begin, tune, tuned = dual_averaging_adaptation(plan.acceptance, gamma=0.2)
        walls, room = plan.walls, None
        if walls is not None and walls.offsets.size:

            def room(z: Array) -> Array:
                return walls.room(self.target.layout.spread(plan.frame.position(z[None])[0])).ravel()

        def transition(carry: Any) -> Any:
            done, (key, state, step_size, counts), averages, _ = carry
            key, own, other = jax.random.split(key, 3)
            size = jnp.where(tuning, jnp.exp(averages.log_step_size), step_size)
            pace = Pace(size, plan.reach, counts.transitions, room)
            state, move = self.kernel.step(own, state, lambda z, order: self.look(z, order, plan, data), pace)
            status = status_of(move.reached)
            unsolved = (status != Status.OK) & (status != Status.BEYOND_BOUNDS)
            new = Counts(1, jnp.mean(move.acceptance), move.evaluations, unsolved, status == Status.TOO_MANY_STEPS)
            chain = Chain(key, self.between(other, state, plan, data), step_size, jax.tree.map(jnp.add, counts, new))
            return done + 1, chain, tune(averages, move.acceptance), move.divergent & (status == Status.OK)

        def draw(carry: Any, _: Any) -> Any:
            first: Any = 0, *carry, False
            _, chain, averages, divergent = lax.while_loop(lambda it: it[0] < plan.thin, transition, first)
            return (chain, averages), Trace(State(chain.state.z, Local(*chain.state.local[:2])), divergent)

        zero = jnp.zeros_like(chain.step_size)
        averages = begin(chain.step_size)._replace(mu=jnp.log(chain.step_size), log_step_size_avg=zero, avg_error=zero)
        chain = chain._replace(key=jax.random.wrap_key_data(chain.key, impl="threefry2x32"))
        (chain, averages), trace = lax.scan(draw, (chain, averages), length=STRETCH)
        step_size = jnp.where(tuning, tuned(averages), chain.step_size)
        return chain._replace(key=jax.random.key_data(chain.key), step_size=step_size), trace

    def look(self, z: Array, order: Order, plan: Plan, data: Any, prior_only: bool = False) -> Local:
        """The log-density in whitened coordinates."""
        value, gradient, metric = self.target(plan.frame.position(z[None])[0], data, order, prior_only)
        pulled = plan.frame.factor.transposed_times
        return Local(
            value,
            None if gradient is None else pulled(gradient[None])[0],
            None if metric is None else pulled(pulled(metric).T),
        )

    def between(self, key: Array, state: State, plan: Plan, data: Any) -> State:
        if plan.modes is None and plan.precisions is None:
            return state
        (gibbs, jump), frame, order = jax.random.split(key), plan.frame, self.kernel.order
        x = old = frame.position(state.z[None])[0]
        if plan.precisions is not None:
            if (gradient := state.local.gradient) is None:
                gradient = self.look(state.z, Order.GRADIENT, plan, data, self.precisions_in_prior).gradient
            x = plan.precisions.drawn(gibbs, x, frame.inverse.transposed_times(gradient[None])[0])
        if plan.modes is not None:
            x = plan.modes.jumped(jump, x, lambda x: self.target.each(x, data, Order.VALUE).value)
        z = frame.whitened(x[None])[0]
        if self.precisions_in_prior and plan.modes is None:
            before, after = (self.look(it, order, plan, data, prior_only=True) for it in (state.z, z))
            local = state.local.plus(before, -1).plus(after)
        else:
            local = self.look(z, order, plan, data)
        return select(jnp.any(x != old) & (status_of(local.value) == 0), State(z, local), state)
