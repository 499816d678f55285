"""Result folders. One appears whole or not at all, and never replaces a file that it did not write."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from .csv import write_csv

FORMAT = 1
SUMMARY = "summary.json"
_USUAL = ("predictions.csv", "estimates.csv", "inputs.csv", "report.html")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def earlier_results(folder: Path, wanted: Iterable[str] = _USUAL) -> list[str]:
    """The files of an earlier run that a new one may replace. Raises if something else is in the way of `wanted`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder with --out")
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        ours = {SUMMARY: None, **summary["files"]} if "jaxpkpd" in summary["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        ours = {}
    present = sorted({SUMMARY, *wanted, *ours}.intersection(os.listdir(folder) if folder.is_dir() else ()))
    for name in present:
        if name not in ours or (
            name != SUMMARY and not ((folder / name).is_file() and sha256(folder / name) == ours[name])
        ):
            raise InputError(
                f"{folder / name} was not written by this command, or has been edited; move it, or choose another --out"
            )
    return present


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
    draft = (folder if folder.is_dir() else folder.parent) / f".jaxpkpd-{uuid.uuid4().hex}"
    draft.mkdir()
    try:
        for name, content in contents.items():
            if isinstance(content, str):
                (draft / name).write_text(content, "utf-8")
            else:
                write_csv(content, draft / name)
        whole = {"format": FORMAT, **summary, "files": {name: sha256(draft / name) for name in contents}}
        (draft / SUMMARY).write_text(json.dumps(_strict(whole), indent=2, ensure_ascii=False) + "\n", "utf-8")
        if not folder.exists():
            draft.rename(folder)
            return
        for name in set(earlier_results(folder, contents)) - {*contents, SUMMARY}:
            (folder / name).unlink()
        for name in (*contents, SUMMARY):
            (draft / name).replace(folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
