"""The nests that a scan becomes. Nothing here is compiled."""

import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from loopgrad.ops.fused import nests
from loopgrad.ops.fused.nests import Declined
from loopgrad.ops.fused.scan import fuse

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("no_xla")]


def kernel_of(step, *shapes, platform="cpu", length=100):
    """`step(h, x, *constants)` gives the next `h`, and the shapes are those of its arguments."""
    found = []

    def plan(first, rows, *constants):
        def run():
            return lax.scan(lambda h, x: (step(h, x, *constants), None), first, rows)

        found.append(fuse(run, platform).kernel)

    shapes = shapes[0], (length, *shapes[1]), *shapes[2:]
    jax.eval_shape(plan, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    return found[0]


def steps_of(step, *shapes):
    (scan,) = (x for x in kernel_of(step, *shapes).program.body if isinstance(x, nests.Repeat))
    return nests.as_text(scan.body)


def text(lines):
    return textwrap.dedent(lines).strip()


def test_elementwise_steps_are_one_nest_that_updates_its_carry_in_place():
    assert steps_of(lambda h, x: (y := h * x) + jnp.exp(y), (3, 4), (3, 4)) == text("""
        I0 < 3, I1 < 4:
          v0[I0, I1] = add(mul(v0[I0, I1], x1[t1, I0, I1]), exp(mul(v0[I0, I1], x1[t1, I0, I1])))
    """)


def test_a_reduction_ends_a_nest_and_its_axis_is_no_lane():
    assert steps_of(lambda h, x: x / h.sum(1)[:, None], (3, 4), (3, 4)) == text("""
        I0 < 3, i1 < 4 inner:
          v2[I0] add= v0[I0, i1]
        I0 < 3, i1 < 4:
          v0[I0, i1] = div(x1[t1, I0, i1], v2[I0])
    """)


LANES = {
    "elementwise": (lambda h, x: h * x, (4, 6, 5)),
    "a sum": (lambda h, x: h - h.sum(1, keepdims=True), (4, 5)),
    "a flip": (lambda h, x: h[::-1] + x, (6, 5)),
    "a running sum": (lambda h, x: lax.cumsum(h, 2), (4, 6)),
    "a flip of what is given": (lambda h, x: h + x[::-1, ::-1], (4, 6, 5)),
    "a flattened batch": (lambda h, x: (h.reshape(24, 5) @ x[0, :5]).reshape(h.shape), (4, 6)),
    "a row of each": (lambda h, x: h.at[:, x[0, 0, 0].astype(int)].add(1), (4, 5)),
    "all mixed": (lambda h, x: h / h.max(), ()),
}


@pytest.mark.parametrize("name", LANES)
def test_the_lanes_are_the_axes_that_never_mix(name):
    step, lanes = LANES[name]
    assert kernel_of(step, (4, 6, 5), (4, 6, 5)).program.lanes == lanes


def test_a_transposed_square_has_no_lanes():
    assert kernel_of(lambda h, x: h.T + x, (4, 4), (4, 4)).program.lanes == ()


TABLES = {
    "a cell": lambda h, i: h.at[i, i + 1].set(h[i - 1, i] + h[i, i]),
    "a read of the old value": lambda h, i: h.at[i].set(0).at[i + 1].add(h[i]),
    "a flat index": lambda h, i: h.ravel().at[7 * i].add(h.ravel()[i]).reshape(h.shape),
    "an inner scan": lambda h, i: lax.fori_loop(0, 9, lambda j, h: h.at[i, j].add(h[j, i]), h),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_step_never_walks_a_whole_table(name):
    program = kernel_of(lambda h, x: TABLES[name](h, x.astype(int)), (100, 100), ()).program
    sizes = [
        nests.size_of(nest.axes) for nest, times in nests.nests_in(program.body, 2) if times > 1
    ]
    assert max(sizes) <= 100


def test_a_kernel_is_the_same_for_any_number_of_steps():
    for platform in ("cpu", "cuda"):
        kernels = [kernel_of(jnp.add, (64,), (64,), platform=platform, length=n) for n in (50, 77)]
        assert len({str(kernel.module()[0]) for kernel in kernels}) == 1


DECLINED = {
    "it multiplies by a large matrix": (lambda h, x, w: h @ w, (8, 1024), (), (1024, 1024)),
    "it takes `fft`": (lambda h, x: jnp.fft.fft(h).real, (8,), ()),
    "it has `while`": (lambda h, x: lax.while_loop(lambda h: h < x, jnp.exp, h), (), ()),
    "it computes in float8": (lambda h, x: h.astype("float8_e5m2").astype(h.dtype), (), ()),
    "it computes on an array with no elements": (
        lambda h, x: h + jnp.linalg.cholesky(h[:0, :0]).sum(),
        (2, 2),
        (),
    ),
    "it sorts 99 values": (lambda h, x: jnp.sort(h), (99,), ()),
}


@pytest.mark.parametrize("cause", DECLINED)
def test_what_is_left_to_xla(cause):
    with pytest.raises(Declined, match=cause):
        kernel_of(*DECLINED[cause])


def test_a_gpu_gives_a_small_lane_a_thread_and_a_large_one_a_block():
    small = kernel_of(lambda h, x: jnp.tanh(h) + x, (64, 1000), (64, 1000), platform="cuda")
    assert (small.block, small.blocks * small.threads) == (0, 64000)
    large = kernel_of(lambda h, x, w: h @ w, (16, 128), (), (128, 128), platform="cuda")
    assert large.blocks == 16 and large.threads >= 128
    with pytest.raises(Declined, match="fill the GPU"):
        kernel_of(lambda h, x, w: h @ w, (16, 4096), (), (4096, 4096), platform="cuda")


def test_a_block_shares_a_long_sum_among_its_threads():
    kernel = kernel_of(lambda h, x: x / h.sum(1)[:, None], (3, 512), (3, 512), platform="cuda")
    (scan,) = (x for x in kernel.body if isinstance(x, nests.Repeat))
    assert nests.as_text(scan.body[:2]) == text("""
        I0 < 3, i1 < 16 inner, i2 < 32:
          part0[I0, i2] add= v0[I0, 32*i1+i2]
        I0 < 3, i2 < 32 inner:
          v2[I0] add= part0[I0, i2]
    """)
