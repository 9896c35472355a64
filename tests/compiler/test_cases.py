"""Whole programs: the benchmark's loops, and the layers that have a matching op."""

import math

import jax
import pytest
import torch
import torch.nn.functional as F

import checks
import loopgrad as lg
from checks import assert_like_loop, assert_same, randn, strict
from loopgrad.bench.loops import CASES, layers

pytestmark = [
    pytest.mark.filterwarnings("ignore:the matrix subclass"),
    pytest.mark.usefixtures("vectorised_only"),
]


def draw(name, scale=1, dtype=torch.float64):
    def placed(x):
        if not torch.is_tensor(x):
            return x
        return (
            x.to(checks.DEVICE, dtype).requires_grad_()
            if x.is_floating_point()
            else x.to(checks.DEVICE)
        )

    return [placed(x) for x in CASES[name].inputs(scale)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_same_as_the_loop_on_first_and_on_new_data(name):
    op = strict(CASES[name].loop)
    for _ in range(2):
        assert_like_loop(CASES[name].loop, *draw(name), op=op)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flow_correlation", "stereo_cost_volume"])
def test_large_slices_of_many_shapes(name):
    assert_like_loop(CASES[name].loop, *draw(name, 3, torch.float32))


@pytest.mark.parametrize(
    "name",
    [
        "forward_splat",
        "glimpses",
        "superpixel_mean",
        "roi_max_pool",
        "zbuffer_render",
        "voxel_mean",
    ],
)
def test_new_indices_rarely_compile_again(name, served):
    op = strict(CASES[name].loop)
    for _ in range(6):
        op(*draw(name, 2))
    assert len(served) == 6 and len({*served}) <= 2


@pytest.mark.parametrize("name", ["hough_vote", "soft_spheres", "ray_march", "envelope"])
def test_a_branch_on_floats_needs_no_new_plan(name, served):
    op = strict(CASES[name].loop)
    for _ in range(2):
        op(*draw(name))
    assert served[0] is served[-1] and len(served) >= 2


@pytest.mark.parametrize("name", ["reorg", "table_patches", "iir_filter", "soft_dtw", "demosaic"])
def test_the_program_does_not_grow_with_the_trip_count(name):
    small, large = (lg.explain(CASES[name].loop, *draw(name, n)).stablehlo for n in (2, 4))
    assert large.count("\n") < 1.3 * small.count("\n")


@pytest.mark.parametrize("name", ["per_pixel_filter", "soft_dtw", "forward_splat", "ray_march"])
def test_forward_and_backward_lower_for_cuda_without_a_host_call(name):
    args = draw(name, dtype=torch.float32)
    function = lg.explain(CASES[name].loop, *args).function
    arrays = [x.detach().cpu().numpy() for x in args if torch.is_tensor(x)]
    step = jax.jit(jax.value_and_grad(lambda *xs: function(*xs)[0].sum()))
    assert "custom_call" not in jax.export.export(step, platforms=["cuda"])(*arrays).mlir_module()


def test_expansion_through_numpy_keeps_its_gradient():
    taps = lg.TapTable.sphere(12, 16)
    op = strict(layers.expand_through_numpy, through_numpy=True)
    rings = layers.rings_of(taps)
    assert lg.TapTable.from_ring(rings) == taps
    assert_same(lambda x: op(x, rings), lambda x: lg.expand_patches(x, taps), randn(3, 4, 12, 16))


def test_a_cut_gradient_is_reported_once_with_its_line_and_the_cure():
    op, rings = strict(layers.expand_through_numpy), layers.rings_of(lg.TapTable.sphere(4, 4))
    with pytest.warns(UserWarning, match=r"(?s)layers\.py.*\.numpy\(\).*through_numpy") as caught:
        assert not any(op(randn(n, 1, 4, 4), rings).requires_grad for n in (1, 2))
    assert [warning.category for warning in caught].count(UserWarning) == 1


def test_a_tensor_held_by_self_gets_its_gradient_and_is_not_frozen():
    layer = layers.Propagation()
    forward = strict(layer.forward)

    def run(x, kernels):
        layer.features = F.pad(x, (1, 1, 1, 1))
        return forward(kernels, *x.shape)

    for _ in range(2):
        assert_same(run, lg.local_conv, randn(2, 5, 6, 7), randn(2, 42, 3, 3))


def test_a_buffer_on_self_trains_for_several_steps():
    layer = layers.Tiles(torch.zeros(2, 2, 12, 16, device=checks.DEVICE), 4)
    forward = strict(layer.forward)
    for _ in range(3):
        x = randn(2, 32, 3, 4)
        assert_same(lambda x: forward(x.tanh()), lambda x: F.pixel_shuffle(x.tanh(), 4), x)
        assert torch.equal(layer.canvas, F.pixel_shuffle(x.tanh(), 4))
    assert "gather" not in lg.explain(forward, x).stablehlo


@pytest.mark.slow
def test_second_derivatives_and_forward_mode():
    op = strict(CASES["iir_filter"].loop)
    args = checks.doubles((2, 20), (2,), (1,))
    args[2] = (args[2] / math.e**2).detach().requires_grad_()
    assert torch.autograd.gradcheck(op, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, args, fast_mode=True)
