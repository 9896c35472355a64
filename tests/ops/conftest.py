import jax
import pytest

import loopgrad as lg

KERNELS_ONLY = "test_codecs", "test_transforms"


def pytest_generate_tests(metafunc):
    """An op's plain form takes every test that its kernel takes."""
    is_kernels = (
        metafunc.definition.path.stem in KERNELS_ONLY
        or metafunc.definition.get_closest_marker("kernel")
    )
    if not (is_kernels or metafunc.config.getoption("--card-forms")):
        metafunc.parametrize("_mode", ["compiled", "plain"], indirect=True)


@pytest.fixture(autouse=True)
def _mode(request):
    with lg.mode(getattr(request, "param", "compiled")):
        yield


@pytest.fixture(autouse=True)
def _strict_promotion():
    """The kernels must work for users who forbid implicit promotion."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
