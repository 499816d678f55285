"""Sharing a batch among the processes of `jax.distributed`.

All run the same program. At a batch each works on its own rows, and one all-gather hands every host all results. Sums
over subjects are then taken in the same order everywhere, so they do not depend on the number of hosts.
"""

import io
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..errors import InputError
from .checkpoint import fingerprint
from .running import current, running
from .task import LANES, joined, row_count, take


def share_of(count: int) -> range | None:
    """This host's part of so many rows; None if it works alone, or if they are too few to share."""
    if not current().hosts or (hosts := jax.process_count()) == 1 or count < hosts * LANES:
        return None
    return range(count * jax.process_index() // hosts, count * (jax.process_index() + 1) // hosts)


def over_hosts(run: Callable[[Any], Any], args: Any, about: Callable[[], Any] = tuple) -> Any:
    """`run(args)`, for the driver's arguments. `about` gives whatever else must be the same on all hosts."""
    if not current().hosts or (share := share_of(row_count(args))) is None:
        return run(args)
    return gathered(run, args, np.array(share), about())


def gathered(run: Callable[[Any], Any], args: Any, own: np.ndarray, about: Any) -> Any:
    """The results for all rows, of which this host works out its `own`."""
    with running(hosts=False):  # a host without a row runs any, to learn how the results fit together
        leaves, structure = jax.tree.flatten(run(take(args, own if len(own) else np.zeros(1, int))))
    shares = _exchanged([np.array(fingerprint(about, args)), own, *(leaf[: len(own)] for leaf in leaves)])
    if len({str(share.pop(0)) for share in shares}) > 1:
        raise InputError(
            "the hosts are not running the same analysis; each needs the same data, settings, versions and kind of CPU"
        )
    rows, *whole = joined(shares)
    order = np.argsort(rows)
    return jax.tree.unflatten(structure, whole if (np.diff(order) == 1).all() else [leaf[order] for leaf in whole])


def _exchanged(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Every host's arrays. They travel as one message, since their shapes can differ."""
    message = io.BytesIO()
    for array in arrays:
        np.save(message, array, allow_pickle=False)
    with jax.enable_x64(True):
        longest = int(multihost_utils.process_allgather(np.int64(message.tell())).max())
    room = 2 ** (longest - 1).bit_length()  # each length is compiled anew
    received = multihost_utils.process_allgather(np.frombuffer(message.getvalue().ljust(room), np.uint8))
    return [[np.load(file, allow_pickle=False) for _ in arrays] for file in map(io.BytesIO, received)]
