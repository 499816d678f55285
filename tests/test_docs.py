"""The examples in the README, the manual and the docstrings run."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxpkpd as pk
from jaxpkpd.model.library import PIECES

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.optimised] * (name in ("README.md", "inputs.md")))
        for name, text in PAGES.items()
        if "```python" in text
    ],
)
def test_a_pages_examples_run_in_order(page, tmp_path, environment):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.S))
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, env=environment)


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(pk.__path__, "jaxpkpd.") if "__main__" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10 and not any(result.failed for result in results)


def test_the_manual_has_every_public_name_and_library_piece():
    assert [
        name for name in pk.__all__ if not re.search(rf"`{name}\b", PAGES["api.md"]) or not getattr(pk, name).__doc__
    ] == []
    assert [name for name in PIECES if f"`{name}`" not in PAGES["library.md"]] == []
