"""Normal approximations of a posterior, checked by importance sampling."""

import numpy as np
from scipy import special

from ..batch.nested import map_chunks
from ..mcmc.density import Order, status_of
from ..mcmc.diagnostics import pareto_shape
from ..mcmc.frame import Frame, power
from ..status import Status
from .draws import Draws, Sampling, Watch, figures_of
from .target import Batch

_WORST_SHAPE, _LEAST_EFFICIENCY = 0.7, 0.5
_STEPS = 40


def normal_draws(generators: list[np.random.Generator], count: int, size: int) -> np.ndarray:
    return np.stack([it.standard_normal((count, size)) for it in generators])


def variational(batch: Batch, frame: Frame, generators: list[np.random.Generator]) -> Frame:
    """The normal that maximises the evidence lower bound, by natural gradients.

    In its own whitened coordinates that normal has E[∇log p] = 0, and −E[∇log p zᵀ] = −E[∇² log p] = I.
    """
    size = frame.centre.shape[1]
    for step in range(_STEPS):
        z = normal_draws(generators, max(64, 4 * max(frame.factor.own.shape[-1], frame.factor.shared.shape[-1])), size)
        z = np.concatenate([z, -z], axis=1)
        local, rate = batch.at(frame.position(z), Order.GRADIENT), 0.5 / max(1, step - _STEPS / 2)
        # What the gradient has beyond the normal's own. It is cut, so that one draw in a steep wall does not rule.
        excess = np.where(status_of(local.value)[..., None] == 0, frame.factor.transposed_times(local.gradient) + z, -z)
        excess = np.clip(excess, -100, 100)
        roots = []
        for own, slope in zip(*map(frame.factor.blocks, (z, excess))):
            bend = -(own.mT @ slope + slope.mT @ own) / (2 * z.shape[1]) * rate
            roots.append(power(np.eye(own.shape[-1]) + bend + bend @ bend / 2, -0.5))  # positive for any `bend`
        factor = frame.factor.stretched(*roots)
        pull = factor.transposed_times(frame.inverse.transposed_times(excess.mean(axis=1, keepdims=True)))
        frame = Frame.of(frame.centre + factor.times(np.clip(rate * pull, -1, 1))[:, 0], factor)
    return frame


def run_normal(batch: Batch, frame: Frame, settings: Sampling, watch: Watch) -> Draws:
    """Independent draws from the Laplace approximation in `frame`, or from the variational one that it leads to."""
    generators, shape = batch.generators(), settings.shape(*frame.centre.shape)
    if settings.sampler == "variational":
        frame = variational(batch, frame, generators)
    z = normal_draws(generators, count := shape[1] * shape[2], shape[3])
    value = batch.at(position := frame.position(z), Order.VALUE).value
    log_weights, failures = value - frame.log_density(z), status_of(value)
    total, k = special.logsumexp(log_weights, axis=1), map_chunks(pareto_shape, log_weights, cores=batch.cores, lanes=1)
    efficiency = np.exp(2 * total - special.logsumexp(2 * log_weights, axis=1)) / count
    # Weights that are all but equal have no tail to speak of, and its shape is then noise.
    poor = ((k > _WORST_SHAPE) & (efficiency < 0.9)) | ~(efficiency > _LEAST_EFFICIENCY)
    values = watch(position := position.reshape(shape), np.arange(shape[0]))
    return Draws(
        position,
        value.reshape(shape[:3]),
        np.zeros(shape[:3], bool),
        values,
        np.full((shape[0], values.shape[3], 3), np.nan),
        np.where(poor, Status.POOR_APPROXIMATION, Status.OK).astype(np.int32),
        (failures == Status.TOO_MANY_STEPS).mean(axis=1) > 0.01,
        figures_of(
            shape[0],
            failed_solves=np.count_nonzero(failures, axis=1),
            pareto_k=k,
            efficiency=efficiency,
            log_evidence=total - np.log(count),
        ),
    )
