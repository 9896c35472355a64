import pytest

from loopgrad.compiler.choice.tracers import Attempt


@pytest.fixture(autouse=True)
def _the_vectoriser_first(monkeypatch, traced_only, unchecked):
    """At any size, and with no check to catch its faults."""
    monkeypatch.setattr(Attempt, "goes_first", True)
