"""What a program's stages and tables become in JAX."""

import jax
import numpy as np
import pytest
import torch

from loopgrad.compiler.elements.lower.emit import Family
from loopgrad.compiler.elements.lower.tables import plan_read
from loopgrad.compiler.elements.schedule.stages import Sizes
from passes import emitted_of

pytestmark = pytest.mark.usefixtures("no_xla")


def jaxpr_of(emitted, *args):
    arrays = [jax.ShapeDtypeStruct(x.shape, np.float32) for x in args]
    return str(jax.make_jaxpr(emitted.executable.function)(*arrays))


@pytest.mark.parametrize(
    ("table", "offset", "axes"),
    [
        ([3, 5, 7], 3, ((3, 2),)),
        ([2, 1, 0], 2, ((3, -1),)),
        ([0, 2, 4, 1, 3, 5], 0, ((2, 1), (3, 2))),
        ([4, 4, 4], 4, ((3, 0),)),
    ],
)
def test_an_affine_table_is_sizes_and_strides(table, offset, axes):
    read = plan_read(np.array(table, np.int32))
    assert (read.offset, read.axes, read.gather) == (offset, axes, None)


def test_only_the_axis_that_is_not_affine_is_gathered():
    read = plan_read(np.array([[2, 0, 3], [12, 10, 13]], np.int32))
    assert (read.axes, read.gather.index.tolist()) == (((2, 10), (4, 1)), [2, 0, 3])


@pytest.mark.parametrize(("order", "gathers"), [([4, 2, 0], False), ([4, 0, 1], True)])
def test_a_gather_is_emitted_only_where_it_is_needed(order, gathers):
    x = torch.ones(5)
    assert ("form=Gather" in jaxpr_of(emitted_of(lambda x: x[order], x), x)) == gathers


def inlined_scans(traced):
    return [
        y
        for x in traced.eqns
        if x.primitive.name == "loopgrad_scans"
        for y in x.params["jaxpr"].eqns
    ]


def test_a_scan_carries_only_the_steps_that_are_read_again():
    def lagged(x):
        y = x.clone()
        for t in range(3, 40):
            y[t] = y[t - 1] * y[t - 3]
        return y

    x = torch.ones(40)
    traced = jax.make_jaxpr(emitted_of(lagged, x).executable.function)(x.numpy())
    (scan,) = (equation for equation in inlined_scans(traced) if equation.primitive.name == "scan")
    assert [value.aval.shape for value in scan.outvars] == [(3, 1), (37, 1)]


def test_a_sliding_sum_of_products_is_local_conv():
    def filtered(x, kernels):
        out = torch.zeros(8)
        for i in range(8):
            for k in range(3):
                out[i] += x[i + k] * kernels[i, k]
        return out

    notes = [note for _, note in emitted_of(filtered, torch.ones(10), torch.ones(8, 3)).notes]
    assert notes[0] == "local_conv, because its products slide a 1x3 window"


def test_padded_plans_for_other_indices_share_one_program():
    family, x = Family(Sizes(padded=True)), torch.ones(5)
    first, second = (
        emitted_of(lambda x, order: x[order].exp(), x, order, family=family)
        for order in ([4, 0, 1], [2, 2, 3])
    )
    assert first.executable is second.executable
    assert first.extras[0].tolist() != second.extras[0].tolist()
