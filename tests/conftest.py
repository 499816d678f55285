"""Compiling is most of the suite's time, so it is done without LLVM's optimiser unless a test computes a lot."""

import gc
import os
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
_AS_GIVEN = dict(os.environ)

jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile every test as a user's program would")


def pytest_configure(config):
    is_controller = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if not config.getoption("optimised") and not is_controller:
        flags = [
            "--xla_cpu_parallel_codegen_split_count=1",
            "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling",
        ]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


@pytest.fixture(autouse=True)
def environment(request):
    """For a process that a test starts."""
    optimised = request.config.getoption("optimised") or bool(request.node.get_closest_marker("optimised"))
    jax.config.update("jax_disable_most_optimizations", not optimised)
    quick = dict(os.environ, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    return (_AS_GIVEN if optimised else quick) | {"PYTHONPATH": str(ROOT)}


@pytest.fixture
def shared():
    """The folder of reference files beside the checkout. Their licences keep them out of it."""
    folder = ROOT.parent / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("the reference files are not here")
    return folder


@pytest.fixture
def x64():
    """Tests without this run in JAX's default float32 mode, as a user's program may."""
    with jax.enable_x64(True):
        yield
