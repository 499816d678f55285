"""The one driver. On concrete values it uses every core, regroups and retries; under a trace it is a plain loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from tqdm import tqdm

from ..arrays import is_traced
from ..status import Status
from .blocks import core_count, run_blocks
from .task import LANES, Common, flatten, put, take
from .traced import run_traced

_FIRST_ROUND = 5  # iterations; most fits need about this many


class Estimator(Protocol):
    """An iteration on one subject's problem. Its state has a `status`, RUNNING until it ends. Hashes by value."""

    def init(self, problem: Any) -> Any: ...

    def step(self, state: Any, problem: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Init:
    estimator: Estimator

    def __call__(self, problem: Any) -> Any:
        return self.estimator.init(problem)


@dataclasses.dataclass(frozen=True)
class _Steps:
    estimator: Estimator

    def __call__(self, state: Any, problem: Any, most: Any) -> Any:
        def going(carry: Any) -> Any:
            return (carry[0] < most) & (carry[1].status == Status.RUNNING)

        def step(carry: Any) -> Any:
            return carry[0] + 1, self.estimator.step(carry[1], problem)

        return jax.lax.while_loop(going, step, (np.int32(0), state))[1]


@dataclasses.dataclass(frozen=True)
class Driver:
    """Arguments have subjects on their first axis, unless marked `Common`."""

    cores: int | None = None
    progress: bool = True
    native_derivatives: bool = False  # JAX differentiates the function itself, as a diffrax adjoint needs

    def bar(self, total: int | None, unit: str) -> Any:
        """Shown on a terminal or in a notebook, once the work has taken a while."""
        return tqdm(total=total, unit=unit, delay=2, leave=False, disable=None if self.progress else True)

    def quiet(self) -> "Driver":
        return dataclasses.replace(self, progress=False)

    def map(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function` for each subject. Results that come from `Padded` arguments may have more padding."""
        task, leaves, paddings = flatten(function, args)
        if is_traced(leaves):
            return _vmapped(task, *leaves) if self.native_derivatives else run_traced(task, leaves)
        with self.bar(task.count(leaves), " subjects") as bar:
            return run_blocks(task, leaves, paddings, core_count(self.cores), bar.update)

    def init(self, estimator: Estimator, problem: Any) -> Any:
        return self.quiet().map(_Init(estimator), problem)

    def iterate(self, estimator: Estimator, problem: Any) -> Any:
        """Each subject's final state."""
        inner, steps, no_limit = self.quiet(), _Steps(estimator), Common(np.int32(2**31 - 1))
        state = self.init(estimator, problem)
        if is_traced(state):
            return inner.map(steps, state, problem, no_limit)
        # A chunk runs until its slowest subject ends, so those still running are regrouped between rounds.
        running, spent = np.arange(len(state.status)), 0
        with self.bar(len(running), " subjects") as bar:
            while len(running):
                most = max(1, spent // 3) if spent else _FIRST_ROUND
                limit = Common(np.int32(most)) if len(running) > 2 * LANES * core_count(self.cores) else no_limit
                put(state, running, inner.map(steps, *take((state, problem), running), limit))
                still = running[state.status[running] == Status.RUNNING]
                bar.update(len(running) - len(still))
                running, spent = still, spent + most
        return state


def repeat(going: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, traced: bool) -> Any:
    """A loop around calls of the driver."""
    if traced:
        return jax.lax.while_loop(going, body, state)
    while going(state):
        state = body(state)
    return state


_vmapped = jax.jit(lambda task, *leaves: task.vmapped()(*leaves), static_argnums=0)


def with_retries(
    run: Callable[[Any, Any], Any], programs: Sequence[Any], args: Any, stalled: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """`run(program, args)`, with the subjects that stall passed on to the next program, compiled only then.

    Returns the results, and for each subject the position of the program that gave them.
    """
    results = run(programs[0], args)
    used = np.zeros(len(stalled(results)), np.int8)
    for position, program in enumerate(programs[1:], 1):
        if not len(subjects := np.flatnonzero(stalled(results))):
            break
        put(results, subjects, run(program, take(args, subjects)))
        used[subjects] = position
    return results, used
