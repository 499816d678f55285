"""A function of one subject, with the description of which of its arguments run over subjects."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..arrays import namespace, pad_to

LANES = 16  # subjects in one vectorised chunk on a CPU; more fall out of cache, and wait longer for the slowest


def round_up(size: int) -> int:
    """A power of 2, so that data sets of similar size share compiled code. Padding is skipped at little cost."""
    return 1 if size <= 1 else max(16, 2 ** math.ceil(math.log2(size)))


@dataclasses.dataclass(frozen=True)
class Common:
    """Marks an argument that is the same for every subject. Unmarked ones have subjects on their first axis."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Padded:
    """Marks a (subjects, length) array that ends in padding, which may be cut or extended with `fill`."""

    value: Any
    lengths: Any  # of each subject's own part; only the concrete driver reads it
    fill: Any = 0


for _marker, _leaves in ((Common, ["value"]), (Padded, ["value", "lengths"])):
    jax.tree_util.register_dataclass(_marker, _leaves, ["fill"] if _marker is Padded else [])


def is_marker(node: Any) -> bool:
    return isinstance(node, Common | Padded)


@dataclasses.dataclass(frozen=True)
class Task:
    """`function` on flat arguments. Tasks that are equal share compiled code, so `function` must hash by value."""

    function: Callable[..., Any]
    structure: Any
    mapped: tuple[bool, ...]
    kernel: bool = False  # whether to make it one GPU kernel, if that can be done

    @property
    def lanes(self) -> int:
        """A function may ask for wider chunks, if it holds so few numbers that they still stay in cache."""
        return getattr(self.function, "lanes", LANES)

    def as_kernel(self, wanted: bool) -> "Task":
        return self if wanted == self.kernel else dataclasses.replace(self, kernel=wanted)

    def __call__(self, *leaves: Any) -> Any:
        return self.function(*self.structure.unflatten(leaves))

    def vmapped(self) -> Callable[..., Any]:
        return jax.vmap(self, [0 if mapped else None for mapped in self.mapped])

    def count(self, leaves: Sequence[Any]) -> int:
        return next(len(leaf) for leaf, mapped in zip(leaves, self.mapped) if mapped)


def flatten(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Task, list[Any], list[Padded | None]]:
    """A task, its flat arguments, and for each of those its `Padded` marker."""
    leaves: list[Any] = []
    markers: list[Any] = []

    def unwrap(node: Any) -> Any:
        value = node.value if is_marker(node) else node
        found = jax.tree.leaves(value)
        leaves.extend(leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf) for leaf in found)
        markers.extend([node] * len(found))
        return value

    structure = jax.tree.structure(jax.tree.map(unwrap, args, is_leaf=is_marker))
    task = Task(function, structure, tuple(not isinstance(marker, Common) for marker in markers))
    return task, leaves, [marker if isinstance(marker, Padded) else None for marker in markers]


def row_count(args: Any) -> int:
    nodes = (node for node in jax.tree.leaves(args, is_marker) if not isinstance(node, Common))
    return next(len(leaf) for node in nodes for leaf in jax.tree.leaves(node))


def take(args: Any, subjects: np.ndarray | slice) -> Any:
    """The arguments of some of the subjects."""

    def rows(node: Any) -> Any:
        return (
            node
            if isinstance(node, Common)
            else jax.tree.map(lambda leaf: namespace(leaf, subjects).asarray(leaf)[subjects], node)
        )

    return jax.tree.map(rows, args, is_leaf=is_marker)


def put(whole: Any, subjects: np.ndarray, part: Any) -> None:
    """Write some subjects' results into those of all. Either may be the longer padded."""
    for target, source in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
        common = tuple(slice(min(a, b)) for a, b in zip(target.shape[1:], source.shape[1:]))
        target[subjects, *common] = source[:, *common]


def joined(parts: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    """The arrays of several sets of subjects, padded alike and end to end. Empties `parts` as it goes, to free them."""
    whole = []
    while parts[0]:
        arrays = [part.pop(0) for part in parts]
        tail = tuple(map(max, zip(*(array.shape[1:] for array in arrays))))
        whole.append(np.concatenate([pad_to(array, (len(array), *tail)) for array in arrays]))
    return whole
