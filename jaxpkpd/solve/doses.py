"""Doses that act later than their record: lagged doses, repeats, and the ends of infusions.

Each dose record is a train of arrivals at `start + k × interval`. Nothing is queued or sorted. A cursor remembers
the last event, and arithmetic on the unfinished trains gives the next event and the infusions now running.

Events are ordered by whole-number keys, which count ticks of about 1e-14 of the subject's time span, because a
rounding error in a comparison of times could give a dose twice or never. Keys also settle ties with a record: a
lagged dose's keys err early, so an observation at its arrival sees it; an unlagged repeat's err late, so an
observation at that time is a trough.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import all_of, select
from ..data.dataset import STEADY_FROM_TROUGH, Doses
from ..model.base import Dosing


class Train(NamedTuple):
    """A dose record after the model has had its say. A field is None where no dose of the data set needs it."""

    compartment: Array
    bolus: Array
    sound: Array
    start: Array | None = None
    key: Array | None = None
    interval: Array | None = None
    period: Array | None = None  # the interval, in ticks
    arrivals: Array | None = None
    rate: Array | None = None
    duration: Array | None = None
    length: Array | None = None  # the duration, in ticks; 0 for a bolus
    steady: Array | None = None
    is_constant: Array | None = None  # a steady-state record with a rate but no amount


class Cursor(NamedTuple):
    """Trains `first` up to `seen` may have events left. Those up to (`key`, `stream`) have happened."""

    first: Array
    seen: Array
    key: Array
    stream: Array  # 2 × the train's number for its arrivals, and 1 more for its infusions' ends


class Event(NamedTuple):
    key: Array
    stream: Array
    time: Array
    compartment: Array
    bolus: Array


def ticks(time: Array, tick: Array) -> Array:
    return jnp.floor(lax.stop_gradient(time) / tick + 0.5)


def at(arrays: Any, index: Array) -> Any:
    """One entry of each array."""
    return jax.tree.map(
        lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False, allow_negative_indices=False), arrays
    )


def train_of(dose: Doses, time: Array, dosing: Mapping[int, Dosing], tick: Array, unseen: Sequence[bool]) -> Train:
    """`dosing` and `unseen` are by compartment code. No result is computed from an unseen compartment's state."""

    def setting(name: str, default: float) -> Any:
        value: Any = np.float64(default)
        for code, given in dosing.items():
            if getattr(given, name) is not None:
                value = jnp.where(dose.compartment == code, getattr(given, name), value)
        return value

    lag, amount = setting("lag", 0), dose.amount * setting("bioavailability", 1)
    sound = all_of((value >= 0) & (value < np.inf) for value in (lag, amount))
    train = Train(dose.compartment, amount, sound)
    releases = any(given.release is not None for given in dosing.values())
    if all(column is None for column in (*dose[3:], *(given.lag for given in dosing.values()))) and not releases:
        return train

    now, early = ticks(time, tick), ticks(time + lag, tick) - 2
    # Where no value can tell, a lag of 0 comes after the records at its time, for the derivative from above.
    late = [dose.compartment == code for code, given in dosing.items() if given.lag is not None and unseen[code]]
    late += [] if dose.steady is None else [dose.steady == STEADY_FROM_TROUGH]
    key = jnp.maximum(early, now + (1 - all_of(~it for it in late).astype(float)))
    train = train._replace(start=time + lag, key=key, steady=dose.steady)
    if dose.interval is not None:
        period = jnp.maximum(ticks(dose.interval, tick) + jnp.where(early > now, -1, 2), 1)
        count = jnp.asarray(1 if dose.repeats is None else 1 + dose.repeats, float)
        train = train._replace(interval=dose.interval, period=period, arrivals=count)
    if dose.rate is None and dose.duration is None and dose.modelled is None and not releases:
        return train

    # Bioavailability has scaled the amount, so it changes whichever of the rate and the duration was not given.
    rate, duration, modelled = (np.float64(0) if x is None else x for x in (dose.rate, dose.duration, dose.modelled))
    if releases:
        duration = jnp.where((rate == 0) & (duration == 0) & (modelled == 0), setting("release", 0), duration)
    by_rate, by_duration = (rate > 0) | (modelled == 1), (duration != 0) | (modelled == 2)
    if dose.modelled is not None:
        rate = jnp.where(modelled == 1, setting("rate", np.nan), rate)
        duration = jnp.where(modelled == 2, setting("duration", np.nan), duration)
    given = jnp.where(by_rate, rate, jnp.where(by_duration, duration, 1.0))
    infused, other = by_rate | by_duration, amount / given
    rate, duration = jnp.where(by_rate, given, other), jnp.where(by_rate, other, given)
    return train._replace(
        bolus=jnp.where(infused, 0.0, amount),
        sound=sound & (given > 0) & (given < np.inf),
        rate=jnp.where(infused, rate, 0.0),
        duration=duration,
        is_constant=None if dose.steady is None else dose.amount == 0,
        length=jnp.where(infused, jnp.maximum(ticks(duration, tick), 1), 0.0),
    )


def _progress(train: Any, offset: Any, stream: Array, cursor: Cursor) -> tuple[Array, Array, Array]:
    """How many arrivals, or ends `offset` ticks later, have happened; and the next one's key and delay."""
    first, latest = train.key + offset, cursor.key - (stream > cursor.stream)
    if train.period is None:
        return jnp.asarray(first <= latest, float), jnp.where(first <= latest, np.inf, first), jnp.zeros(())
    endless_past = False if train.steady is None else train.steady > 0
    done = jnp.clip(jnp.floor((latest - first) / train.period) + 1, jnp.where(endless_past, -np.inf, 0), train.arrivals)
    return done, jnp.where(done < train.arrivals, first + done * train.period, np.inf), done * train.interval


def upcoming(
    trains: Train, cursor: Cursor, compartments: int, loop: Callable[..., Any]
) -> tuple[Event, list[Array], Array]:
    """The next event, each compartment's infusion rate until then, and the first train that is not over."""

    def visit(carry: Any, train: Any) -> Any:
        index, first, event, rates = carry
        started, key, delay = _progress(train, 0, 2 * index, cursor)
        event = select(
            key < event.key, Event(key, 2 * index, train.start + delay, train.compartment, train.bolus), event
        )
        if train.rate is not None:
            ended, end_key, delay = _progress(train, train.length, 2 * index + 1, cursor)
            end_key = jnp.where(train.length > 0, end_key, np.inf)
            end = Event(end_key, 2 * index + 1, train.start + delay + train.duration, train.compartment, jnp.zeros(()))
            event, key = select(end_key < event.key, end, event), jnp.minimum(key, end_key)
            running = (started - ended) * train.rate
            rates = [rate + jnp.where(train.compartment == code, running, 0.0) for code, rate in enumerate(rates)]
        return index + 1, first + ((first == index) & (key == np.inf)), event, rates

    zero = jnp.zeros(())
    nothing = Event(jnp.full((), np.inf, float), jnp.int32(0), zero, jnp.int32(0), zero)
    start = cursor.first, cursor.first, nothing, [] if trains.rate is None else [zero] * compartments
    if len(trains.bolus) == 1:
        _, first, event, rates = select(
            cursor.first < cursor.seen, visit(start, jax.tree.map(jnp.squeeze, trains)), start
        )
    else:
        _, first, event, rates = loop(lambda c: c[0] < cursor.seen, lambda c: visit(c, at(trains, c[0])), start)
    return event, rates, first
