"""What the objective asks of an observation model."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..arrays import namespace
from ..data.dataset import Data
from ..errors import InputError
from ..model.parameter import Parameterised

Law = tuple[Any, ...]  # the numbers that fix an observation's distribution; the first follows the prediction


class Measured(NamedTuple):
    """One output's data, along a subject's records or at one of them."""

    value: Any  # NaN where there is none
    censoring: Any = None  # 1: the truth lies between `limit` and `value`; −1: between `value` and `limit`
    limit: Any = None  # NaN for none
    extra: Any = None  # the observation model's own: see `Observation.prepare`


def count_values(measured: Sequence[Measured]) -> Any:
    """Each subject's number of observations, over all outputs."""
    return sum((~namespace(it.value).isnan(it.value)).sum(axis=-1) for it in measured)


class Term(NamedTuple):
    """One observation's part in the objective, as a function of its `Law`. None stands for 0."""

    loss: Array  # minus the log-likelihood
    slopes: tuple[Any, ...]  # its derivatives
    factors: tuple[tuple[Any, ...], ...]  # vectors whose outer products add up to the Fisher information


class Observation(Parameterised):
    """How a measurement scatters around its prediction. Arrays run along one subject's records, except in `term`."""

    sds: ClassVar[tuple[str, ...]] = ()  # the parameters that set the size of the scatter
    has_fisher: ClassVar[bool] = True  # if not, `Term.factors` only guide the optimiser

    @property
    def is_relative(self) -> bool:
        """Whether a value near 0 needs as many correct digits as any other."""
        return bool(self.sds) and getattr(self, "additive", None) is None

    def prepare(self, measured: Measured, data: Data) -> Measured:
        """All subjects' values, with whatever else this model needs from the data."""
        return measured

    def problems(self, measured: Measured) -> list[tuple[Any, str]]:
        """Masks of the values that this model cannot take, each with the reason."""
        return (
            []
            if measured.censoring is None
            else [(measured.censoring != 0, "only normal and log-normal errors can be censored")]
        )

    def law(self, prediction: Array) -> Law:
        raise NotImplementedError

    def given_earlier(self, law: Law, measured: Measured) -> Law:
        """The law of each value, given those before it."""
        return law

    def term(self, measured: Measured, law: Law) -> Term:
        raise NotImplementedError

    def size(self, measured: Measured, law: Law) -> Array:
        """How far `law[0]` moves for a relative change of 1 in the prediction."""
        return abs(law[0])

    def residual(self, measured: Measured, law: Law) -> Array:
        """The distance from the prediction in SDs, or NaN."""
        return jnp.full_like(law[0], jnp.nan)

    def draw(self, key: Array, law: Law, measured: Measured) -> Array:
        """Random values."""
        raise InputError(f"{type(self).__name__} has no way to draw random values")
