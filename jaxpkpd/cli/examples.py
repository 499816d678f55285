"""The examples that ship with the package: configs with their data, and tables that need no config."""

import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, suggest


class _Example(NamedTuple):
    about: str
    files: list[Path]
    command: str


def _of_config(path: Path) -> _Example:
    text = path.read_text("utf-8")
    settings = tomllib.loads(text)
    files = [path, *([path.parent / settings["data"]] if "data" in settings else [])]
    command = "deconvolve" if "inputs" in settings else "fit" if "data" in settings else "simulate"
    return _Example(text.splitlines()[0].lstrip("# "), files, f"{command} {path.name}")


def _examples() -> dict[str, _Example]:
    package = Path(__file__).parents[1]
    in_wheel, in_clone = package / "examples", package.parent / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_clone
    assay = _Example(
        "The LD50s of an insecticide in two strains, on simulated data",
        [folder / "insecticide.csv"],
        "dose-response insecticide.csv --dose dose --response dead --total exposed --group strain",
    )
    return {path.stem: _of_config(path) for path in folder.glob("*.toml")} | {"insecticide": assay}


def list_examples() -> str:
    return "\n".join(f"{name:18}{example.about}" for name, example in sorted(_examples().items()))


def copy_example(name: str) -> str:
    if name not in (examples := _examples()):
        raise InputError(f'there is no example "{name}"{suggest(name, examples)}')
    _, sources, command = examples[name]
    for source in sources:
        if (target := Path(source.name)).exists() and target.read_bytes() != source.read_bytes():
            raise InputError(f"a different {target} is already here; move it, or run this in another folder")
    for source in sources:
        if not Path(source.name).exists():
            shutil.copyfile(source, source.name)
    return f"Wrote {' and '.join(source.name for source in sources)}. Next: jaxpkpd {command}"
