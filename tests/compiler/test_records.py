"""What a later process takes over from an earlier one, and what it must not."""

import json

import jax
import pytest
import torch

import checks
from checks import assert_like_loop, doubles, strict
from loopgrad.compiler.choice import assessment
from loopgrad.compiler.records import digest

SOURCE = """
import os, types, numpy as np, torch

LIMIT, TABLE, SETTINGS = 500, np.array([500]), types.SimpleNamespace(limit=500)

def is_late(t, limit=500):
    return t in (limit, LIMIT, int(TABLE[0]), SETTINGS.limit, 501, int(os.environ.get("LATE", 500)))

def step(h, x):
    return torch.tanh(0.5 * h + x)

def loop(xs):
    h = xs[0]
    for t in range(len(xs)):
        h = step(h, xs[t]) if t != 502 and not is_late(t) else h - xs[t]
    return h
"""
LENGTHS = 30, 34, 32


@pytest.fixture
def records(tmp_path, monkeypatch, recorded_only):
    monkeypatch.setenv("LOOPGRAD_CACHE_DIR", str(tmp_path))
    jax.config.update("jax_enable_compilation_cache", True)
    yield tmp_path / "loops"
    jax.config.update("jax_enable_compilation_cache", False)


@pytest.fixture
def trials(monkeypatch):
    made, make = [], assessment.Trial
    monkeypatch.setattr(assessment, "Trial", lambda *args: made.append(1) or make(*args))
    return made


def run(source=SOURCE, lengths=LENGTHS):
    """As a new process would, with code and a compiled function of its own."""
    loop = checks.run_source(source, {"__name__": "job"})["loop"]
    op = strict(loop)
    for length in lengths:
        assert_like_loop(loop, *doubles((length, 3)), op=op)


def test_a_rerun_starts_with_the_program_for_all_sizes_and_checks_nothing(records, trials, served):
    run()
    trials.clear(), served.clear()
    run()
    assert not trials and len({*served}) == 1 and served[0].covers


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("t != 502", "t != 29"),
        ("501", "29"),
        ("limit=500):", "limit=29):"),
        ("= 500, np", "= 29, np"),
        ("[500]", "[29]"),
        ("(limit=500)\n\ndef", "(limit=29)\n\ndef"),
        ("0.5 * h", "0.25 * h"),
        ("tanh", "sin"),
    ],
)
def test_an_edit_is_never_served_by_what_was_stored(old, new, records, trials):
    """Most of these show only in a late iteration, which a small probe does not reach."""
    assert SOURCE.count(old) == 1
    run()
    trials.clear()
    run(SOURCE.replace(old, new), LENGTHS[:1])
    assert trials


def test_nor_is_a_change_in_the_environment(records, trials, monkeypatch):
    run()
    trials.clear()
    monkeypatch.setenv("LATE", "29")
    run(lengths=LENGTHS[:1])
    assert trials


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:20],
        lambda x: b"",
        lambda x: b"\xff" + x,
        lambda x: b"[]",
        lambda x: b"7",
        lambda x: x.replace(b"1", b"7"),
    ],
)
def test_a_damaged_record_is_replaced(damage, records, trials):
    run()
    for file in records.iterdir():
        assert all(type(part) is str for part in json.loads(file.read_text())), "it is plain data"
        file.write_bytes(damage(file.read_bytes()))
    trials.clear()
    run()
    assert trials
    trials.clear()
    run()
    assert not trials


def test_deterministic_algorithms_take_nothing_from_an_earlier_run(records):
    torch.use_deterministic_algorithms(True)
    try:
        run(lengths=LENGTHS[:1])
    finally:
        torch.use_deterministic_algorithms(False)
    assert not records.exists()


def test_keys_that_are_equal_in_python_may_have_other_digests():
    keys = [1, 1.0, True, "1", b"1", (1,), [1], ((1,), 2), (1, (2,)), {1: 2}, frozenset({1}), None]
    assert len({*map(digest, keys)}) == len(keys)


@pytest.mark.slow
def test_a_record_is_found_by_another_process(tmp_path):
    (script := tmp_path / "job.py").write_text(
        SOURCE
        + """
import loopgrad as lg
from loopgrad.compiler.choice import assessment
make = assessment.Trial
assessment.Trial = lambda *args: print("trial") or make(*args)
op = lg.compile(loop)
for length in (30, 34, 32):
    op(torch.randn(length, 300, requires_grad=True)).sum().backward()
"""
    )
    settings = {"LOOPGRAD_CACHE_DIR": str(tmp_path / "cache"), "JAX_ENABLE_COMPILATION_CACHE": "1"}
    assert ["trial" in checks.run_python(script, **settings) for _ in range(2)] == [True, False]
