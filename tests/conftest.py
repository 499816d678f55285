from pathlib import Path

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def shared():
    """The folder of reference files beside the checkout. Their licences keep them out of it."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("the reference files are not here")
    return folder


@pytest.fixture
def x64():
    """Tests without this run in JAX's default float32 mode, as a user's program may."""
    with jax.enable_x64(True):
        yield
