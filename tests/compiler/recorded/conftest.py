import pytest

import loopgrad as lg
from loopgrad.compiler.choice.planner import Planner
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
