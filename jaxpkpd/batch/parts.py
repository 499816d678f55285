"""A long batch of independent subjects, a part at a time. That bounds the memory, and lets a killed run go on."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .hosts import over_hosts
from .place import place_for
from .running import current
from .task import joined, row_count, take

_LARGER_ON_DEVICE = 16


def in_parts(
    run: Callable[[Any], Any], args: Any, size: int, about: Callable[[], Any], done: Callable[[int], Any]
) -> Any:
    """`run(args)`, for `size` of the driver's rows at a time. A row's results must not depend on the others.

    `about` gives the text and arrays that decide the results, beside `args`. `done` hears of each part that ends.
    """
    about, place = functools.cache(about), place_for(row_count(args))
    size *= _LARGER_ON_DEVICE * len(place.devices) if place.is_accelerator else 1

    def in_turn(args: Any) -> Any:
        *firsts, last = range(0, max(1, row_count(args)), size)
        if not firsts:
            return run(args)
        whole, parts = current().checkpoint.entry(about), []
        for first in firsts:
            entry = whole.part(part := take(args, slice(first, first + size)))
            if saved := entry.load():
                parts.append([saved[f"array {i}"] for i in range(len(saved))])
            else:
                parts.append(jax.tree.leaves(run(part)))
                entry.save(**{f"array {i}": leaf for i, leaf in enumerate(parts[-1])})
            done(size)
        # The last part is never stored, so it always shows how the arrays fit together.
        leaves, structure = jax.tree.flatten(run(take(args, slice(last, None))))
        return jax.tree.unflatten(structure, joined([*parts, leaves]))

    return over_hosts(in_turn, args, about)
