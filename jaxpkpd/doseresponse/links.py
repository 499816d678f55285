"""The S-shaped functions F(η), for NumPy and for traced values alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from ..arrays import namespace

_FAR = 200.0  # the logarithm of the thinnest tail: its square and its reciprocal's are still numbers


class Link(NamedTuple):
    shares: Callable[[Any], tuple[Any, Any]]  # F(η) and 1 − F(η), each with all its digits
    quantile: Callable[[Any], Any]  # F⁻¹
    density: Callable[[Any], Any]
    mean: float  # of the distribution F
    sd: float

    @property
    def relative_width(self) -> float:
        """An η of this F, for a logit of 1."""
        return self.sd / (np.pi / np.sqrt(3))


def _logistic(eta: Any) -> tuple[Any, Any]:
    xp = namespace(eta)
    odds_against = xp.exp(-_within(eta, -_FAR, _FAR))
    share = 1 / (1 + odds_against)
    return share, odds_against * share


def _normal(eta: Any) -> tuple[Any, Any]:
    xp, low = namespace(eta), eta < 0
    distance = _within(xp.where(low, -eta, eta), -1.0, np.sqrt(2 * _FAR))
    tail = (special.erfc if xp is np else jax.lax.erfc)(distance * np.sqrt(0.5)) / 2
    return xp.where(low, tail, 1 - tail), xp.where(low, 1 - tail, tail)


def _gumbel(eta: Any) -> tuple[Any, Any]:
    xp = namespace(eta)
    hazard = xp.exp(_within(eta, -_FAR, np.log(_FAR)))
    rest = xp.exp(-hazard)
    return xp.where(hazard < 1e-5, hazard * (1 - hazard / 2), 1 - rest), rest


def _within(value: Any, least: float, most: float) -> Any:
    """`clip`, with a plainer derivative."""
    xp = namespace(value)
    return (
        np.clip(value, least, most) if xp is np else xp.where(value < least, least, xp.where(value > most, most, value))
    )


LINKS = {
    "logit": Link(_logistic, special.logit, lambda eta: np.multiply(*_logistic(eta)), 0.0, np.pi / np.sqrt(3)),
    "probit": Link(_normal, special.ndtri, lambda eta: np.exp(-eta * eta / 2) / np.sqrt(2 * np.pi), 0.0, 1.0),
    "cloglog": Link(
        _gumbel,
        lambda share: np.log(-np.log1p(-share)),
        lambda eta: np.exp(eta - np.exp(eta)),
        -np.euler_gamma,
        np.pi / np.sqrt(6),
    ),
}
