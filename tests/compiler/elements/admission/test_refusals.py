"""What cannot be compiled names its line, and changes nothing."""

import random
import runpy
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import loopgrad as lg
from checks import randn, strict
from loopgrad.compiler.elements.tracing import limits


def opens_a_file(x):
    with open("unused.txt", "w") as file:
        file.write(str(x[0]))


def prints(x):
    print(x)


def reads_the_clock(x):
    return x * time.time()


def draws_in_torch(x):
    return x + torch.randn_like(x)


def draws_in_numpy(x):
    return x[np.random.randint(4)]


def draws_in_python(x):
    return x * random.random()


def drops_out(x):
    return F.dropout(x)


def has_no_rule(x):
    return torch.linalg.matrix_exp(x.view(2, 2))


def gives_a_detached_view_a_gradient(x):
    base, view = (y := x * 2), y.detach()
    view[0] = x[1]
    return view, base.detach()


def turns_complex(x):
    return x * 1j


def calls_an_op(x):
    return lg.depth_to_space(x.view(1, 4, 1, 1), 2)


def is_too_large(x):
    return (x.new_ones(1 << 15, 1) * x.new_ones(1 << 15)).sum()


@pytest.mark.parametrize(
    "fn",
    [
        *(opens_a_file, prints, reads_the_clock, draws_in_torch, draws_in_numpy, draws_in_python),
        *(
            drops_out,
            has_no_rule,
            gives_a_detached_view_a_gradient,
            turns_complex,
            calls_an_op,
            is_too_large,
        ),
    ],
)
def test_the_error_shows_the_line(fn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lg.CompileError, match=f"line {fn.__code__.co_firstlineno + 1}, in"):
        strict(fn)(randn(4))
    assert not list(tmp_path.iterdir())


def test_nothing_is_changed():
    @strict
    def partly_done(x, log):
        x[0] = 7
        log.append(1)
        print(x)

    x, log = torch.zeros(2), []
    with pytest.raises(lg.CompileError):
        partly_done(x, log)
    assert (x.tolist(), log) == ([0, 0], [])


def test_an_endless_loop_meets_the_limit(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(limits, "MOST_STEPS", 1000)
    with pytest.raises(lg.CompileError, match="limit of 1,000"):
        strict(endless)(randn(4))


def test_a_nest_that_is_far_too_large_is_refused_before_it_is_traced():
    def huge(x):
        total = x.new_zeros(())
        for i in range(100_000):
            for j in range(100_000):
                total += x[(i + j) % 4]
        return total

    with pytest.raises(lg.CompileError, match=r"(?s)iterations.*limit.*for j in"):
        strict(huge)(randn(4))


def test_a_long_sequential_loop_is_refused_from_its_first_iterations():
    def hashed(x):
        seed = 1
        for _ in range(2_000_000):
            seed = seed * 5 % 251
            x = x + x[seed % 4]
        return x

    with pytest.raises(lg.CompileError, match=r"(?s)limit of 3,000,000 steps.*for _ in"):
        strict(hashed)(randn(4))


def test_a_written_argument_that_overlaps_another():
    @strict
    def add(a, b):
        for i in range(4):
            a[i] += b[i]

    x = torch.ones(5)
    with pytest.raises(lg.CompileError, match="shares memory"):
        add(x[1:], x[:-1])
    assert x.tolist() == [1] * 5


def test_a_function_without_source():
    with pytest.raises(lg.CompileError, match="source"):
        strict(eval("lambda x: x"))(randn(2))


SOURCE = """
def total(x):
    s = 0
    for i in range(2):
        s = s + x[i, 1 - i] * [k * 3 for k in range(2)][i]
        s = s * s
    return s
"""


@pytest.mark.parametrize(
    "edit", [("i, 1 - i", "1 - i, i"), ("k * 3", "k * 4"), ("        s = s * s", "    s = s * s")]
)
def test_a_source_that_was_edited_after_its_import(edit, tmp_path):
    file = tmp_path / "layer.py"
    file.write_text(SOURCE)
    total = runpy.run_path(str(file))["total"]
    file.write_text(SOURCE.replace(*edit))
    with pytest.raises(lg.CompileError, match="has changed"):
        strict(total)(randn(2, 2))


def test_a_source_that_was_edited_and_reloaded(tmp_path):
    file, x = tmp_path / "layer.py", randn(2, 2)
    for source in (SOURCE, SOURCE.replace("i, 1 - i", "1 - i, i") + "\n"):
        file.write_text(source)
        total = runpy.run_path(str(file))["total"]
        torch.testing.assert_close(strict(total)(x), total(x))


@pytest.mark.parametrize(
    "lines",
    [
        ("continue", "break"),
        ("pass", "break"),
        ("s += x[0, 1] - x[1, 0]", "s += x[1, 0] - x[0, 1]"),
    ],
)
def test_a_reloaded_edit_that_moves_no_name(lines, tmp_path):
    file, x = tmp_path / "layer.py", randn(2, 2)
    for i, line in enumerate(lines):
        body = f" s = 0\n for i in range(3):\n  if i == 1:\n   {line}\n  s += x[0, 0]\n return s\n"
        file.write_text("def total(x):\n" + body + "\n" * i)
        total = runpy.run_path(str(file))["total"]
        torch.testing.assert_close(strict(total)(x), total(x))


@pytest.mark.parametrize("fn", [3, torch.nn.ReLU, int])
def test_compile_takes_a_function(fn):
    with pytest.raises(TypeError, match="`fn` is a"):
        strict(fn)
