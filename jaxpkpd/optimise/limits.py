"""The search for profile-likelihood limits, for a batch of them at once.

Each limit is where the signed root r = √(2 × the rise of the objective) reaches its critical value, with everything
else fitted again. r is nearly linear in the held value, so a safeguarded secant search needs few fits.
"""

import numpy as np

FOUND, OPEN, AT_BOUND, UNSOLVED, BETTER = range(5)
_MOST_ROUNDS = 40
_FIRST_LEVEL = 0.5  # of the critical value: a point on the way keeps the search on its valley


class LimitSearch:
    """Arrays have an entry for each limit. `x` is the distance from the estimate, in the held quantity's coordinate."""

    critical: np.ndarray
    first: np.ndarray  # about a standard error
    room: np.ndarray  # up to a bound
    farthest: np.ndarray  # a limit beyond it is open
    is_fixed: np.ndarray
    point: np.ndarray  # (limits, members, coordinates): the fit at the farthest distance known to be inside
    drift: np.ndarray  # of that point, per unit of distance

    def fit_at(self, k: np.ndarray, x: np.ndarray, inner: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the limits `k`: the distance reached, twice the objective's rise there, and the point."""
        raise NotImplementedError

    def record(self, k: np.ndarray, x: np.ndarray, rise: np.ndarray) -> None:
        """Hears of every point that was fitted."""

    def distances(self, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """How far the limits are, and their outcomes. `tolerance` is on the root."""
        count = len(self.critical)
        inner, outer = np.zeros(count), np.full(count, np.inf)  # distances known to be inside, and outside
        last_x, last_root, limit = np.zeros(count), np.zeros(count), np.zeros(count)
        outcome = np.where(self.is_fixed, FOUND, np.where(self.room == 0, AT_BOUND, -1))
        x, short = np.minimum(self.first * self.critical * _FIRST_LEVEL, self.room), np.zeros(count)
        for _ in range(_MOST_ROUNDS):
            if not len(k := np.flatnonzero(outcome < 0)):
                break
            reached, rise, point = self.fit_at(k, x[k] + short[k], inner[k])
            root, critical, solved = np.sqrt(np.maximum(rise, 0)), self.critical[k], np.isfinite(rise)
            reached = np.where(solved, reached, x[k])
            short[k] = np.clip(x[k] + short[k] - reached, 0, x[k])
            self.record(k, reached, np.where(solved, rise, np.nan))

            inside = solved & (root < critical)
            onwards = inside & (reached > inner[k])
            self.drift[k[onwards]] = ((point - self.point[k]) / (reached - inner[k])[:, None, None])[onwards]
            self.point[k[onwards]], inner[k[onwards]] = point[onwards], reached[onwards]
            outer[k] = np.where(inside, outer[k], np.minimum(reached, outer[k]))
            secant = reached + (critical - root) * (reached - last_x[k]) / (root - last_root[k])
            last_x[k], last_root[k] = np.where(solved, reached, last_x[k]), np.where(solved, root, last_root[k])
            in_bracket = (secant > inner[k]) & (secant < outer[k])
            fallback = np.where(np.isinf(outer[k]), np.inf, (inner[k] + outer[k]) / 2)
            longest = np.minimum(3 * inner[k] + self.first[k], np.minimum(self.room[k], self.farthest[k]))

            close, collapsed = abs(root - critical) < tolerance, outer[k] - inner[k] < 1e-4 * inner[k]
            cases = {
                BETTER: rise < -0.02,
                FOUND: close | (collapsed & (root > critical) & solved),
                AT_BOUND: inside & (x[k] >= self.room[k]),
                OPEN: inside & (x[k] >= self.farthest[k]),
                UNSOLVED: collapsed,
            }
            outcome[k] = np.select(list(cases.values()), list(cases), -1)
            limit[k] = np.where(close & (abs(secant - reached) < 0.01 * reached), secant, reached)
            x[k] = np.minimum(np.where(in_bracket, secant, fallback), longest)
        outcome = np.where(outcome < 0, UNSOLVED, outcome)
        limit = np.select([outcome == OPEN, outcome == AT_BOUND, outcome == FOUND], [np.inf, np.inf, limit], np.nan)
        return limit, outcome
