import pytest


@pytest.fixture(autouse=True)
def _kernels_are_built_for_a_cpu(jax_on_the_cpu):
    """So is the emulator, for a GPU's."""
