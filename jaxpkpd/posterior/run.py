"""Draws by the chosen sampler, for the groups whose mode was found."""

from typing import Any

import numpy as np

from ..batch.driver import Driver
from ..batch.nested import serial_blas
from ..batch.task import put, take
from ..errors import InputError
from ..mcmc.kernels import KERNELS
from ..status import failed
from .approximate import run_normal
from .chains import run_chains
from .draws import Draws, Sampling, Start, Watch, figures_of
from .smc import run_smc
from .target import Batch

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
    """A group whose `status` is a failure keeps it, and has NaN for its draws. See `run_chains` for `in_prior`."""
    shape, sound = settings.shape(*start.frame.centre.shape), np.flatnonzero(~failed(status))

    def watch_sound(positions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return watch(positions, sound[groups])

    if len(sound):
        batch, start = batch.part(sound), take(start if settings.gibbs else start._replace(precisions=None), sound)
        if kernel := KERNELS.get(settings.sampler):
            with driver.bar(len(sound), " posteriors") as bar:
                found = run_chains(batch, start, kernel, settings, watch_sound, bar.update, in_prior)
        elif settings.sampler == "smc":
            assert start.prior is not None
            found = run_smc(batch, start.prior, settings, watch_sound)
        else:
            found = run_normal(batch, start.frame, settings, watch_sound)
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
