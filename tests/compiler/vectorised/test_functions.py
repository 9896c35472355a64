"""Each function that `docs/operations.md` lists is vectorised, and agrees with its library."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import checks
import loopgrad as lg
from checks import assert_like_loop, strict

LISTED = runpy.run_path(Path(__file__).parents[3] / "docs/list_operations.py")
PLACES = np.array([[2, 0, 1]] * 3)
# The arguments of each NumPy function that takes more than one matrix alone.
ARGUMENTS = {
    "(a, b)": "add arctan2 atan2 divide dot equal floor_divide fmod greater greater_equal hypot "
    "less less_equal logaddexp logical_and logical_or logical_xor matmul maximum minimum mod "
    "multiply not_equal outer pow power remainder subtract true_divide",
    "((9 * a).astype(int), 2)": "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift "
    "bitwise_xor left_shift right_shift",
    "((9 * a).astype(int))": "bitwise_not invert",
    "([a, b])": "concatenate dstack hstack stack vstack",
    "(a, 1)": "expand_dims full_like pad roll",
    "(a, 3)": "array_split repeat split tile",
    "(a, 0, 1)": "moveaxis swapaxes",
    "(a, 0.3, 0.6)": "clip",
    "(1 + a)": "acosh arccosh",
    "(a, (2, 3, 3))": "broadcast_to",
    "(a, -1)": "reshape",
    "('ij,kj', a, b)": "einsum",
    "(a, PLACES)": "take",
    "(a, PLACES, 1)": "take_along_axis",
    "(a > b, a, b)": "where",
    "(a, (2, 2))": "lib.stride_tricks.sliding_window_view",
}


@pytest.mark.slow
def test_torchs_functions_on_its_own_samples():
    amount = "few" if settings().max_examples < 100 else "all"
    script = Path(__file__).with_name("function_samples.py")
    assert int(checks.run_python(script, checks.DEVICE.type, amount).split()[-3]) > 200


@pytest.mark.slow
@pytest.mark.parametrize("name", LISTED["NUMPY"].split())
def test_numpys_functions(name):
    arguments = next((k for k, names in ARGUMENTS.items() if name in names.split()), "(a)")
    source = (
        "def fn(x, y):\n    a, b = x.numpy(), y.numpy()\n"
        f"    return torch.tensor(np.array(np.{name}{arguments})) * 1\n"
    )
    fn = checks.run_source(source, {"np": np, "torch": torch, "PLACES": PLACES})["fn"]
    x, y = torch.rand(2, 3, 3, dtype=torch.float64) * 0.9 + 0.05
    torch.testing.assert_close(strict(fn)(x, y), fn(x, y))


@pytest.mark.parametrize("name", LISTED["MATH"].split())
def test_functions_of_math(name):
    fn, count = getattr(math, name), 2 if name in ("atan2", "hypot") else 1

    def each(x):
        return torch.tensor([float(fn(*[value] * count)) for value in x.tolist()])

    x = torch.rand(8) + 0.1
    torch.testing.assert_close(strict(each)(x), each(x))


@pytest.mark.parametrize("shape", [(2, 4, 10, 12), (3, 9, 9)])
@pytest.mark.parametrize("step", [1, 2])
def test_a_cost_volume(shape, step, served):
    def costs(a, b):
        h, w = a.shape[-2:]
        out = a.new_zeros(3, 3, *a.shape[:-3], h, w)
        for i, dy in enumerate(range(step, -step - 1, -step)):
            for j, dx in enumerate(range(-step, step + 1, step)):
                y0, y1, x0, x1 = max(0, -dy), min(h, h - dy), max(0, -dx), min(w, w - dx)
                there = b[..., y0 + dy : y1 + dy, x0 + dx : x1 + dx]
                out[i, j, ..., y0:y1, x0:x1] = (a[..., y0:y1, x0:x1] * there).mean(-3)
        return out

    assert_like_loop(costs, *checks.doubles(shape, shape))
    assert "correlate" in str(served[0].program)


def test_a_result_that_a_rule_lacks_is_refused():
    def places(x):
        return torch.stack(
            [torch.nn.functional.max_pool2d(y, 2, return_indices=True)[1] for y in x]
        )

    with pytest.raises(lg.CompileError, match="no rule for a second result"):
        strict(places)(torch.rand(8, 1, 4, 4))


def test_a_maximum_over_windows_of_a_volume():
    def pooled(xs):
        return torch.stack([torch.nn.functional.max_pool3d(x, 2, padding=1) for x in xs])

    assert_like_loop(pooled, checks.randn(6, 2, 4, 5, 3))
