"""A folder from which a long run can go on after it was stopped or killed."""

import contextlib
import dataclasses
import hashlib
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..errors import InputError
from ..storage import DRAFT, drafted
from .task import flatten

FORMAT = 1  # a part is stored as its arrays in order, so a change to the fields of its result changes the format
_MARK = "jaxpkpd checkpoint"
_ENTRY = re.compile(r"[0-9a-f]{64}\.npz")
_EVERY = 5.0  # seconds


def fingerprint(*parts: Any) -> str:
    """Of pytrees of arrays and text."""
    digest = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(parts)):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf.astype(str) if leaf.dtype == object else leaf).data)
    return digest.hexdigest()


def code_of(function: Callable[..., Any], *args: Any) -> str:
    """What `function` computes for one of the driver's subjects, as text. It changes if a model's class is edited."""
    task, leaves, _ = flatten(function, args)
    one = (jax.ShapeDtypeStruct(leaf.shape[mapped:], leaf.dtype) for leaf, mapped in zip(leaves, task.mapped))
    with jax.enable_x64(True):
        return jax.jit(lambda *own: task(*own)).trace(*one).lower().as_text()


class Checkpoint:
    """Named arrays under fingerprints of all that they depend on, so that no other analysis can pick them up.

    They are written every few seconds, and at once if the work is interrupted. Without a folder, nothing is.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise InputError(f"checkpoint must be the path of a folder, not {folder!r}")
        self.folder, self._written = None if folder is None else Path(folder), time.monotonic()
        self._unwritten: dict[str, dict[str, Any]] = {}
        if self.folder is not None and self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{folder} is in the way of the checkpoint, which is a folder; move it or delete it")

    def entry(self, depends_on: Callable[[], Any]) -> "Entry":
        return Entry(self, "" if self.folder is None else fingerprint(depends_on()))

    def load(self, key: str) -> dict[str, Any]:
        if key in self._unwritten:
            return {name: it.copy()[()] for name, it in self._unwritten[key].items()}
        if self.folder is None or not (path := self.folder / f"{key}.npz").exists():
            return {}
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = {name: it[()] for name, it in file.items()}
        except (ValueError, EOFError, zipfile.BadZipFile):  # damaged, so its work is done again
            return {}
        if arrays.pop(_MARK, None) != FORMAT:
            raise InputError(f"{path} is a checkpoint of a later jaxpkpd; delete it to start afresh")
        return arrays

    def save(self, key: str, arrays: dict[str, Any]) -> None:
        if self.folder is not None:
            self._unwritten[key] = {name: np.array(value) for name, value in arrays.items()}
            if time.monotonic() - self._written > _EVERY:
                self.write()

    def write(self) -> None:
        while self.folder is not None and self._unwritten:
            self.folder.mkdir(parents=True, exist_ok=True)
            key = next(iter(self._unwritten))
            with drafted(self.folder / f"{key}.npz") as draft, draft.open("wb") as file:
                np.savez(file, allow_pickle=False, **(self._unwritten[key] | {_MARK: FORMAT}))
            del self._unwritten[key]
        self._written = time.monotonic()

    @contextlib.contextmanager
    def guarding(self, clears: bool) -> Iterator[None]:
        """The entries are kept if the work is interrupted, and removed once it is done."""
        try:
            yield
        except KeyboardInterrupt:
            self.write()
            raise
        if clears and self.folder is not None and self.folder.is_dir():
            for path in self.folder.iterdir():
                if _ENTRY.fullmatch(path.name) or DRAFT.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it may hold files of the user's
                self.folder.rmdir()


@dataclasses.dataclass(frozen=True)
class Entry:
    """One piece of work."""

    checkpoint: Checkpoint
    key: str

    def part(self, *depends_on: Any) -> "Entry":
        return self.checkpoint.entry(lambda: (self.key, depends_on))

    def load(self) -> dict[str, Any]:
        """What was last saved; empty if nothing was."""
        return self.checkpoint.load(self.key)

    def save(self, **arrays: Any) -> None:
        self.checkpoint.save(self.key, arrays)
