"""`jaxpkpd simulate` and `jaxpkpd fit`: from a config to a result folder."""

import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd

from ..config.load import Config, load
from ..individual.fit import fit
from ..individual.profile import profile
from ..individual.resampling import bootstrap
from ..individual.simulate import simulate
from ..individual.virtual import virtual_population
from ..model.parameter import take_apart
from ..report.files import earlier_results, sha256, write_results
from ..status import failed


class _Outcome(NamedTuple):
    result: Any
    files: dict[str, Any]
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


def _simulate(config: Config, cores: int | None) -> _Outcome:
    model, data, options = config.model(), config.data(), dict(config.settings.get("simulate", {}))
    varies, noisy = options.pop("variability", False), options.pop("noise", False)
    seed, files = options.pop("seed", 0 if varies or noisy else None), {}
    if varies:
        model = virtual_population(model, data, seed=seed)
        drawn = {name: value for name, value, it in zip(*take_apart(model)[1:]) if it.per_subject}
        files["parameters.csv"] = pd.DataFrame({"id": data.ids, **drawn})
    observe = config.observe() if noisy else None
    result = simulate(model, data, observe=observe, seed=seed, solver=config.solver(), cores=cores, **options)
    files["predictions.csv"] = result.to_frame()
    if result.exposure:
        files["exposure.csv"] = result.exposure_frame()
    return _Outcome(result, files, {"log_likelihood": None, "ofv": None, "seed": seed})


def _fit(config: Config, cores: int | None) -> _Outcome:
    model, observe, options = config.model(), config.observe(), config.fit_options()
    result = fit(model, config.data(), observe=observe, solver=config.solver(), cores=cores, **options)
    if failed(result.status).all():
        return _Outcome(result, {}, {})
    extras = config.settings.get("fit", {})
    files = {"estimates.csv": result.to_frame(), "predictions.csv": result.predictions()}
    seed, profiled = None, profile(result) if extras.get("profile") else None
    if profiled:
        files["profile.csv"] = profiled.to_frame()
    if extras.get("bootstrap"):
        files["bootstrap.csv"] = bootstrap(result, extras["bootstrap"], seed=(seed := extras.get("seed", 0))).to_frame()
    if (optima := result.optima())["id"].duplicated().any():
        files["optima.csv"] = optima
    return _Outcome(result, files | {"report.html": result.report(profiled)}, {**result.totals(), "seed": seed})


def run(command: str, config_path: Path, data_path: Path | None, out: Path, cores: int | None) -> bool:
    """Returns whether anything could be computed."""
    config = load(config_path, data_path)
    earlier_results(out)  # refuse before the work, not after it
    data = config.data_path
    use_compile_cache()
    result, files, summary = {"simulate": _simulate, "fit": _fit}[command](config, cores)
    lost = failed(result.status)
    if lost.all():
        print("\n".join(["error: nothing could be computed", *result.warnings]), file=sys.stderr)
        return False
    summary |= {
        "command": command,
        "subjects": len(lost),
        "subjects_failed": int(lost.sum()),
        "way": result.way,
        "warnings": result.warnings,
        "settings": config.settings,
        "data": data and {"file": data.name, "sha256": sha256(data)},
        "versions": {name: _version(name) for name in ("jaxpkpd", "jax", "diffrax", "equinox", "optax")},
    }
    write_results(out, files, summary)
    print(f"{result}\nResults are in {out}")
    return True


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a clone, without installing
        return None
