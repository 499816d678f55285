"""The one driver. On concrete values it uses every core, regroups and retries; under a trace it is a plain loop."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from tqdm import tqdm

from ..arrays import is_traced, namespace
from ..status import Status
from .blocks import run_blocks
from .engine import fits_kernel
from .hosts import over_hosts
from .parts import in_parts
from .place import Place, place_for
from .running import current
from .task import LANES, Common, flatten, put, round_up, row_count, take
from .traced import run_traced

_FIRST_ROUND = 5  # iterations; most fits need about this many
_NO_LIMIT = Common(np.int32(2**31 - 1))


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
    rows: int = 0  # the size of batch that decides the place, where this one is part of a larger
    places: set[Place] = dataclasses.field(default_factory=set, compare=False)  # where its heavy work ran

    def __getstate__(self) -> dict[str, Any]:
        """A device cannot be pickled."""
        return vars(self) | {"places": set()}

    def bar(self, total: int | None, unit: str) -> Any:
        """Shown on a terminal or in a notebook, once the work has taken a while."""
        return tqdm(total=total, unit=unit, delay=2, leave=False, disable=None if self.progress else True)

    def quiet(self) -> "Driver":
        return dataclasses.replace(self, progress=False)

    def describe(self, way: str) -> str:
        """`way`, and where it ran if that was not simply on the CPU's cores."""
        return "; ".join([way, *sorted(filter(None, map(str, self.places)))])

    def map(self, function: Callable[..., Any], *args: Any, heavy: bool = False) -> Any:
        """`function` for each subject. Results that come from `Padded` arguments may have more padding.

        `heavy` work is worth a GPU kernel.
        """
        if is_traced(args):
            return self._map_traced(function, args, heavy)

        def here(args: Any) -> Any:
            task, leaves, paddings = flatten(function, args)
            rows = max(self.rows, count := task.count(leaves))
            with self.bar(count, " subjects") as bar:
                found, places = run_blocks(task, leaves, paddings, place_for(rows, heavy), self.cores, rows, bar.update)
            self.places.update(places if heavy else ())
            return found

        return over_hosts(here, args)

    def _map_traced(self, function: Callable[..., Any], args: Any, heavy: bool) -> Any:
        """The caller's trace decides the device."""
        task, leaves, paddings = flatten(function, args)
        if self.native_derivatives:
            return _vmapped(task, *leaves)
        if heavy and current().kernel and (place := place_for(task.count(leaves), heavy)).kernel:
            longer = [_padded(leaf, it.fill) if it else leaf for leaf, it in zip(leaves, paddings)]
            specs = [(it.shape, np.dtype(float) if it.dtype.kind == "f" else it.dtype) for it in longer]
            with jax.enable_x64(True):
                if fits_kernel(task.as_kernel(True), specs):
                    task, leaves = task.as_kernel(True), longer
                    self.places.add(dataclasses.replace(place, devices=place.devices[:1]))
        return run_traced(task, leaves)

    def in_parts(self, run: Callable[[Any], Any], args: Any, size: int, about: Callable[[], Any]) -> Any:
        """See `parts.in_parts`."""
        if is_traced(args):
            return run(args)
        count = row_count(args)
        with (self if count > size else self.quiet()).bar(count, " in all") as bar:
            return in_parts(run, args, size, about, bar.update)

    def init(self, estimator: Estimator, problem: Any) -> Any:
        return self.quiet().map(_Init(estimator), problem)

    def iterate(self, estimator: Estimator, problem: Any) -> Any:
        """Each subject's final state."""
        if is_traced(problem):
            return self.map(_Steps(estimator), self.init(estimator, problem), problem, _NO_LIMIT, heavy=True)
        return over_hosts(functools.partial(self._in_rounds, estimator), problem)

    def _in_rounds(self, estimator: Estimator, problem: Any) -> Any:
        """A chunk runs until its slowest subject ends, so those still running are regrouped between rounds."""
        state = self.init(estimator, problem)
        running, spent = np.arange(len(state.status)), 0
        inner, place = dataclasses.replace(self, progress=False, rows=len(running)), place_for(len(running), True)
        at_once = place.width(len(running)) if place.is_wide else 2 * LANES * place.workers(self.cores)
        with self.bar(len(running), " subjects") as bar:
            while len(running):
                most = max(1, spent // 3) if spent else _FIRST_ROUND
                limit = Common(np.int32(most)) if len(running) > at_once * len(place.devices) else _NO_LIMIT
                put(state, running, inner.map(_Steps(estimator), *take((state, problem), running), limit, heavy=True))
                still = running[state.status[running] == Status.RUNNING]
                bar.update(len(running) - len(still))
                running, spent = still, spent + most
        return state


def _padded(leaf: Any, fill: Any) -> Any:
    """A kernel would write out a short loop over the records, and take long to compile."""
    widths = (0, 0), (0, round_up(leaf.shape[1]) - leaf.shape[1])
    return namespace(leaf).pad(leaf, widths, constant_values=fill)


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
