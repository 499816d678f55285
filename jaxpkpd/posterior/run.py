"""Draws by the chosen sampler, for the groups whose mode was found."""

import functools
from typing import Any

import numpy as np

from ..batch.checkpoint import code_of
from ..batch.driver import Driver
from ..batch.nested import serial_blas
from ..batch.task import put, take
from ..errors import InputError
from ..mcmc.density import Order
from ..mcmc.kernels import KERNELS
from ..status import failed
from .approximate import run_normal
from .chains import run_chains
from .draws import Draws, Sampling, Start, Watch, figures_of
from .smc import run_smc
from .target import Batch
from .transitions import Stretch

_PART = 1024  # chains
_MOST_DENSE = {"smmala": 256, "rmhmc": 64, "smc": 64, "componentwise": 256}  # numbers in a group


def check_size(settings: Sampling, groups: int, size: int) -> None:
    settings.shape(groups, size)
    if size > (most := _MOST_DENSE.get(settings.sampler, size)):
        raise InputError(
            f'the sampler "{settings.sampler}" takes at most {most} numbers at once, and subjects that share '
            f'parameters go together; here there are {size:,}, so use "hmc" or "nuts"'
        )


@serial_blas()
def draw(
    batch: Batch,
    start: Start,
    status: np.ndarray,
    settings: Sampling,
    watch: Watch,
    driver: Driver,
    in_prior: bool = False,
) -> Draws:
    """A group whose `status` is a failure keeps it, and has NaN for its draws.

    `in_prior` says that the start's precisions are in the prior alone.
    """
    shape, sound = settings.shape(*start.frame.centre.shape), np.flatnonzero(~failed(status))

    start, kernel = start if settings.gibbs else start._replace(precisions=None), KERNELS.get(settings.sampler)

    def run(groups: np.ndarray) -> Draws:
        def watch_own(positions: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return watch(positions, groups[rows])

        part, own = batch.part(groups), take(start, groups)
        if kernel:
            lanes = batch.lanes(len(sound) * settings.chains)
            return run_chains(part, own, Stretch(batch.target, kernel, in_prior), settings, watch_own, lanes)
        if settings.sampler == "smc":
            assert own.prior is not None
            return run_smc(part, own.prior, settings, watch_own)
        return run_normal(part, own.frame, settings, watch_own)

    def about() -> Any:
        centres = start.frame.centre
        code = code_of(functools.partial(batch.target, order=Order.VALUE), centres, batch.data)
        return code, repr(settings), batch.data, batch.seeds, start, watch(centres[sound, None, None], sound)

    if len(sound):
        found = driver.in_parts(run, sound, max(1, _PART // settings.chains), about)
        if len(sound) == len(status):
            return found
    count = watch(np.zeros((1, 1, 1, shape[3])), np.zeros(1, int)).shape[3]
    nothing: Any = [np.full(it, np.nan) for it in (shape, shape[:3], (*shape[:3], count), (shape[0], count, 3))]
    whole = Draws._make(
        [*nothing[:2], np.zeros(shape[:3], bool), *nothing[2:], status.copy(), status < 0, figures_of(shape[0])]
    )
    if len(sound):
        put(whole, sound, found)
    return whole
