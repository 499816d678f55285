"""Result folders. One appears whole or not at all, and never replaces a file that it did not write."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..storage import draft_in, to_disk
from .csv import write_csv

FORMAT = 1
SUMMARY = "summary.json"
_READY, _FORMER = ".jaxpkpd-ready", "former-summary.json"
_USUAL = ("predictions.csv", "estimates.csv", "inputs.csv", "report.html")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _listed(summary: Path) -> dict[str, Any]:
    """The hash of each file that a summary of ours names."""
    try:
        content = json.loads(summary.read_bytes())
        return {SUMMARY: None, **content["files"]} if "jaxpkpd" in content["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _is_unedited(path: Path, listed: Mapping[str, Any]) -> bool:
    return path.name in listed and (path.name == SUMMARY or (path.is_file() and sha256(path) == listed[path.name]))


def require_room(folder: Path, wanted: Iterable[str] = _USUAL) -> None:
    """Raises if anything but the unedited files of an earlier run is in the way of `wanted`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder with --out")
    _move_in(folder)
    ours = _listed(folder / SUMMARY)
    for name in sorted({SUMMARY, *wanted, *ours}.intersection(os.listdir(folder) if folder.is_dir() else ())):
        if not _is_unedited(folder / name, ours):
            raise InputError(
                f"{folder / name} was not written by this command, or has been edited; move it, or choose another --out"
            )


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def write_results(folder: Path, contents: Mapping[str, pd.DataFrame | str], summary: Mapping[str, Any]) -> None:
    """Write tables, pages and the summary beside their place, then move them in."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with draft_in(folder if folder.is_dir() else folder.parent) as draft:
        draft.mkdir()
        for name, content in contents.items():
            if isinstance(content, str):
                (draft / name).write_text(content, "utf-8")
            else:
                write_csv(content, draft / name)
        whole = {"format": FORMAT, **summary, "files": {name: sha256(draft / name) for name in contents}}
        (draft / SUMMARY).write_text(json.dumps(_strict(whole), indent=2, ensure_ascii=False) + "\n", "utf-8")
        for path in draft.iterdir():
            to_disk(path)
        if not folder.exists():
            draft.rename(folder)
            return
        require_room(folder, contents)
        try:
            draft.rename(folder / _READY)
            _move_in(folder)
        finally:  # even on Ctrl-C
            _move_in(folder)


def _move_in(folder: Path) -> None:
    """Replace a folder's results with those that lie ready in it. After a kill, the next run completes this.

    The summary goes first and comes last, so it never stands beside another run's files.
    """
    if not (ready := folder / _READY).is_dir():
        return
    if (ready / SUMMARY).exists():
        if (folder / SUMMARY).exists():
            (folder / SUMMARY).replace(ready / _FORMER)
        new, former = _listed(ready / SUMMARY), _listed(ready / _FORMER)
        for name in (former.keys() - new.keys()).intersection(os.listdir(folder)):
            if _is_unedited(folder / name, former):
                (folder / name).unlink()
        for name in (*sorted(set(os.listdir(ready)) - {SUMMARY, _FORMER}), SUMMARY):
            (ready / name).replace(folder / name)
    shutil.rmtree(ready)
