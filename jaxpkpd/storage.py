"""Files and folders that appear whole or not at all."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

DRAFT = re.compile(r"\.jaxpkpd-[0-9a-f]{32}")


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A free name for a file or folder, which is removed afterwards unless it was moved."""
    draft = folder / f".jaxpkpd-{uuid.uuid4().hex}"
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink(missing_ok=True)


def to_disk(path: Path) -> None:
    """A full disk may show only now, and after a power cut a file that was moved too early can be empty."""
    with path.open("rb+") as file:
        os.fsync(file)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Where to write a file that then takes the place of `path`."""
    with draft_in(path.parent) as draft:
        yield draft
        to_disk(draft)
        draft.replace(path)
