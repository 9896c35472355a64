import threading

import pytest

from loopgrad.compiler.runtime.plan import Plan


@pytest.fixture
def served(monkeypatch):
    """It grows by the plan of each call that runs compiled."""
    plans, finish = [], Plan.finish
    monkeypatch.setattr(Plan, "finish", lambda *args: plans.append(args[0]) or finish(*args))
    return plans


@pytest.fixture
def replays(served, recorded_only, unlifted):
    """As `served`, where the whole function goes to the recorder."""
    return served


@pytest.fixture(params=["vectoriser", "recorder"])
def way(request, unlifted):
    """One front end gets the whole function. The vectoriser has no check to catch its faults."""
    fixtures = {"vectoriser": ["vectorised_only", "unchecked"], "recorder": ["recorded_only"]}
    for name in fixtures[request.param]:
        request.getfixturevalue(name)
    return request.param


@pytest.fixture(scope="module")
def idle_thread():
    """As a progress bar, a notebook or a logger has."""
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    yield
    stop.set()
    thread.join()
