"""One curve's objective: the observation models' terms, added up over its doses."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..objective.continuous import Normal, StudentT
from ..objective.counts import binomial_term
from ..objective.likelihood import Evaluation
from ..objective.observation import Measured, Term
from ..objective.space import Space
from ..status import Status, first_of
from ..tracing import Tangent, any_lane, combine, computed_once, partials, vectorisable
from .curve import Anchor, Curve, Shape

CURVE_LANES = 32  # curves in one vectorised chunk
ROBUST_DF = 4.0
_ROUNDING = 4e-16


class Points(NamedTuple):
    """A curve's observations, padded."""

    x: Any
    y: Any
    total: Any  # for a continuous response, how many values y is the mean of; None for one each
    count: Any
    observations: Any


class Problem(NamedTuple):
    points: Points
    anchor: Anchor
    space: Space
    sd: Any = None  # for "squares": the known SD, or minus the least that an estimated one may be


class Sums(NamedTuple):
    value: Array
    gradient: Tangent
    fisher: Tangent  # by pairs of coordinates (i, j), with i ≤ j


def student_loss(residual: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Minus the log density of a robust fit's errors, in NumPy."""
    half = (ROBUST_DF + 1) / 2
    constant = math.lgamma(ROBUST_DF / 2) - math.lgamma(half) + math.log(ROBUST_DF * math.pi) / 2
    return half * np.log1p((residual / scale) ** 2 / ROBUST_DF) + np.log(scale) + constant


def over_points(points: Points, term: Callable[[Array, Array, Any, Array], Any]) -> Any:
    """Σ term(x, y, total, present). Curves that are vectorised together go on until the longest ends."""

    def at(i: Array) -> Any:
        x, y, total = jax.tree.map(lambda it: lax.dynamic_index_in_dim(it, i, keepdims=False), points[:3])
        return term(*computed_once((x, y, total)), i < points.count)

    def add(carry: Any) -> Any:
        return carry[0] + 1, jax.tree.map(jnp.add, carry[1], at(carry[0]))

    first = np.uint32(0)
    zeros = jax.tree.map(lambda it: np.zeros(it.shape), jax.eval_shape(at, first))
    return lax.while_loop(lambda carry: any_lane(carry[0] < points.count), add, (first, zeros))[1]


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss` is one of:

    binomial   minus the log-likelihood, without the binomial coefficients
    firth      that, less ½ log det of the Fisher matrix
    pearson    χ²/2
    line       ½ Σ total × (y − η)², where y is an observed logit and `total` its weight
    squares    RSS/2σ², or (n/2) log RSS if σ is estimated
    normal     minus the log-likelihood, with σ as a coordinate
    robust     minus the log-likelihood of Student's t
    """

    curve: Curve
    loss: str
    empirical: bool = False  # sum the scores' outer products, in place of the Fisher information
    noise: float = 0.0  # changes in the value that are too small to matter, beyond rounding
    has_fisher: ClassVar[bool] = True

    @property
    def fisher_is_hessian(self) -> bool:
        canonical = self.loss == "binomial" and self.curve.link_name == "logit"
        return self.curve.coordinates == ("offset", "slope") and (canonical or self.loss == "line")

    def law(self, shape: Shape, sign: Array, x: Array) -> list[Any]:
        if self.loss == "line":
            return [self.curve.eta(shape, x), None]
        mean, rest = self.curve.response(shape, sign, x)
        return [mean, rest if shape.sd is None else shape.sd]

    def term(self, y: Array, total: Any, law: Sequence[Any]) -> Term:
        if self.loss == "robust":
            with jax.ensure_compile_time_eval():
                model = StudentT(df=ROBUST_DF, additive=1.0)
                constants = model.law(jnp.zeros(()))[2:]
            return model.term(Measured(y), (*law, *constants))
        if self.loss == "normal":
            return Normal(additive=1.0).term(Measured(y), tuple(law))
        if self.loss in ("squares", "line"):
            term, weight = Normal(additive=1.0).term(Measured(y), (law[0], 1.0)), 1.0 if total is None else total
            # Its loss has a constant, beside which the residuals of a close fit would lose their digits.
            return Term(weight * term.slopes[0] ** 2 / 2, (weight * term.slopes[0],), ((jnp.sqrt(weight),),))
        p, q = law
        term = binomial_term(y, total, p, q)
        if self.loss != "pearson":
            return term
        hits, misses = (jnp.where(n > 0, n / share, 0.0) for n, share in ((y, p), (total - y, q)))
        size = jnp.where(total > 0, 2 * total, 1.0)  # χ² = (y²/p + (n − y)²/q)/n − n
        chi_squared = jnp.where(total > 0, ((y * q - (total - y) * p) * -term.slopes[0]) / size, 0.0)
        return Term(chi_squared, ((misses**2 - hits**2) / size,), term.factors)

    def sums(self, point: Sequence[Array], problem: Problem) -> Sums:
        """With J the derivatives of a dose's law by the coordinates, the Fisher matrix is Σ Jᵀ I J."""
        anchor = problem.anchor
        structure: Any = jax.tree.structure(jax.eval_shape(self.curve.shape, point, anchor))
        numbers, by_point = partials(lambda u: jax.tree.leaves(self.curve.shape(u, anchor)), point)
        numbers = computed_once(numbers)

        def one(x: Array, y: Array, total: Any, present: Array) -> Sums:
            def law_at(numbers: list[Array]) -> list[Array]:
                return jax.tree.leaves(self.law(structure.unflatten(numbers), anchor.sign, x))

            law, by_number = partials(law_at, numbers)
            term = self.term(y, total, law)
            rows = [combine([(slope, by_point[i]) for i, slope in row.items()]) for row in by_number]
            rows = computed_once(rows)

            def chain(weights: Sequence[Any]) -> Tangent:
                return combine(
                    [(computed_once(jnp.where(present, w, 0.0)), row) for w, row in zip(weights, rows) if w is not None]
                )

            score, fisher = chain(term.slopes), dict[Any, Any]()
            for vector in [score] if self.empirical else map(chain, term.factors):
                for i, j in itertools.combinations_with_replacement(sorted(vector), 2):
                    fisher[i, j] = fisher[i, j] + vector[i] * vector[j] if (i, j) in fisher else vector[i] * vector[j]
            return Sums(jnp.where(present, term.loss, 0.0), score, fisher)

        def quick(*row: Any) -> Sums:
            return one(*row) if self.loss == "firth" else vectorisable(one, *row)(*row)

        return over_points(problem.points, quick)

    def _with_firths_penalty(self, point: list[Array], problem: Problem) -> Sums:
        """The penalty is over the offset and the slope."""
        i, j = self.curve.index("offset"), self.curve.index("slope")
        structure: list[Any] = []

        def with_penalty(point: list[Array]) -> list[Array]:
            sums = self.sums(point, problem)
            structure.append(jax.tree.structure(sums))
            return [
                -jnp.log(sums.fisher[i, i] * sums.fisher[j, j] - sums.fisher[i, j] ** 2) / 2,
                *jax.tree.leaves(sums),
            ]

        (penalty, *leaves), (pull, *_) = partials(with_penalty, point)
        value, gradient, fisher = structure[0].unflatten(leaves)
        return Sums(value + penalty, {k: slope + pull[k] for k, slope in gradient.items()}, fisher)

    def evaluate(self, point: Array, problem: Problem) -> Evaluation:
        size, count = len(point), problem.points.observations
        value, slopes, pairs = (self._with_firths_penalty if self.loss == "firth" else self.sums)(list(point), problem)
        gradient = jnp.stack([slopes[i] for i in range(size)])
        fisher = jnp.stack(
            [jnp.stack([pairs.get((min(i, j), max(i, j)), 0.0) for j in range(size)]) for i in range(size)]
        )
        noise = 50 * _ROUNDING * (abs(value) + count)
        if self.loss == "squares":
            variance = jnp.where(problem.sd > 0, 0.0, 2 * value / count) + problem.sd**2
            value = jnp.where(problem.sd > 0, value / variance, count / 2 * jnp.log(variance))
            gradient, fisher = gradient / variance, fisher / variance ** (1 + self.empirical)
            noise = _ROUNDING * (10 * abs(value) + count * (10 + abs(problem.points.y[0]) * lax.rsqrt(variance)))
        status = first_of((~jnp.isfinite(value + jnp.sum(gradient)), Status.ZERO_LIKELIHOOD))
        return Evaluation(value, gradient, fisher, noise + self.noise, jnp.array(False), status)
