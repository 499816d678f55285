"""The one curve behind every model, and the coordinates in which it is estimated.

    response = bottom + (top − bottom) × F(η),      η = offset + slope × (x − location)

x is the natural logarithm of the dose, or the dose as given. A control has x = −∞, and F is 0 there for a rising
curve and 1 for a falling one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..arrays import namespace
from ..objective.space import LINEAR, LOG
from .links import LINKS, Link


class Anchor(NamedTuple):
    """What pins a curve, besides its estimated coordinates."""

    sign: Any  # 1 if it rises, −1 if it falls
    location: Any = None  # where the offset is estimated
    offset: Any = None  # where the location is estimated: F⁻¹ of the share that the location stands for


class Shape(NamedTuple):
    """One curve's numbers. Those that a model lacks are None."""

    bottom: Any
    top: Any
    offset: Any
    slope: Any
    location: Any
    asymmetry: Any
    hormesis: Any
    sd: Any


@dataclasses.dataclass(frozen=True)
class Curve:
    """`coordinates` are fields of `Shape`, or `log_slope` (of its size), `log_asymmetry` and `log_sd`."""

    link_name: str
    coordinates: tuple[str, ...]
    log_dose: bool = True
    hand: int = 0  # 1: F is turned over for a falling curve, so that its long tail is at the low doses; −1: at the high

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    def __contains__(self, name: str) -> bool:
        return name in self.coordinates

    def index(self, name: str) -> int:
        return self.coordinates.index(name)

    def scales(self) -> np.ndarray:
        logarithmic = [name.startswith("log_") or (name == "location" and self.log_dose) for name in self.coordinates]
        return np.where(logarithmic, LOG, LINEAR).astype(np.int32)

    def shape(self, point: Sequence[Any], anchor: Anchor) -> Shape:
        """`point` has an entry for each coordinate."""
        u, xp = dict(zip(self.coordinates, point)), namespace(point)
        asymmetry, sd = (xp.exp(u[name]) if name in u else None for name in ("log_asymmetry", "log_sd"))
        offset = u.get("offset", anchor.offset)
        if asymmetry is not None:  # F(η)^asymmetry has the share at the location that F alone would have
            offset = _logit_of_root(-xp.log1p(xp.exp(-offset)), asymmetry)
        slope = u["slope"] if "slope" in u else anchor.sign * xp.exp(u["log_slope"])
        location = u.get("location", anchor.location)
        return Shape(u.get("bottom"), u.get("top"), offset, slope, location, asymmetry, u.get("hormesis"), sd)

    def eta(self, shape: Shape, x: Any) -> Any:
        """Harmless for a control."""
        return shape.offset + shape.slope * (namespace(x).where(x > -np.inf, x, 0.0) - shape.location)

    def shares(self, shape: Shape, sign: Any, x: Any) -> tuple[Any, Any]:
        """How far the curve is from its bottom, and from its top, as shares of its height."""
        xp, eta = namespace(shape, x), self.eta(shape, x)
        if self.hand:
            straight = sign * self.hand > 0
            one, other = self.link.shares(xp.where(straight, eta, -eta))
            share, rest = xp.where(straight, one, other), xp.where(straight, other, one)
        else:
            share, rest = self.link.shares(eta)
        if shape.asymmetry is not None:  # in the tail log F = η, and a small power brings that back into view
            share = xp.exp(shape.asymmetry * xp.where(eta < -40, eta, xp.log(share)))
            rest = 1 - share
        falls = xp.where(sign < 0, 1.0, 0.0)
        return xp.where(x > -np.inf, share, falls), xp.where(x > -np.inf, rest, 1 - falls)

    def response(self, shape: Shape, sign: Any, x: Any) -> tuple[Any, Any]:
        """The mean response; and for a probability, 1 less that."""
        share, rest = self.shares(shape, sign, x)
        if shape.top is None:
            return share, rest
        mean = shape.bottom * rest + shape.top * share
        if shape.hormesis is not None:
            mean += self.bump(shape, sign, x, share, rest)
        return mean, (1 - shape.bottom) * rest + (1 - shape.top) * share

    def bump(self, shape: Shape, sign: Any, x: Any, share: Any, rest: Any) -> Any:
        """Brain and Cousens's term: linear in the dose, it fades with the zero-dose plateau."""
        xp = namespace(shape, x)
        return shape.hormesis * xp.exp(x) * xp.where(sign < 0, share, rest)

    def offset_at(self, effect: Any, sign: Any) -> np.ndarray:
        """The η at which F has come this share of the way from its zero-dose end to the other."""
        of_height, quantile = np.where(sign > 0, effect, 1 - np.asarray(effect)), self.link.quantile
        if not self.hand:
            return quantile(of_height)
        return np.where(sign * self.hand < 0, -quantile(1 - of_height), quantile(of_height))

    def anchored(self, sign: np.ndarray, effect: float = 0.5) -> Anchor:
        """The anchor that makes the location the dose with this effect."""
        falling, rising = self.offset_at(effect, np.array([-1.0, 1.0]))
        return Anchor(sign, offset=np.where(sign > 0, rising, falling))

    def position(self, shape: Shape, sign: np.ndarray, effect: Any) -> np.ndarray:
        """The x at which F has this effect."""
        eta = self.anchored(sign, effect).offset if np.ndim(effect) == 0 else self.offset_at(effect, sign)
        if shape.asymmetry is not None:
            eta = _logit_of_root(special.log_expit(eta), shape.asymmetry)
        return shape.location + (eta - shape.offset) / shape.slope


def _logit_of_root(log_share: Any, power: Any) -> Any:
    xp = namespace(log_share, power)
    return log_share / power - xp.log(-xp.expm1(log_share / power))
