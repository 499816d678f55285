"""Where a batch runs: on the CPU's cores, or on accelerators, by XLA or as one kernel."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import InputError
from .cache import kept
from .running import current

# Rows. A smaller batch takes less time on a CPU than a GPU takes to launch its steps, or a kernel to compile.
_WORTH_A_DEVICE, _WORTH_A_KERNEL = 2**11, 2**14
_FILLS_A_DEVICE, _MOST_ON_DEVICE = 2**15, 2**18
_IN_FLIGHT = 2  # calls on an accelerator, so that one's arrays travel while the other computes
# A loop is then launched as one CUDA graph.
_WHOLE_LOOPS = {"xla_gpu_enable_command_buffer": "FUSION,WHILE", "xla_gpu_graph_min_graph_size": 1}
_ROWS = PartitionSpec("rows")


def core_count(cores: int | None) -> int:
    if cores is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(cores, int) or not 1 <= cores <= 4096:
        raise InputError(f"cores must be a whole number from 1 to 4,096, not {cores!r}")
    return cores


@functools.lru_cache(maxsize=8)
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Kept, since starting threads takes as long as a small call. A forked process needs its own."""
    return ThreadPoolExecutor(workers)


def _without_empty(function: Callable[..., Any]) -> Callable[..., Any]:
    """In JAX 0.11 the compiler crashes on a `shard_map` that reads an array of size 0 from its arguments."""
    return lambda *args: function(*(it if it.size else jax.numpy.zeros(it.shape, it.dtype) for it in args))


@dataclasses.dataclass(frozen=True)
class Place:
    devices: tuple[Any, ...]
    kernel: bool = False

    @property
    def is_accelerator(self) -> bool:
        return self.devices[0].platform != "cpu"

    @property
    def is_wide(self) -> bool:
        """Whether a chunk has thousands of rows, rather than the few that a CPU's cache holds."""
        return self.kernel or self.is_accelerator

    def width(self, rows: int) -> int:
        """The rows for each device in a wide chunk.

        A large batch takes about four, so that its stragglers can be regrouped into fewer without compiling again.
        """
        whole = 2 ** (math.ceil(rows / len(self.devices)) - 1).bit_length()
        return min(whole, max(_FILLS_A_DEVICE, min(whole // 4, _MOST_ON_DEVICE)))

    def workers(self, cores: int | None) -> int:
        """How many calls run at once."""
        cores = core_count(cores)
        return _IN_FLIGHT if self.is_accelerator else cores if len(self.devices) == 1 else 1

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """For tracing and for calling. The settings hold for one thread."""
        with jax.enable_x64(True), jax.default_device(self.devices[0]):
            yield

    def _sharding(self, is_split: bool) -> NamedSharding:
        return NamedSharding(Mesh(self.devices, ("rows",)), _ROWS if is_split else PartitionSpec())

    def compile(
        self, function: Callable[..., Any], specs: Sequence[Any], split: Sequence[bool], about: Any, flags: Any = None
    ) -> Any:
        """`function` takes one device's arrays, of these shapes and types, and is settled by `about`.

        The compiled code takes the rows of all devices in each `split` argument, and gives those of each result.
        `flags` are for the compiler of a single CPU device.
        """
        count = len(self.devices)
        options: dict[str, Any] = {"compiler_options": _WHOLE_LOOPS} if self.is_accelerator else {}
        arguments = [
            jax.ShapeDtypeStruct((count * shape[0], *shape[1:]) if own else shape, dtype)
            for (shape, dtype), own in zip(specs, split, strict=True)
        ]
        if count > 1:
            options["in_shardings"] = shardings = tuple(map(self._sharding, split))
            mesh, in_specs = shardings[0].mesh, tuple(it.spec for it in shardings)
            function = jax.shard_map(
                _without_empty(function), mesh=mesh, in_specs=in_specs, out_specs=_ROWS, check_vma=False
            )
        with self.active():
            if count > 1 or self.is_wide:
                return jax.jit(function, **options).trace(*arguments).lower().compile()
            return kept(function, arguments, about, self.devices[0], flags)

    def hold(self, arrays: Any) -> Any:
        """A copy on each device."""
        with self.active():
            return jax.device_put(arrays, self._sharding(False) if len(self.devices) > 1 else None)

    def free_memory(self) -> float:
        """In bytes, on the fullest device. A CPU does not say."""
        reports = [device.memory_stats() or {} for device in self.devices]
        return min(it.get("bytes_limit", math.inf) - it.get("bytes_in_use", 0) for it in reports)

    def within_memory(self, compiled_for: Callable[[int], Any], rows: int) -> int:
        """The most of `rows`, a power of 2, for which a device has room."""
        while self.is_accelerator and rows > 1:
            use = compiled_for(rows).memory_analysis()
            need = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
            if (excess := need * (_IN_FLIGHT + 1) / max(1, self.free_memory())) <= 1:
                break
            rows = max(1, rows >> math.ceil(math.log2(excess)))
        return rows

    def run(self, job: Callable[[Any], Any], items: Sequence[Any], workers: int) -> Iterable[Any]:
        """`job` for each item, on threads. On Ctrl-C, those that have not begun are cancelled."""

        def here(item: Any) -> Any:
            with self.active():
                return job(item)

        return list((map if workers == 1 or len(items) == 1 else _pool(workers, os.getpid()).map)(here, items))

    def __str__(self) -> str:
        """For a result's `way`; empty for the CPU's cores."""
        count, name = len(self.devices), self.devices[0].platform.upper()
        if count == 1 and not self.is_wide:
            return ""
        return f"{'in one kernel' if self.kernel else 'by XLA'} on {count} {name} device{'s' * (count > 1)}"


def place_for(rows: int, kernel: bool = False) -> Place:
    """`kernel` says that the work is of a kind that may be compiled as one."""
    asked, default = current(), jax.config.jax_default_device  # type: ignore[attr-defined]
    devices = asked.devices or ((default,) if isinstance(default, jax.Device) else _devices(default))
    if not asked.devices and default is None and rows < _WORTH_A_DEVICE:
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS can leave the CPU out
            devices = _devices("cpu")
    # Mosaic GPU needs a Hopper card or a later one. On a CPU that was asked for, the kernel's body is interpreted.
    if devices[0].platform == "cpu":
        able = bool(asked.devices)
    else:
        able = getattr(devices[0], "compute_capability", "").partition(".")[0] in map(str, range(9, 12))
    return Place(devices, kernel and asked.kernel and able and (bool(asked.devices) or rows >= _WORTH_A_KERNEL))


def _devices(platform: str | None) -> tuple[Any, ...]:
    """One CPU device is enough, since threads use its cores."""
    found = jax.local_devices(backend=platform)
    return tuple(found[:1] if found[0].platform == "cpu" else found)
