"""The examples in the README, the manual and the docstrings run, and the manual's commands and configs are valid."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shlex
import shutil
from pathlib import Path

import jax
import pytest

import jaxpkpd as pk
from jaxpkpd.cli import _parser, delivery, main
from jaxpkpd.cli.population import options_of
from jaxpkpd.config.load import load
from jaxpkpd.model.library import PIECES

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
PYTHON, TOML = (re.compile(rf"```{language}\n(.*?)```", re.S) for language in ("python", "toml"))
COMMAND = re.compile(r"^ *(?:\./dev |srun )?jaxpkpd (.*)$", re.M)


def commands_of(page):
    """The arguments of each command line. A synopsis stands for its first command, with all of its options."""
    lines = re.findall(r"(?:^ {4}.*\n)+|```sh\n(?:.*\n)*?```", PYTHON.sub("", PAGES[page]), re.M)
    filled_in = (re.sub(r"[][]|\.\.\.|\|[a-z]+", "", it) for it in lines)
    return [shlex.split(line, comments=True) for block in filled_in for line in COMMAND.findall(block)]


def build(config):
    """All that a command makes from a config before it computes."""
    settings = config.settings
    model = config.model() if "model" in settings else None
    data = config.data() if config.data_path or "study" in settings else None
    observe = config.observe() if "observations" in settings else None
    is_population = settings.get("fit", {}).get("method", "individual") not in ("individual", "pooled")
    options = options_of(config) if is_population else config.fit_options()
    return model, data, observe, options, config.solver(), config.inputs() if "inputs" in settings else None


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Pages run in this process, to share its imports and compiled code, so what they change is put back."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delivery, "use_compile_cache", lambda: None)
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.optimised] * page.endswith("bioavailability.md"))
        for page, text in PAGES.items()
        if PYTHON.search(text) or commands_of(page)
    ],
)
def test_a_pages_examples_run(page):
    """A tutorial's commands run too. Elsewhere they may name the reader's own files, so they are only parsed."""
    for command in commands_of(page):
        arguments = _parser().parse_args(command)
        if "tutorials/" in page or (arguments.command == "example" and arguments.name != "NAME"):
            assert main(command) == 0
        elif "config" in arguments and arguments.config.name not in ("CONFIG", "study.toml"):
            assert arguments.config.exists() or (ROOT / arguments.config).exists()
    Path("page.py").write_text("\n".join(PYTHON.findall(PAGES[page])), "utf-8")
    runpy.run_path("page.py", run_name="__main__")


def test_the_manuals_configs_and_the_shipped_ones_are_valid():
    shutil.copy(ROOT / "configs/population.csv", "study.csv")
    listings = [listing for text in PAGES.values() for listing in TOML.findall(text)]
    for listing in listings:
        Path("listing.toml").write_text(listing, "utf-8")
        build(load(Path("listing.toml")))
    built = [build(load(path)) for path in (ROOT / "configs").glob("*.toml")]
    assert len(listings) > 1 and len(built) > 5 and all(len(data) for _, data, *_ in built)


def test_links_lead_to_a_file_and_a_heading():
    def anchors(text):
        return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in re.findall(r"^#+ (.*)", text, re.M)}

    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([^)]*))?\)", PYTHON.sub("", text)):
            target = (ROOT / page).parent / name if name else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                broken.append(f"{page}: {name}#{anchor}")
    assert broken == []


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(pk.__path__, "jaxpkpd.") if "__main__" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10 and not any(result.failed for result in results)


def test_the_manual_has_every_public_name_and_library_piece():
    api = PAGES["docs/api.md"]
    assert [name for name in pk.__all__ if not re.search(rf"`{name}\b", api) or not getattr(pk, name).__doc__] == []
    assert [name for name in PIECES if f"`{name}`" not in PAGES["docs/library.md"]] == []
