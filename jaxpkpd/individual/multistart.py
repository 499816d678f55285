"""Several starts for every group, as one batch."""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import namespace
from ..batch.task import take
from ..objective.space import LINEAR, LOG, Space
from ..status import Status
from .optimum import Finder, Optimum, changed

_SEED = 0
_WIDEST = 2.5  # the SD of the last starts' scatter: a factor of 12 on the log scale
_CLEARLY_BETTER = 1e-3  # otherwise the earlier start wins, so a tie stays on the user's side


class Rivals(NamedTuple):
    """Where each start ended: (subjects, starts, ...) arrays."""

    point: Any
    excess: Any  # the objective there, less the best; infinite unless it converged


def _prior_centre(space: Space) -> Any:
    """The centre of each entry's normal prior in its own coordinate, or else its start."""
    xp, has_prior = namespace(space), space.weight > 0
    logarithm = xp.where((space.scale == LOG) & (space.mean > 0), xp.log(abs(space.mean) + 1e-300), space.start)
    from_value = xp.where(space.scale == LINEAR, space.mean / space.unit, logarithm)
    return xp.where(has_prior, xp.where(space.on_value, from_value, space.mean), space.start)


def _starts(space: Space, count: int, scattered: np.ndarray) -> Any:
    """(starts, subjects, entries). The first is as given and the second is the priors' centre; the rest scatter."""
    xp, centre, order = namespace(space), _prior_centre(space), np.arange(count)[:, None, None]
    draws = np.random.default_rng(_SEED).standard_normal((count, space.start.shape[1]))
    draws[1::2] = -draws[0::2][: count // 2]
    offsets = (draws * np.linspace(1, _WIDEST, count)[:, None] * scattered)[:, None, :]
    spread = xp.where(space.scale == LINEAR, xp.minimum(0.5, (space.upper - space.lower) / 4), 1.0)
    spread = xp.where(space.on_value, spread, spread / xp.maximum(space.weight, 1.0))
    unmoved = (order == 0) | ((order == 1) & (centre != space.start)[None])
    origins = xp.where(order % 2 == 1, centre[None], space.start[None])
    return xp.clip(origins + xp.where(unmoved, 0.0, spread[None] * offsets), space.lower[None], space.upper[None])


def from_many_starts(finder: Finder, problem: Any, count: int, scattered: np.ndarray) -> tuple[Optimum, Rivals]:
    """The best optimum of each group. `scattered` marks the entries whose starts vary."""
    subjects = len(problem.space.start)
    starts = _starts(problem.space, count, scattered).reshape(count * subjects, len(scattered))
    wide = changed(take(problem, np.tile(np.arange(subjects), count)), start=starts)
    found = finder(wide)
    xp, scores = namespace(found), finder.score(found, wide.space).reshape(count, -1)
    converged = finder.by_group(found.status == Status.OK).all(axis=1).reshape(count, -1)
    # Two failures outrank any optimum: a collapsed SD shows that there is no maximum, and if the given start is
    # stiff, the group must go to a stiff solver rather than settle for what the other starts can reach.
    collapsed = finder.by_group(found.status == Status.SD_COLLAPSED).any(axis=1).reshape(count, -1)
    stiff = finder.leaders(finder.stalled(found)).reshape(count, -1) & (np.arange(count) == 0)[:, None]
    scores = xp.where(collapsed | stiff, -np.inf, scores)
    near_best = scores <= scores.min(axis=0)[None] + _CLEARLY_BETTER
    rank = xp.where(near_best, xp.where(converged, 0, count), 2 * count) + np.arange(count)[:, None]
    winner = rank.min(axis=0) % count
    excess = xp.where(converged, scores - xp.take_along_axis(scores, winner[None], axis=0), np.inf)
    rivals = Rivals(
        found.point.reshape(count, subjects, len(scattered)).swapaxes(0, 1), excess.T.repeat(finder.size, 0)
    )
    return take(found, winner.repeat(finder.size) * subjects + np.arange(subjects)), rivals
