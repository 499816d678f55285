"""The example configs that ship with the package."""

import shutil
import tomllib
from pathlib import Path

from ..errors import InputError, suggest


def _configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = (
        package / "examples" if (package / "examples").is_dir() else package.parent / "configs"
    )  # a wheel, or a clone
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def list_examples() -> str:
    """Each name, with its config's first line."""
    return "\n".join(
        f"{name:14}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}" for name, path in _configs().items()
    )


def copy_example(name: str) -> str:
    if name not in (configs := _configs()):
        raise InputError(f'there is no example "{name}"{suggest(name, configs)}')
    settings = tomllib.loads(configs[name].read_text("utf-8"))
    sources = [configs[name], *([configs[name].parent / settings["data"]] if "data" in settings else [])]
    for source in sources:
        if (target := Path(source.name)).exists() and target.read_bytes() != source.read_bytes():
            raise InputError(f"a different {target} is already here; move it, or run this in another folder")
    for source in sources:
        if not Path(source.name).exists():
            shutil.copyfile(source, source.name)
    command = "deconvolve" if "inputs" in settings else "fit" if "data" in settings else "simulate"
    return f"Wrote {' and '.join(source.name for source in sources)}. Next: jaxpkpd {command} {name}.toml"
