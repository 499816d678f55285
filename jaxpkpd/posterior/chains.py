"""All chains of all groups as one batch: starting them, tuning them, and running each group until it has converged."""

from typing import NamedTuple

import jax
import numpy as np

from ..batch.task import Common, put, take
from ..mcmc.density import Local, Order
from ..mcmc.frame import refined
from ..mcmc.kernels import State
from ..status import Status
from .draws import Draws, Sampling, Start, Watch, figures_of, mixing_of
from .target import Batch
from .transitions import STRETCH, Chain, Counts, Plan, Stretch, Trace

RHAT = 1.01
_DIVERGENT, _FAILED, _STALLED = 0.005, 0.02, 0.002  # the shares of transitions that are tolerated
_LONGEST_REACH = 10.0
_EVALUATIONS = 16  # for each of `max_iterations`; long trajectories count against the limit too


class _Kept(NamedTuple):
    """The first fields of `Draws`."""

    position: np.ndarray
    log_density: np.ndarray
    divergent: np.ndarray
    values: np.ndarray


class _Chains:
    """Arrays are (groups, chains, ...), and change in place."""

    def __init__(self, batch: Batch, stretch: Stretch, start: Start, count: int, lanes: int) -> None:
        self.batch, self.stretch, self.count, self.lanes = batch, stretch, count, lanes
        kernel, (groups, size), generators = stretch.kernel, start.frame.centre.shape, batch.generators()
        self.plan = Plan(
            jax.tree.map(np.array, start.frame),
            np.full(groups, kernel.effort),
            np.full(groups, kernel.acceptance),
            np.ones(groups),
            start.modes,
            start.precisions,
            start.walls,
        )
        z = np.stack([it.standard_normal((count, size)) for it in generators])
        z, centres = z * min(1.5, np.sqrt(12 / size)), _origins(start, count)
        # No solve is spent on the start. Its log-density is put low, so the first sound proposal is accepted.
        value = np.repeat(start.value[:, None] - size - 40, count, axis=1)
        local = Local(value, -z, np.tile(np.eye(size), (groups, count, 1, 1)) if kernel.order == Order.METRIC else None)
        self.origin, first = start.frame.whitened(centres), kernel.first_step_size(size)
        self.chain = Chain(
            np.stack([it.integers(2**32, size=(count, 2), dtype=np.uint32) for it in generators]),
            State(self.origin + z, local.up_to(kernel.order)),
            np.full((groups, count, *np.shape(first)), first),
            Counts(*np.zeros((len(Counts._fields), groups, count))),
        )

    def run(self, groups: np.ndarray, draws: int, tuning: bool = False) -> Trace:
        # A chunk keeps the pace of its slowest chain, so groups with like trajectories go together.
        step_size = self.chain.step_size[groups].reshape(len(groups), -1).mean(axis=1)
        order = np.argsort(self.plan.reach[groups] / step_size, kind="stable")
        rows, traces = groups[order].repeat(self.count), []
        plan, chain = take(self.plan, rows), jax.tree.map(np.concatenate, take(self.chain, groups[order]))
        for _ in range(-(-draws // STRETCH)):
            chain, trace = self.batch.map(self.stretch, rows, chain, plan, Common(tuning), lanes=self.lanes)
            traces.append(trace)

        def by_group(array: np.ndarray) -> np.ndarray:
            return array.reshape(len(groups), self.count, *array.shape[1:])[np.argsort(order)]

        put(self.chain, groups, jax.tree.map(by_group, chain))
        if tuning:  # the chains of a group are alike, so together they know the step size better
            self.chain.step_size[groups] = np.exp(np.log(self.chain.step_size[groups]).mean(axis=1, keepdims=True))
        return jax.tree.map(lambda *parts: by_group(np.concatenate(parts, axis=1)[:, :draws]), *traces)

    def refine(self, groups: np.ndarray, seen: State) -> None:
        """Fit the frame to these draws."""
        if self.stretch.kernel.order == Order.METRIC:
            return
        z, gradient = jax.tree.map(lambda it: it.reshape(len(groups), -1, it.shape[-1]), (seen.z, seen.local.gradient))
        modes, (old, state) = take(self.plan.modes, groups), take((self.plan.frame, self.chain.state), groups)
        several = groups < 0 if modes is None else np.isfinite(modes.log_mass[..., 1:]).any(axis=(1, 2))
        new, widest = refined(old, z, gradient if self.plan.walls is None else None, several)
        widest = np.where(several, 1.25 * self.plan.reach[groups], widest)  # their spread does not tell, so try longer
        put((self.plan.frame, self.plan.reach), groups, (new, np.minimum(widest, _LONGEST_REACH)))
        self.chain.state.z[groups] = new.whitened(old.position(state.z))
        if gradient is not None:
            pulled = new.factor.transposed_times(old.inverse.transposed_times(state.local.gradient))
            self.chain.state.local.gradient[groups] = pulled

    def warm_up(self, draws: int) -> None:
        """Tune the step size throughout. After a stretch to settle, refine the frame twice."""
        groups, third = np.arange(len(self.origin)), -(-(draws - STRETCH) // 3)
        self.run(groups, 1, tuning=True)
        # Where the posterior is far from normal, a chain may have begun outside it. It starts again from its mode.
        if len(stuck := np.flatnonzero((lost := self.chain.counts.acceptance < 0.5).any(axis=1))):
            self.chain.state.z[lost] = self.origin[lost]
            if self.chain.state.local.gradient is not None:
                self.chain.state.local.gradient[lost] = 0
            self.chain.step_size[stuck] = self.stretch.kernel.first_step_size(self.origin.shape[2]) / 10
            self.run(stuck, 1, tuning=True)
        if third > 0:
            for _ in range(2):
                self.refine(groups, self.run(groups, third, tuning=True).state)
            self.run(groups, third, tuning=True)
        for count in self.chain.counts:
            count[...] = 0


def _origins(start: Start, count: int) -> np.ndarray:
    """(groups, chains, size): the chains take turns among the modes."""
    origins = np.repeat(start.frame.centre[:, None], count, axis=1)
    if start.modes is not None:
        found = np.isfinite(start.modes.log_mass).sum(axis=2)
        turn = np.arange(count)[None, None] % found[..., None]
        own = np.take_along_axis(start.modes.centre, turn[..., None], axis=2).swapaxes(1, 2)
        origins[..., -own[0, 0].size :] = own.reshape(len(origins), count, -1)
    if start.others is not None:
        others = start.others[:, : count - 1]
        origins[:, count - others.shape[1] :] = others
    return origins


def _until_converged(chains: _Chains, settings: Sampling, watch: Watch) -> Draws:
    """Each round doubles the run of the groups that fall short, and thins it to the same number of draws."""
    running, length, cores = np.arange(len(chains.origin)), int(settings.draws or 0), chains.batch.cores
    plan, effort = chains.plan, chains.stretch.kernel.effort

    def more(groups: np.ndarray, draws: int) -> tuple[Trace, _Kept]:
        trace = chains.run(groups, draws)
        z = trace.state.z
        position = take(plan.frame, groups).position(z.reshape(len(groups), -1, z.shape[3])).reshape(z.shape)
        return trace, _Kept(position, trace.state.local.value, trace.divergent, watch(position, groups))

    trace, kept = more(running, length)
    mixing, status = np.empty((len(running), kept.values.shape[3], 3)), np.zeros(len(running), np.int32)
    while True:
        mixing[running] = found = mixing_of(kept.values[running], cores)
        counts = Counts(*(it[running].sum(axis=1) for it in chains.chain.counts))
        divergent = kept.divergent[running].mean(axis=(1, 2))
        stuck = (np.ptp(kept.position[running], axis=2) == 0).any(axis=(1, 2))
        unmixed = stuck | (found[..., :2] < settings.ess).any(axis=(1, 2)) | (found[..., 2] > RHAT).any(axis=1)
        status[running] = np.select(
            [unmixed, divergent > _DIVERGENT, counts.failed > _FAILED * counts.transitions],
            [Status.CHAINS_NOT_CONVERGED, Status.DIVERGENCES, Status.MANY_FAILED_SOLVES],
        )
        room = 2 * length * plan.thin[running] <= settings.max_iterations * effort
        room &= 2 * counts.evaluations <= _EVALUATIONS * settings.max_iterations * effort * chains.count
        again = np.flatnonzero((unmixed | (divergent > _DIVERGENT)) & room)
        if not len(running := running[again]):
            break
        # The draws so far are a long warm-up. Divergences call for shorter steps.
        plan.acceptance[running] += (1 - plan.acceptance[running]) * 0.6 * (divergent[again] > _DIVERGENT / 5)
        chains.refine(running, take(trace.state, again))
        chains.run(running, STRETCH, tuning=True)
        plan.thin[running] *= 2
        trace, new = more(running, length - length // 2)
        for whole, part in zip(kept, new):
            whole[running] = np.concatenate([whole[running][:, :, 1::2], part], axis=2)

    counts = Counts(*(it.sum(axis=1) for it in chains.chain.counts))
    figures = figures_of(
        len(status),
        iterations=counts.transitions / chains.count,
        thinning=plan.thin,
        acceptance=counts.acceptance / counts.transitions,
        step_size=chains.chain.step_size.reshape(len(status), -1).mean(axis=1),
        evaluations=counts.evaluations,
        divergences=kept.divergent.sum(axis=(1, 2)),
        failed_solves=counts.failed,
    )
    return Draws._make([*kept, mixing, status, counts.stalled > _STALLED * counts.transitions, figures])


def run_chains(batch: Batch, start: Start, stretch: Stretch, settings: Sampling, watch: Watch, lanes: int) -> Draws:
    chains = _Chains(batch, stretch, start, settings.chains, lanes)
    chains.warm_up(settings.warmup)
    return _until_converged(chains, settings, watch)
