"""A loop that cannot be compiled names its line, its cause and a cure, and changes nothing."""

import random
import time

import numpy as np
import pytest
import torch

import loopgrad as lg
from checks import assert_like_loop, randn, run_source, strict

LOOP = """
def loop(x):
    for i in range(40):
        {}
        x = x.sin() + x.roll(1)
    return x
"""
CAUSES = {
    "open('unused.txt', 'w').close()": "open",
    "print(x)": "print",
    "x = x * time.time()": "time",
    "x = x * np.random.randint(4)": "random",
    "x = x * random.random()": "random",
    "x = torch.special.i0e(x)": "i0e",
    "x.register_hook(abs)": "hook",
}


@pytest.mark.parametrize("line", CAUSES)
def test_the_error_shows_the_cause_the_line_and_a_cure(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    modules = {"np": np, "random": random, "time": time, "torch": torch}
    with pytest.raises(lg.CompileError) as raised:
        strict(run_source(LOOP.format(line), modules)["loop"])(randn(4))
    cause, *_, cure = str(raised.value).splitlines()
    assert CAUSES[line] in cause and f"line 4, in loop\n    {line}\n" in str(raised.value)
    assert cure.endswith(".") and "bug" not in cure
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


def test_a_refused_loop_has_changed_nothing():
    @strict
    def partly_done(x, log):
        for i in range(len(x)):
            x[i] = 7
            log.append(1)
            print(x)

    x, log = torch.zeros(2), []
    with pytest.raises(lg.CompileError):
        partly_done(x, log)
    assert (x.tolist(), log) == ([0, 0], [])


def test_an_endless_loop_meets_a_limit(vectorised_only):
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(lg.CompileError, match="too long"):
        strict(endless)(randn(4))


def test_a_nest_that_is_far_too_large_is_refused_at_once():
    def huge(x):
        total = x.new_zeros(())
        for i in range(100_000):
            for j in range(100_000):
                total += x[(i + j) % 4]
        return total

    with pytest.raises(lg.CompileError, match=r"(?s)more than 268,435,456 values.*in huge"):
        strict(huge)(randn(4))


def test_a_written_argument_that_overlaps_another():
    @strict
    def add(a, b):
        for i in range(4):
            a[i] += b[i]

    x = torch.ones(5)
    with pytest.raises(lg.CompileError, match="shares memory"):
        add(x[1:], x[:-1])
    assert x.tolist() == [1] * 5


def test_a_function_without_source_is_recorded():
    loop = eval("lambda x: torch.stack([row.sin() * 2 for row in x])")
    assert_like_loop(loop, randn(40, 2))


@pytest.mark.parametrize("fn", [3, torch.nn.ReLU, int])
def test_compile_takes_a_function(fn):
    with pytest.raises(TypeError, match="`fn` is a"):
        strict(fn)
