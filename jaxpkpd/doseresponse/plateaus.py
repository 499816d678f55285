"""What a quantal assay's controls say: which way its curve runs, and the response it starts from."""

from typing import NamedTuple

import numpy as np

from .assays import Assays
from .curve import Curve
from .settings import Settings
from .solving import Setup


class Plateau(NamedTuple):
    """The natural response or the plateau, for each curve. With equal bounds it is held."""

    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    from_controls: np.ndarray  # whether it is held at their rate


def direction(assays: Assays, settings: Settings) -> np.ndarray:
    """1 for a curve that rises, controls included, and −1 for one that falls."""
    least, most = settings.range_of("slope")
    if least >= 0 or most <= 0:
        return np.full(len(assays), 1.0 if least >= 0 else -1.0)
    product = assays.moments(assays.proportion, assays.totals).products
    if "slope" in settings.shared:
        product = np.full(len(assays), np.nansum(product))
    falls = product < -1e-9 * abs(assays.highest - assays.lowest)
    if settings.estimator not in ("ml", "pearson") and "slope" not in settings.shared:
        # These hold the curve's start at the controls' rate, and it cannot rise from 1 or fall from 0.
        rate = assays.sum(assays.y * ~assays.treated) / assays.sum(assays.totals * ~assays.treated)
        falls = (falls | (rate == 1)) & (rate != 0)
    return np.where(falls, -1.0, 1.0)


def needs_plateaus(assays: Assays, settings: Settings) -> bool:
    if any(getattr(settings, name) or settings.constrains(name) for name in ("natural_response", "plateau")):
        return True
    if assays.treated.all():
        return False
    rises, seen = assays.spread(direction(assays, settings)) > 0, assays.proportion
    natural, plateau = (
        rises & (seen > 0) & (settings.natural_response is None),
        ~rises & (seen < 1) & (settings.plateau is None),
    )
    return bool(np.any((natural | plateau) & ~assays.treated))


def _plateau(assays: Assays, settings: Settings, name: str, seen: np.ndarray) -> Plateau:
    """`seen`: the curves whose controls show it."""
    usual, is_shared = float(name == "plateau"), name in settings.shared
    hits, total = (assays.sum(it * ~assays.treated) * seen for it in (assays.y, assays.totals))
    rate = np.full(len(assays), hits.sum() / total.sum()) if is_shared else hits / total
    asked, shown = getattr(settings, name), abs(rate - usual) > 0
    free = np.full(len(assays), True) if asked or settings.constrains(name) else shown & (asked is None)
    if settings.estimator not in ("ml", "pearson") and name not in settings.fixed:
        return Plateau(held := np.where(free, rate, usual), held, held, free)
    guess = (usual + (assays.max if usual else assays.min)(assays.proportion)) / 2
    start = np.clip(np.where(shown, rate, np.nanmedian(guess) if is_shared else guess), 1e-3, 1 - 1e-3)
    lower, upper = (np.where(free, np.clip(it, 0, 1), usual) for it in settings.range_of(name))
    return Plateau(np.clip(start, lower, upper), lower, upper, np.zeros(len(assays), bool))


def plateaus_of(assays: Assays, curve: Curve, settings: Settings, sign: np.ndarray) -> list[Plateau]:
    """Both, or none if the curve runs from 0 to 1."""
    ends = (("natural_response", sign > 0), ("plateau", sign < 0)) if "top" in curve else ()
    return [_plateau(assays, settings, name, seen) for name, seen in ends]


def with_plateaus(setup: Setup, plateaus: list[Plateau]) -> Setup:
    return Setup(setup.anchor, *map(np.column_stack, zip(setup[1:4], *plateaus))) if plateaus else setup


def corrected(assays: Assays, plateaus: list[Plateau]) -> np.ndarray:
    """The proportions, as shares of the way from the natural response to the plateau: Abbott's formula."""
    if not plateaus:
        return assays.proportion
    bottom, top = (assays.spread(it.start) for it in plateaus)
    return np.clip(np.nan_to_num((assays.proportion - bottom) / (top - bottom)), 0, 1)


def explained(assays: Assays, curve: Curve, setup: Setup) -> Assays:
    """Without the controls whose response the model holds at exactly 0 or 1: they are uninformative, or impossible."""
    if (kept := assays.treated).all():
        return assays
    if "top" in curve:
        rises, bottom, top = setup.anchor.sign > 0, curve.index("bottom"), curve.index("top")
        kept = kept | assays.spread(np.where(rises, setup.upper[:, bottom] > 0, setup.lower[:, top] < 1))
    return assays.replace(y=np.where(kept, assays.y, 0.0), total=np.where(kept, assays.totals, 0.0))
