"""Linear bounds, at which a density drops to 0. Its gradient does not show them, so a sampler is told."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc.integrators import IntegratorState
from jax import Array, lax

from ..arrays import namespace

_NEWTON_STEPS = 60
_MOST_BOUNCES = 20  # in one leap, for each entry


class Walls(NamedTuple):
    """A subject's point x is inside if offsets + normals x ≥ 0. Arrays may have leading axes."""

    normals: Any  # (walls, entries)
    offsets: Any

    @classmethod
    def of(cls, at: np.ndarray, values: np.ndarray, slopes: np.ndarray, lower: Any, upper: Any) -> "Walls":
        """For lower ≤ values + slopes (x − at) ≤ upper, with subjects on the first axis."""
        normals, room = np.concatenate([slopes, -slopes], axis=1), np.hstack([values - lower, upper - values])
        used = np.isfinite(room) & normals.any(axis=2)
        offsets = np.where(used, room - (normals @ at[..., None])[..., 0], 1.0)
        return cls((normals * used[..., None])[:, used.any(axis=0)], offsets[:, used.any(axis=0)])

    def room(self, x: Any) -> Any:
        return self.offsets + namespace(x).einsum("...we,...e->...w", self.normals, x)

    def normal_within(
        self, mode: np.ndarray, gradient: np.ndarray, metric: np.ndarray, free: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the metric of a normal that is like what the walls leave of exp(−gᵀd − ½ dᵀG d), d = x − mode.

        They are the mode and the curvature after adding μ Σ log room, found by primal-dual Newton steps. With μ = 1
        an exponential against one wall gets its own mean and variance. Walls in excess of the entries repeat each
        other, and share that weight.
        """
        normals, both = self.normals * free[:, None], free[:, :, None] & free[:, None]
        held, pull, used = np.where(both, metric, np.eye(free.shape[1])), gradient * free, normals.any(axis=2)
        room = np.where(used, self.room(mode), 1.0)
        share = np.minimum(1, 1.5 * (1 + free.sum(axis=1)) / (1 + used.sum(axis=1)))[:, None]
        width = np.sqrt(np.einsum("swe,sew->sw", normals, np.linalg.solve(held, normals.mT)))
        step, slack = np.zeros(mode.shape), np.maximum(room, 0) + width
        force = share / slack
        for _ in range(_NEWTON_STEPS):
            added = normals.mT @ (normals * (force / slack)[..., None])
            aim = (share + force * (slack - room)) / slack
            goal = np.linalg.solve(held + added, normals.mT @ aim[..., None] - pull[..., None])
            more = room + (normals @ goal)[..., 0] - slack
            change = (share - force * more) / slack - force
            length = 0.9 / np.maximum(-more / slack, -change / force).max(axis=1, keepdims=True, initial=0.9)
            step, slack, force = step + length * (goal[..., 0] - step), slack + length * more, force + length * change
        return mode + step, metric + added


def bouncing_leapfrog(room: Callable[[Array], Array]) -> Callable[..., Any]:
    """An integrator for blackjax, with a unit mass, whose drift is mirrored where an affine `room` reaches 0.

    A mirror keeps volume and kinetic energy and can be run backwards, so the usual acceptance ratio holds.
    """

    def fly(carry: Any) -> Any:
        z, momentum, left, bounces = carry
        distance, rate = jax.jvp(room, (z,), (momentum,))
        times = jnp.where(rate < 0, jnp.maximum(distance, 0) / -rate, np.inf)
        normal, time = jax.grad(lambda z: room(z)[jnp.argmin(times)])(z), jnp.minimum(times.min(), left)
        mirrored = momentum - 2 * (normal @ momentum) / (normal @ normal) * normal
        return z + time * momentum, jnp.where(time < left, mirrored, momentum), left - time, bounces + 1

    def integrator(log_density: Callable[[Array], Array], _: Any) -> Callable[..., Any]:
        def leap(state: Any, size: Array) -> Any:
            start = state.position, state.momentum + size / 2 * state.logdensity_grad
            z, momentum, left, _ = lax.while_loop(  # NUTS also leaps backwards
                lambda it: (it[2] > 0) & (it[3] < _MOST_BOUNCES * len(it[0])),
                fly,
                (start[0], jnp.sign(size) * start[1], abs(size), 0),
            )
            value, gradient = jax.value_and_grad(log_density)(z)
            momentum = jnp.where(left > 0, np.nan, jnp.sign(size) * momentum + size / 2 * gradient)  # NaN rejects
            return IntegratorState(z, momentum, value, gradient)

        return leap

    return integrator
