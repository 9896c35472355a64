import pytest


@pytest.fixture(autouse=True)
def _the_tracer_alone(traced_only, unvectorised):
    """No test of the tracer may pass by way of the recorder or the vectoriser."""
