import jax
import pytest


@pytest.fixture(autouse=True)
def _strict_promotion():
    """The kernels must work for users who forbid implicit promotion."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
