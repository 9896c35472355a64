"""Kernels and their derivations, as far as their signatures."""

import jax
import pytest
import torch

from loopgrad.interop.kernels.call import Call, specialise
from loopgrad.interop.kernels.derivations import Jvp, Vjp, Vmap
from loopgrad.interop.settings import target_for
from loopgrad.interop.specs import Spec

pytestmark = pytest.mark.usefixtures("no_xla")


def kernel_of(fn, *shapes):
    tree = jax.tree.structure(((0,) * len(shapes), {}))
    inputs = tuple(Spec(shape, torch.float32) for shape in shapes)
    call = Call(fn, tree, (None,) * len(shapes), False)
    return specialise(call, inputs, target_for(torch.device("cpu")))[0]


@pytest.mark.parametrize(
    ("derivation", "batch", "inputs", "outputs"),
    [
        (Vjp((False, True), (True,)), None, [(2, 3), (3,), (2,)], [(3,)]),
        (Jvp((True, False)), None, [(2, 3), (3,), (2, 3)], [(2,)]),
        (Vmap((None, 1)), 5, [(2, 3), (3, 5)], [(5, 2)]),
    ],
)
def test_a_derived_kernels_shapes(derivation, batch, inputs, outputs):
    derived = kernel_of(lambda a, x: a @ x, (2, 3), (3,)).derive(derivation, batch)
    assert [spec.shape for spec in derived.inputs] == inputs
    assert [spec.shape for spec in derived.outputs] == outputs


def test_the_backward_of_a_linear_function_reads_only_the_cotangent():
    backward = kernel_of(lambda x: 2 * x[::-1], (3,)).derive(Vjp((True,), (True,)))
    assert list(backward.reads) == [False, True]
