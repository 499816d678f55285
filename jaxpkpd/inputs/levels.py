"""The typical size of each input, which is its unit and its start."""

import dataclasses

import numpy as np
from jax import Array

from ..batch.nested import across, map_chunks
from ..batch.task import Common
from ..mcmc.density import Order, status_of
from ..status import Status
from .objective import InputObjective, Setup
from .problem import InputProblem


def _at_levels(problem: InputProblem, levels: list[np.ndarray]) -> InputProblem:
    amounts = [
        np.nan_to_num(abs(level) * piece.each("length"), nan=np.inf) for level, piece in zip(levels, problem.pieces)
    ]
    curves = [curve._replace(level=level) for curve, level in zip(problem.setup.curves, levels)]
    return problem._replace(
        setup=problem.setup._replace(curves=curves, amount=np.minimum(np.min(amounts, axis=0), 1.0))
    )


@dataclasses.dataclass(frozen=True)
class _ByLevel:
    """The log-likelihood with the curves' levels multiplied by each row of `factors`."""

    objective: InputObjective

    def __call__(self, factors: Array, x: Array, setup: Setup) -> Array:
        def scaled(factor: Array) -> Array:
            curves = [curve._replace(level=curve.level * it) for curve, it in zip(setup.curves, factor)]
            trial = setup._replace(curves=curves, amount=setup.amount * abs(factor).min())
            return self.objective.likelihood(x, trial, Order.VALUE).value

        return across(scaled, factors)


def at_the_best_levels(problem: InputProblem) -> InputProblem:
    """Each curve's level is the constant that fits best, so that nothing later depends on the data's units."""
    levels = []
    for piece in problem.pieces:
        guess = piece.each("dose") / piece.each("length")
        level = (
            np.where(guess > 0, guess, 1.0) if piece.setting.start is None else np.full(len(guess), piece.setting.start)
        )
        levels.append(level.astype(float))
    unknown = np.array([piece.setting.start is None for piece in problem.pieces])
    # All curves together from far off, and then each by itself.
    rounds = [
        (unknown, 100.0),
        *((it, step) for step in (3.0, 1.2) for it in np.eye(len(unknown), dtype=bool)[unknown]),
    ]
    signed = np.array([not piece.setting.is_positive for piece in problem.pieces])
    powers = np.tile(sorted(range(-8, 8), key=abs), 1 + signed.any())  # a tie leaves the level as it is
    stalled = False
    for which, step in rounds if unknown.any() else ():
        signs = np.where((np.arange(len(powers)) >= 16)[:, None] & which & signed, -1, 1)
        factors, setup = signs * step ** (powers[:, None] * which), _at_levels(problem, levels).setup
        cores = problem.study.driver.cores
        values = map_chunks(_ByLevel(problem.objective), Common(factors), problem.start, setup, cores=cores, lanes=1)
        # Where no input fits best, the level is the largest that fits about as well.
        good = values >= (most := values.max(axis=1, keepdims=True)) - 0.01 * (1 + abs(most))
        best = np.where(good.all(axis=1), 0, np.where(good, powers, -99).argmax(axis=1))
        levels = [level * it for level, it in zip(levels, factors[best].T)]
        beside = abs(powers[None] - powers[best, None]) <= 1
        stalled = bool(np.any(beside & (status_of(values) == Status.TOO_MANY_STEPS)))
    if stalled and len(problem.objectives) > 1:  # the model is stiff where it matters, and not only at absurd levels
        return at_the_best_levels(problem._replace(objectives=problem.objectives[1:]))
    for level, at in zip(levels, problem.objective.spans()):
        problem.start[:, at] *= np.sign(level)[:, None]
        level[:] = abs(level)
    for level, piece in zip(levels, problem.pieces):  # it must lie inside the bounds, for a start that does
        lower, upper = piece.setting.bounds
        inset = 0.05 * min(upper - lower, abs(lower) or np.inf, abs(upper) or np.inf)
        if upper > 0 and np.isfinite(inset):
            level[:] = np.clip(level, lower + inset, upper - inset)
    return _at_levels(problem, levels)
