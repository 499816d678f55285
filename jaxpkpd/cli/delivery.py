"""What every command does around its analysis: check the folder, keep compiled code, and write the results."""

import contextlib
import importlib.metadata
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..batch.running import is_first_host, running
from ..report.files import require_room, sha256, write_results
from ..status import failed


class Outcome(NamedTuple):
    result: Any  # it has a `status` for each subject, `warnings` and `way`, and prints as a summary
    files: dict[str, Any]  # tables and pages by file name
    summary: dict[str, Any]


def use_compile_cache() -> None:
    """Keep compiled code between runs. Whoever can write there can run code as this user, so it is private."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError, RuntimeError):  # without a home to write to, each run compiles
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxpkpd"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.name != "posix" or (folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o022):
                jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def deliver(analyse: Callable[[], Outcome], settings: Any, data: Path | None, arguments: Namespace, name: str) -> bool:
    """Run an analysis and write its result folder, by default named after `name`. Says if anything was computed."""
    out = arguments.out or Path("results") / f"{name}-{arguments.command}"
    require_room(out)  # refuse before the work, not after it
    use_compile_cache()
    # A new result folder appears only when all is done, so until then the checkpoint lies beside its place.
    checkpoint = out / "run.checkpoint" if out.is_dir() else out.with_name(f"{out.name}.checkpoint")
    if checkpoint.exists():
        print(f"Going on from {checkpoint}, as far as it is of this same analysis", file=sys.stderr)
    try:
        with running(kernel=arguments.kernel, hosts=arguments.hosts, checkpoint=checkpoint):
            return _write(analyse(), arguments.command, settings, data, out)
    except KeyboardInterrupt:
        if checkpoint.exists():
            print(f"The same command will go on from {checkpoint}", file=sys.stderr)
        raise


def _write(outcome: Outcome, command: str, settings: Any, data: Path | None, out: Path) -> bool:
    result, files, summary = outcome
    lost, warnings = failed(result.status), result.warnings
    if lost.all():
        print("\n".join(["error: nothing could be computed", *warnings]), file=sys.stderr)
        return False
    summary |= {
        "command": command,
        "subjects": lost.size,
        "subjects_failed": int(lost.sum()),
        "way": result.way,
        "warnings": warnings,
        "settings": settings,
        "data": data and {"file": data.name, "sha256": sha256(data)},
        "versions": {name: _version(name) for name in ("jaxpkpd", "jax", "diffrax", "equinox", "optax", "blackjax")},
    }
    text = f"{result}\nResults are in {out}"  # which may take a batch, so every host works it out
    if is_first_host():
        write_results(out, files, summary)
        print(text)
    return True


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a clone, without installing
        return None
