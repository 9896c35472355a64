import threading

import pytest

import loopgrad as lg
from loopgrad.compiler.choice.planner import Planner
from loopgrad.compiler.choice.tracers import Attempt
from loopgrad.compiler.recorded.plan import Plan


@pytest.fixture
def replays(monkeypatch):
    """The tracer is off. This grows by the plan of each call that a recorded plan has served."""

    def refuse(*_, **__):
        raise lg.CompileError("the tracer is off")

    served, finish = [], Plan.finish
    monkeypatch.setattr(Planner, "make", refuse)
    monkeypatch.setattr(Plan, "finish", lambda *args: served.append(args[0]) or finish(*args))
    return served


@pytest.fixture(params=["tracer", "vectoriser", "recorder"])
def way(request, monkeypatch):
    """One front end goes first, at any size. The tracers have no check to catch their faults."""
    if request.param == "vectoriser":
        monkeypatch.setattr(Attempt, "goes_first", True)
    fixtures = {
        "tracer": ["traced_only", "unchecked", "unvectorised"],
        "vectoriser": ["traced_only", "unchecked"],
        "recorder": ["replays"],
    }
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
