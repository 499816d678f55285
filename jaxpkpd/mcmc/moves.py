"""Moves that go between the transitions of any kernel: Gibbs steps for precisions, and jumps between modes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Precisions(NamedTuple):
    """The entries x of a group's vector for which τ = exp(power × x) is Gamma, given all the others."""

    power: Any  # −2 for the logarithm of an SD, 1 for that of a weight; 0 for an entry that is no such thing
    shape: Any  # of that Gamma

    def drawn(self, key: Array, x: Array, gradient: Array) -> Array:
        """In x the log-density is shape × log τ − rate × τ, so its gradient tells the rate."""
        conjugate = self.power != 0
        power, shape = jnp.where(conjugate, self.power, 1.0), jnp.where(conjugate, self.shape, 1.0)
        change = (jax.random.loggamma(key, shape) - jnp.log(shape - gradient / power)) / power
        return x + jnp.where(conjugate & jnp.isfinite(change), change, 0.0)


class Modes(NamedTuple):
    """Normal approximations at the modes of each unit of a group: (units, modes, ...) arrays.

    The units are the subjects' own entries. If all entries are shared, they are the one unit.
    """

    centre: Any
    factor: Any
    inverse: Any
    log_mass: Any  # relative; −inf where a unit has fewer modes
    log_volume: Any  # of the factor

    def jumped(self, key: Array, x: Array, values: Callable[[Array], Array]) -> Array:
        """Carry each unit from the mode that it is in to the same place in another, if Metropolis's rule allows.

        No kernel crosses between modes, and without this each would weigh as much as the chains that began in it.
        `values` gives the subjects' log-densities.
        """
        units, _, size = self.centre.shape
        first, (leaving, reaching, choice) = len(x) - units * size, jax.random.split(key, 3)

        def place(points: Array) -> tuple[Array, Array]:
            z = jnp.einsum("umij,umj->umi", self.inverse, points[:, None] - self.centre)
            # Heavy tails, so that an outlying point still belongs to the nearest mode.
            closeness = -(size + 4) / 2 * jnp.log1p(jnp.sum(z * z, axis=2) / 4) - self.log_volume
            return z, jax.nn.log_softmax(self.log_mass + closeness, axis=1)

        def of(array: Array, mode: Array) -> Array:
            return array[np.arange(units), mode]

        points = x[first:].reshape(units, size)
        z, belongs = place(points)
        old = jax.random.categorical(leaving, belongs)
        # Each mode is as likely a goal as any, its own included: a chain that always jumped would only alternate.
        new = jax.random.categorical(reaching, jnp.where(self.log_mass > -np.inf, 0.0, -np.inf))
        moved = of(self.centre, new) + jnp.einsum("uij,uj->ui", of(self.factor, new), of(z, old))
        both = jax.lax.map(values, jnp.stack([x, jnp.concatenate([x[:first], moved.ravel()])]))
        gain = (both[1] - both[0]).reshape(units, -1).sum(axis=1)
        gain += of(place(moved)[1] + self.log_volume, new) - of(belongs + self.log_volume, old)
        accepted = (new != old) & (jnp.log(jax.random.uniform(choice, (units,))) < gain)
        return jnp.concatenate([x[:first], jnp.where(accepted[:, None], moved, points).ravel()])
