"""A file from which a long run can go on after it was stopped."""

import contextlib
import dataclasses
import hashlib
import os
import time
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..errors import InputError
from .problem import Population

FORMAT = 1
_MARK = "jaxpkpd checkpoint"
_EVERY = 5.0  # seconds


def fingerprint(population: Population) -> str:
    """What a run depends on. A model's class is known by its name, not by its code."""
    model, settings = population.model, dataclasses.replace(population.settings, cores=None, progress=True)
    equations = getattr(model, "equations", None)
    about = getattr(equations, "text", type(model).__qualname__), settings, population.labels, list(population.observe)
    digest = hashlib.sha256(repr((about, [type(it).__name__ for it in population.observe.values()])).encode())
    for leaf in jax.tree.leaves((population.data, population.study.parts.values, population.space)):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


class Checkpoint:
    """Arrays by stage. They are written every few seconds, and at once on Ctrl-C. Without a path, nothing is."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise InputError(f"checkpoint must be the path of a file, not {path!r}")
        self.path, self._written = None if path is None else Path(path), time.monotonic()
        self._arrays: dict[str, Any] = {}
        if self.path is not None and self.path.exists():
            try:
                with np.load(self.path, allow_pickle=False) as file:
                    self._arrays = dict(file)
            except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
                pass
            if _MARK not in self._arrays:
                raise InputError(f"{path} is in the way of the checkpoint, and is not one; move it or delete it")
            if self._arrays[_MARK] != FORMAT:
                raise InputError(f"{path} is a checkpoint of another version of jaxpkpd; delete it to start afresh")

    def stage(self, name: str, population: Population) -> "Stage":
        return Stage(self, "" if self.path is None else f"{fingerprint(population)[:32]} {name} ")

    def write(self) -> None:
        if self.path is None or not self._arrays:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as file:
                np.savez(file, allow_pickle=False, **(self._arrays | {_MARK: FORMAT}))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self._written = time.monotonic()

    @contextlib.contextmanager
    def guarding(self) -> Iterator["Checkpoint"]:
        """The file is kept if the work is interrupted, and removed once it is done."""
        try:
            yield self
        except KeyboardInterrupt:
            self.write()
            raise
        if self.path is not None:
            self.path.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class Stage:
    """One piece of work. Its key holds the problem's fingerprint, so it never resumes from another problem's state."""

    checkpoint: Checkpoint
    key: str

    def load(self) -> dict[str, Any]:
        """What was last saved; empty if nothing was."""
        saved = self.checkpoint._arrays.items() if self.key else ()
        return {key.removeprefix(self.key): np.array(value)[()] for key, value in saved if key.startswith(self.key)}

    def save(self, **arrays: Any) -> None:
        if self.key:
            self.checkpoint._arrays |= {self.key + name: np.array(value) for name, value in arrays.items()}
            if time.monotonic() - self.checkpoint._written > _EVERY:
                self.checkpoint.write()


@contextlib.contextmanager
def opened(checkpoint: Any) -> Iterator[Checkpoint]:
    """A path's checkpoint, guarded; or one that the caller guards, to cover several analyses."""
    if isinstance(checkpoint, Checkpoint):
        yield checkpoint
    else:
        with Checkpoint(checkpoint).guarding() as own:
            yield own
