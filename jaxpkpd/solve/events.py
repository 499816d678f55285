"""The event loop. It scans one subject's records, and between two of them stops at pending doses and at jumps."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import all_of, select
from ..data.dataset import DOSE, RESET
from ..status import Status, failed, first_of, flag
from ..tracing import hoisted
from .doses import Cursor, Train, at, ticks, train_of, upcoming
from .dynamics import Dynamics, Row
from .exposure import Exposure, area_state, highest_point
from .program import Program, Subject
from .steady import linear_steady_state, steady_state
from .way import Control, Motion, Way

_TICK = 2.0**-46  # of the subject's time span
_LEGS = 128  # at least, where the rates curve with time: steps from rest are long, and would pass over a pulse
_NUDGE = 8  # ticks; a jump is closer than this to no time but its own


class Place(NamedTuple):
    motion: Motion
    cursor: Cursor
    exposure: dict[str, Exposure]


class Solution(NamedTuple):
    """NaN if the solve failed."""

    columns: list[Array]  # at each record, before any dose of that record; 0 at padding
    status: Array
    exposure: dict[str, Exposure]


def solve(
    program: Program, values: Sequence[Array], subject: Subject, names: Sequence[str], exposures: Sequence[str] = ()
) -> Solution:
    """The states and outputs in `names`, and the exposure to those in `exposures`, for which see `WithAreas`."""
    loop = EventLoop(program, values, subject, names, exposures)
    end, reported = lax.scan(loop.visit, loop.first_place(), (subject.time, subject.kind, loop.dynamics.rows))
    status = end.motion.control.status
    columns, exposure = jax.tree.map(lambda it: jnp.where(failed(status), jnp.nan, it), (reported, end.exposure))
    return Solution(columns, status, exposure)


class EventLoop:
    def __init__(
        self,
        program: Program,
        values: Sequence[Array],
        subject: Subject,
        names: Sequence[str],
        exposures: Sequence[str] = (),
    ) -> None:
        reads = dict(zip(program.names, [*({i} for i in range(len(program.states))), *program.reads]))
        reported = {i for name in (*names, *exposures) for i in reads[name]}
        program = dataclasses.replace(program, way=program.way.reporting(reported))
        self.program, self.subject, self.way = program, subject, program.way
        self.values, self.names, self.exposures = values, names, exposures
        span = _largest(abs(lax.stop_gradient(subject.time)), abs(lax.stop_gradient(subject.start)), least=0.0)
        span = jnp.where(span > 0, span, 1.0)
        longest_leg = span / _LEGS if program.smooth_in_time else None
        self.dynamics = Dynamics(program, program.skeleton.build(values), subject, longest_leg)
        self.tick, self.unseen = _TICK * span, [i not in reported for i in program.targets]
        self.trains: Train | None = None
        if (doses := subject.doses) is not None:
            if doses.steady is not None and doses.interval is not None:  # a cycle may outlast the records
                self.tick = _largest(_TICK * lax.stop_gradient(doses.interval), self.tick)
            self.trains = lax.map(self._train, doses)
        self.has_pending = self.trains is not None and self.trains.key is not None
        self.report = hoisted(functools.partial(self.dynamics.report, names), *self.dynamics.example)

    def visit(self, place: Place, record: tuple[Array, Array, Row]) -> tuple[Place, list[Array]]:
        """Move on to a record, report there, and take up its dose."""
        time, kind, row = record

        def work(carry: tuple[Place, list[Array]]) -> tuple[Place, list[Array]]:
            place = self.arrive(carry[0], time, kind, row)
            reported = self.report(place.motion.t, row, place.motion.y)
            return self.dose(place, kind, row), [jnp.where(kind > 0, value, 0.0) for value in reported]

        return self.way.if_needed(kind > 0, work, (place, [jnp.zeros(())] * len(self.names)))

    def _train(self, dose: Any) -> Train:
        time, row = at((self.subject.time, self.dynamics.rows), dose.record)
        if dose.steady is not None:  # a constant infusion has no interval, and any will do for its cycle
            interval = 0.0 if dose.interval is None else dose.interval
            dose = dose._replace(interval=jnp.where((dose.steady > 0) & (interval == 0), self.tick / _TICK, interval))
        return train_of(dose, time, self.dynamics.dosing(time, row), self.tick, self.unseen)

    def first_place(self) -> Place:
        dynamics, start = self.dynamics, self.subject.start
        y = dynamics.initial(dynamics.first_row)
        finite = all_of(jnp.all(jnp.isfinite(value)) for value in (*self.values, *y))
        # atol is meant for amounts of 1 and more. A dose in moles would be lost below it.
        amounts = [] if self.subject.doses is None else [self.subject.doses.amount]
        unit = jnp.ones(())
        for sizes in lax.stop_gradient([*amounts, *y]):
            unit = -_largest(jnp.where(abs(sizes) > 0, -abs(sizes), -1.0), -unit, least=-1.0)
        atol = self.program.atol * unit
        if self.subject.smallest is not None:  # it must be resolved, however far down a tail it lies
            atol = jnp.clip(10 * self.way.rtol * lax.stop_gradient(self.subject.smallest), 1e-280, atol)
        status = first_of((~finite, Status.BAD_PARAMETER))
        control = Control(status, jnp.int32(self.way.max_steps), jnp.full((), np.inf, float), atol)
        cache = self.way.empty_cache(dynamics.field(dynamics.first_row), start, y) if y else ()
        cursor = Cursor(jnp.int32(0), jnp.int32(0), jnp.zeros(()), jnp.int32(0))
        none_yet = Exposure(jnp.full((), -np.inf, float), start, jnp.zeros(()))
        return Place(Motion(start, y, control, cache), cursor, dict.fromkeys(self.exposures, none_yet))

    def arrive(self, place: Place, time: Array, kind: Array, row: Row) -> Place:
        """Move on to a record, or start afresh there if it is a reset."""
        reset = kind & RESET > 0
        travels = (kind > 0) & ~reset
        until = jnp.where(travels, time, place.motion.t)
        key = jnp.where(travels, ticks(time, self.tick), -np.inf)
        motion, cursor, exposure = self.travel(self.way, place, self.trains, until, key, row)
        if self.program.has_resets:
            t, y = select(reset, (time, self.dynamics.initial(row)), (motion.t, motion.y))
            motion, cursor = (
                motion._replace(t=t, y=y),
                cursor._replace(first=jnp.where(reset, cursor.seen, cursor.first)),
            )
        return Place(motion, cursor, exposure)

    def travel(
        self, way: Way, place: Place, trains: Any, until: Array, key: Array, row: Row, base_rates: Sequence[Array] = ()
    ) -> Place:
        """Advance to `until`, stopping at each dose event up to `key` and at each jump of the rates."""
        dynamics, nudge = self.dynamics, _NUDGE * self.tick
        if not self.program.states:
            return place._replace(motion=place.motion._replace(t=until))

        def leg(carry: tuple[Place, Array]) -> tuple[Place, Array]:
            motion, cursor, exposure = carry[0]
            rates: list[Array] = []
            stop, window, due, jumps = until, None, jnp.array(False), jnp.array(False)
            if self.has_pending:
                event, rates, first = upcoming(trains, cursor, len(self.program.targets), way.loop)
                due, cursor = event.key <= key, cursor._replace(first=first)
                stop, rates = (
                    jnp.where(due, event.time, until),
                    [*map(jnp.add, rates, base_rates), *rates[len(base_rates) :]],
                )
            if dynamics.jumps:  # a jump at the time of another event comes first, so that it keeps its derivative
                just_after = lax.stop_gradient(motion.t) + nudge
                jump = dynamics.next_jump(just_after, row)
                jumps, window = jump <= stop + nudge, (just_after, lax.stop_gradient(jump) - nudge)
                stop, due = jnp.where(jumps, jump, stop), due & ~jumps
            field, start = dynamics.field(row, rates, window), motion
            motion = way.advance(field, start, stop)
            for name, so_far in exposure.items():
                peak, time = highest_point(dynamics.curve(name, row), field, way.forward(), start, stop)
                higher = (key > -np.inf) & (peak > so_far.peak + 10 * way.precision * abs(peak))
                area = so_far.area + motion.y[i := self.program.states.index(area_state(name))] - start.y[i]
                exposure = exposure | {name: Exposure(*select(higher, (peak, time), so_far[:2]), area)}
            motion = motion._replace(control=way.refill(motion.control, (key > -np.inf) & ~jumps))
            if self.has_pending:
                motion = motion._replace(y=dynamics.give(motion.y, event.compartment, jnp.where(due, event.bolus, 0.0)))
                cursor = select(due, cursor._replace(key=event.key, stream=event.stream), cursor)
            if dynamics.jumps:
                spent = jumps & (motion.control.steps_left <= 0)
                motion = _flagged(motion, spent, Status.TOO_MANY_STEPS)
            return Place(motion, cursor, exposure), (due | jumps) & (motion.control.status == Status.OK)

        if not self.has_pending and not dynamics.jumps:
            return leg((place, jnp.array(True)))[0]
        place, cut_short = way.loop(lambda carry: carry[1], leg, (place, jnp.array(True)))
        return place._replace(motion=_flagged(place.motion, cut_short, Status.TOO_MANY_STEPS))

    def dose(self, place: Place, kind: Array, row: Row) -> Place:
        """Take up a record's dose, if it has one."""
        if self.trains is None:
            return place
        motion, cursor, exposure = place
        dosed, train = kind & DOSE > 0, at(self.trains, cursor.seen)
        motion = _flagged(motion, dosed & ~train.sound, Status.BAD_DOSE)
        if not self.has_pending:
            y = self.dynamics.give(motion.y, train.compartment, jnp.where(dosed, train.bolus, 0.0))
            return Place(motion._replace(y=y), cursor._replace(seen=cursor.seen + dosed), exposure)
        taken_up = Cursor(cursor.first, cursor.seen + 1, ticks(motion.t, self.tick), 2 * cursor.seen - 1)
        if train.steady is not None:
            wanted = dosed & (train.steady > 0) & (motion.control.status == Status.OK)
            motion = self.way.if_needed(wanted, lambda motion: self.settle(motion, train, row, wanted), motion)
            taken_up = taken_up._replace(
                first=jnp.where((train.steady > 0) & (train.steady != 2), cursor.seen, cursor.first)
            )
        return Place(motion, select(dosed, taken_up, cursor), exposure)

    def settle(self, motion: Motion, train: Any, row: Row, wanted: Array) -> Motion:
        """Put the state where it would be had `train` been running for ever."""
        program, now = self.program, ticks(motion.t, self.tick)
        row = [
            covariate._replace(before=covariate.at, slope=jax.tree.map(jnp.zeros_like, covariate.slope))
            for covariate in row
        ]
        initial = self.dynamics.initial(row)
        moving = [i for i in range(len(initial)) if i not in program.inert]
        base_rates = []
        if train.rate is not None:
            constant = jnp.where(train.is_constant, train.rate, 0.0)
            base_rates = [jnp.where(train.compartment == code, constant, 0.0) for code in range(len(program.targets))]
        endless = jax.tree.map(lambda x: x[None], train._replace(arrivals=jnp.full((), np.inf, float)))
        until, key = (
            jnp.where(wanted, motion.t + train.interval, motion.t),
            jnp.where(wanted, now + train.period - 1, -np.inf),
        )

        def filled(part: Sequence[Array]) -> list[Array]:
            return [dict(zip(moving, part)).get(i, value) for i, value in enumerate(initial)]

        def cycle(part: list[Array], way: Way) -> tuple[list[Array], Array]:
            start = Place(motion._replace(y=filled(part)), Cursor(jnp.int32(0), jnp.int32(1), now, jnp.int32(-1)), {})
            end = self.travel(way, start, endless, until, key, row, base_rates).motion
            return [end.y[i] for i in moving], end.control.status

        guess = [initial[i] for i in moving]
        if program.linear and not self.way.has_adjoint:
            part, status = linear_steady_state(cycle, guess, self.way)
        else:
            part, status = steady_state(cycle, guess, self.way, motion.control.atol, wanted)
        status = flag(status, np.bool_(not set(program.targets) & set(moving)), Status.NO_STEADY_STATE)
        y = [
            jnp.where(train.steady == 2, old + new - base, new)
            for old, new, base in zip(motion.y, filled(part), initial)
        ]
        return _flagged(motion._replace(y=select(wanted, y, motion.y)), wanted, status)


def _flagged(motion: Motion, condition: Array, code: Any) -> Motion:
    return motion._replace(control=motion.control._replace(status=flag(motion.control.status, condition, code)))


def _largest(array: Array, start: Array, least: float = 1e-200) -> Array:
    """The maximum, as a loop: a long reduction would keep the solve out of one kernel."""
    start = jnp.maximum(start, least)
    return (
        lax.scan(lambda best, x: (jnp.maximum(best, x), None), start, array)[0]
        if array.ndim
        else jnp.maximum(start, array)
    )
