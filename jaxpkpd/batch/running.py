"""`running`: where the analyses in a block of code run, and where they keep their place."""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ..errors import InputError
from .checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Running:
    devices: tuple[Any, ...] = ()
    kernel: bool = False
    hosts: bool = False
    checkpoint: Checkpoint = dataclasses.field(default_factory=Checkpoint)


_DEFAULT = Running()
_CURRENT = contextvars.ContextVar("running", default=_DEFAULT)
current = _CURRENT.get


@contextlib.contextmanager
def running(
    *,
    devices: Sequence[Any] | None = None,
    kernel: bool | None = None,
    hosts: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Settings for every analysis in a `with` block. One that is left out stays as it was.

    Args:
        devices: JAX devices of this host to share each batch among. By default a large batch goes to all its GPUs,
            and a small one stays on the CPU.
        kernel: Compile large simulations and fits as one GPU kernel, where the model and the card allow it.
        hosts: Share each batch among the processes of `jax.distributed`. They must all run the same analysis, and
            each gets the whole result.
        checkpoint: A folder for finished work. If the block is interrupted or killed, the same block goes on from
            there. The folder is removed when the block ends.

    >>> import jax, jaxpkpd as pk
    >>> with pk.running(devices=jax.devices("cpu")):
    ...     result = pk.simulate(pk.from_equations("y = 2 * t"), pk.study([1, 2]))
    >>> result["y"]
    array([[2., 4.]])
    """
    given: dict[str, Any] = {name: it for name, it in {"kernel": kernel, "hosts": hosts}.items() if it is not None}
    for name, value in given.items():
        if not isinstance(value, bool):
            raise InputError(f"{name} must be True or False, not {value!r}")
    if devices is not None:
        given["devices"] = _checked(devices)
    with contextlib.ExitStack() as stack:
        if checkpoint is not None:
            given["checkpoint"] = Checkpoint(checkpoint)
        token = _CURRENT.set(dataclasses.replace(current(), **given))
        stack.callback(_CURRENT.reset, token)
        if checkpoint is not None:
            stack.enter_context(current().checkpoint.guarding(clears=is_first_host()))
        yield


def _checked(devices: Any) -> tuple[Any, ...]:
    if not (isinstance(devices, Sequence) and devices and all(isinstance(it, jax.Device) for it in devices)):
        raise InputError(f"devices must be a list of JAX devices, such as jax.local_devices(), not {devices!r}")
    if len({it.platform for it in devices}) > 1 or not set(devices) <= set(jax.local_devices(None, devices[0].client)):
        raise InputError("devices must be of one kind and of this host; hosts=True joins the other hosts")
    return tuple(dict.fromkeys(devices))


def is_first_host() -> bool:
    """Whether this process is the one that writes results."""
    return not current().hosts or jax.process_index() == 0
