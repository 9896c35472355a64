import pytest


@pytest.fixture(autouse=True)
def _the_vectoriser_alone(vectorised_only, unchecked, unlifted):
    """It gets whole functions, at any size, and no check catches its faults."""
