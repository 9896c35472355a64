"""The benchmark's native loops compute what the plain loops do."""

import pytest
import torch

from loopgrad.bench.loops import CASES, MODELS
from loopgrad.bench.native import NATIVE
from loopgrad.bench.stepper import Stepper

# Python runs them here, so the models' batches and widths are cut down.
SMALL = {
    "state_space": [(2, 5, 3), (2, 5, 3), (3, 4), (2, 5, 4), (2, 5, 4)],
    "fast_weights": [(2, 5, 3)] * 3 + [(2, 5, 1)],
    "spiking": [(6, 2, 5)],
    "normed_lstm": [(5, 2, 3), (12, 6), (12,)],
    "kalman": [(5, 3, 2), (4, 4), (2, 4)],
    "runge_kutta": [(3, 2), (2, 4), (4, 2), 5],
    "sinkhorn": [(4, 4), 3],
    "corner_pool": [(2, 3, 5, 4)],
}


def inputs(name):
    if name == "crf":
        return torch.randn(6, 3, 4), torch.randn(4, 4), torch.tensor([1, 6, 3])
    if name in SMALL:
        return [torch.randn(x) / 2 if isinstance(x, tuple) else x for x in SMALL[name]]
    return (CASES | MODELS)[name].inputs(1)


def assert_like_the_loop(name, is_compiled):
    native, plain = (
        Stepper(NATIVE[name].form(is_compiled), []),
        Stepper((CASES | MODELS)[name].loop, []),
    )
    for _ in range(2):  # The second call finds the first's values in its arrays.
        args = [
            x.requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x
            for x in inputs(name)
        ]
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            want = plain.run(args)
        torch.testing.assert_close(native.run(args), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", NATIVE)
def test_values_and_gradients(name):
    assert_like_the_loop(name, is_compiled=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["envelope", "spiking"])
def test_compiled_by_numba(name):
    assert_like_the_loop(name, is_compiled=True)


def test_every_model_has_one():
    assert MODELS.keys() <= NATIVE.keys() <= (CASES | MODELS).keys()
