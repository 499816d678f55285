"""Compiled code kept between runs, under a description of its task, so that a later run does not even trace it.

JAX's own cache is keyed by the traced program, and tracing is half of a short run. This one lies beside it, and is
on whenever that is. It holds only tasks that are made wholly of this package's parts, such as a model from
equations: a user's class could be edited without its description changing.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import os
import pickle
import platform
import sys
import types
import uuid
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from ..storage import drafted

_PLAIN = (type(None), bool, int, float, str, bytes, range, enum.Enum, np.dtype, np.generic)
_LIBRARIES = ("jax", "jaxlib", "numpy", "equinox", "diffrax", "optax", "blackjax")
# As they are on import: an upgrade under a running program must not pass for the code that it runs.
_SOURCE = sorted((str(it), it.stat().st_mtime_ns, it.stat().st_size) for it in Path(__file__).parents[1].rglob("*.py"))


class _Foreign(Exception):
    """Something whose behaviour its description would not settle."""


def _name(definition: Any) -> str:
    """Of a class or a function that cannot change unless a package does."""
    name = f"{definition.__module__}.{definition.__qualname__}"
    if "<" in name or not name.startswith(("jaxpkpd.", "builtins.", "numpy.", "equinox.")):
        raise _Foreign(name)
    return name


def _described(part: Any) -> Any:
    """All that makes two tasks equal, as nested lists of text."""
    if isinstance(part, _PLAIN):
        return repr(part)
    if isinstance(part, type | types.FunctionType):
        return _name(part)
    if isinstance(part, jax.tree_util.PyTreeDef):
        return _described((part.node_data(), part.children()))
    if isinstance(part, frozenset):
        return sorted(repr(_described(it)) for it in part)
    if isinstance(part, tuple | list):
        return [_name(type(part)), *map(_described, part)]
    if dataclasses.is_dataclass(part):
        fields = (getattr(part, it.name) for it in dataclasses.fields(part) if it.compare)
        return [_name(type(part)), *map(_described, fields)]
    if type(part).__module__.startswith("equinox.") and not jax.tree.leaves(part):  # its mark for an absent field
        return _name(type(part))
    raise _Foreign(type(part))


@functools.cache
def _installation() -> str:
    processor = platform.node(), np.show_config(mode="dicts").get("SIMD Extensions")
    return repr((_SOURCE, processor, sys.version, [importlib.metadata.version(name) for name in _LIBRARIES]))


def _path(about: Any) -> Path | None:
    folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if not (folder and jax.config.jax_enable_compilation_cache and os.path.isdir(folder)):  # type: ignore[attr-defined]
        return None
    settings = os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items())
    try:
        key = repr((_described(about), _installation(), settings))
    except _Foreign:
        return None
    return Path(folder, f"jaxpkpd-{hashlib.sha256(key.encode()).hexdigest()}")


def kept(function: Callable[..., Any], arguments: Sequence[Any], about: Any, device: Any, flags: Any) -> Any:
    """`function` compiled for a CPU, now or in an earlier run. `about` is all that settles it."""
    if (path := _path((about, device.id, [(it.shape, it.dtype) for it in arguments]))) is None:
        return jax.jit(function).trace(*arguments).lower().compile(flags)
    with contextlib.suppress(OSError, zlib.error):  # absent or damaged
        (code, inputs, outputs), uses_lapack = pickle.loads(zlib.decompress(path.read_bytes()))
        if uses_lapack:  # JAX loads that library only when it lowers a call to it
            jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(1))
        return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])

    def unseen(*args: Any) -> Any:
        return function(*args)

    # Code that came from JAX's cache would be stored here without its body. A new name keeps it from being found there.
    unseen.__name__ = f"once{uuid.uuid4().hex}"
    compiled = jax.jit(unseen).trace(*arguments).lower().compile(flags)
    with contextlib.suppress(OSError), drafted(path) as draft:
        for copy in path.parent.glob(f"jit_{unseen.__name__}-*"):
            copy.unlink()
        entry = serialize_executable.serialize(compiled), "lapack_" in compiled.as_text()
        draft.write_bytes(zlib.compress(pickle.dumps(entry), 1))
    return compiled
