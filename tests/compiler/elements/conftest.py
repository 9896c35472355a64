import pytest


@pytest.fixture(autouse=True)
def _the_tracer_alone(traced_only):
    """No test of the tracer may pass by way of the recorder."""
