"""What a sampler asks of one subject's posterior."""

import enum
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import namespace
from ..status import Status

_FAILED = -1e100  # times the status, is the log-density where a solve fails: rejected, and the reason can be read


class Order(enum.IntEnum):
    """How much to compute."""

    VALUE = 0
    GRADIENT = 1
    METRIC = 2


class Local(NamedTuple):
    """A log-density at one point."""

    value: Any
    gradient: Any = None
    metric: Any = None  # G: stands in for minus the Hessian, and is positive semi-definite

    def up_to(self, order: Order) -> "Local":
        return Local(*self[: order + 1])

    def plus(self, other: "Local", factor: float = 1.0) -> "Local":
        return jax.tree.map(lambda a, b: a + factor * b, self, other)

    def unless(self, status: Any) -> "Local":
        """This, or a flat and very low value if `status` is a failure or a number is not finite."""
        sound = status == Status.OK
        for part in jax.tree.leaves(self):
            sound &= jnp.all(jnp.isfinite(part))
        value = jnp.where(sound, self.value, _FAILED * jnp.where(status == Status.OK, Status.BLEW_UP, status))
        return Local(value, *jax.tree.map(lambda part: jnp.where(sound, part, 0.0), self[1:]))


def status_of(value: Any) -> Any:
    """The failure that a log-density stands for, or `Status.OK`."""
    return namespace(value).clip(value / _FAILED + 0.5, 0, len(Status) - 1).astype(np.int32)


class Density(Protocol):
    """A subject's posterior at an unconstrained `point`, given its arrays. Hashes by value.

    The subjects of a group add up, so each counts only its share of the prior of a shared entry.
    """

    def likelihood(self, point: Array, data: Any, order: Order) -> Local:
        """The costly part, passed through `Local.unless`."""

    def prior(self, point: Array, data: Any, order: Order) -> Local: ...
