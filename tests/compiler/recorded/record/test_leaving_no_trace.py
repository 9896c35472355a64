"""A recording runs the user's code for nothing, so it must change nothing, or not run it."""

import contextvars
import functools
import logging
import os
import random
import time
import types

import numpy as np
import pytest
import torch

import loopgrad as lg
from checks import randn
from recording import plan_of, recording_of

pytestmark = pytest.mark.usefixtures("no_xla")
log = logging.getLogger(__name__)
SAY = functools.partial(print, flush=True)


def test_tensors_objects_and_streams_are_as_they_were():
    def fn(x, holder):
        holder.calls += 1
        holder.seen.append(x.mul_(2) + torch.rand(3))

    x, holder = torch.ones(3), types.SimpleNamespace(calls=0, seen=[])
    stream = torch.get_rng_state()
    assert recording_of(fn, x, holder).changes_key
    assert x.tolist() == [1] * 3 and vars(holder) == {"calls": 0, "seen": []}
    assert torch.get_rng_state().equal(stream)


REFUSED = {
    "print": lambda x: print(x.shape),
    "`print`": lambda x: SAY("x"),
    "logging": lambda x: log.error("x"),
    "time": lambda x: x * time.time(),
    "random": lambda x: x * random.random(),
    "cannot be followed|NumPy's random": lambda x: x * np.random.rand(),
    "numpy": lambda x: x.detach().numpy(),
    "register_hook": lambda x: (x * 2).register_hook(abs),
    "manual_seed": lambda x: torch.manual_seed(1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_side_effect_is_refused_before_it_happens(cause, capsys, caplog):
    with pytest.raises(lg.CompileError, match=cause):
        recording_of(REFUSED[cause], randn(3))
    assert not capsys.readouterr().out and not caplog.records


def test_a_context_variable_may_be_set_if_it_is_set_back():
    variable = contextvars.ContextVar("scale", default=1)

    def fn(x, resets):
        token = variable.set(2)
        y = x * variable.get()
        return (y, variable.reset(token)) if resets else y

    assert not recording_of(fn, randn(3), True).changes_key
    with pytest.raises(lg.CompileError, match="context variable"):
        recording_of(fn, randn(3), False)
    assert variable.get() == 1


def test_a_plan_ends_when_a_variable_or_a_logger_answers_otherwise(monkeypatch, caplog):
    def fn(x):
        log.debug("here")
        return x * 2 if os.environ.get("DOUBLE_IT") else x + 1

    plan = plan_of(fn, randn(3))
    assert plan.holds()
    with caplog.at_level(logging.DEBUG, __name__):
        assert not plan.holds()
    monkeypatch.setenv("DOUBLE_IT", "1")
    assert not plan.holds()
