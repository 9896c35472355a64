import gc
import time
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

import loopgrad as lg
from checks import STAND_IN, assert_same, doubles, randn
from op_cases import OPS

wave = lg.from_jax(lambda x, w: jnp.sin(x) * w)


def torch_wave(x, w):
    return x.sin() * w


def saved_by(fn, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fn(*args)
    return [tuple(t.shape) for t in saved]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_op_to_second_order_in_both_modes(name):
    op, shapes, *_ = OPS[name]
    args = doubles(*shapes)
    assert torch.autograd.gradcheck(op, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(op, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_op_under_per_sample_gradients(name):
    op, shapes, *_ = OPS[name]
    stacks = [x.detach() for x in doubles(*((3, *shape) for shape in shapes))]
    gradient = grad(lambda args: op(*args).square().sum())
    got = vmap(gradient)(stacks)
    torch.testing.assert_close([g[1] for g in got], gradient([x[1] for x in stacks]))


@pytest.mark.slow
def test_complex_gradients():
    op = lg.from_jax(lambda z, r: (jnp.exp(z) * r * z.conj(), jnp.abs(z) * r))
    args = randn(3, dtype=torch.complex128), *doubles((3,))
    assert torch.autograd.gradcheck(op, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, args, check_fwd_over_rev=True)


def test_fourth_derivative():
    (x,) = doubles(())
    y = lg.from_jax(lambda x: x**5)(x)
    for _ in range(4):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    torch.testing.assert_close(y, 120 * x)


TRANSFORMS = {
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "forward over forward": lambda f: jacfwd(jacfwd(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
    "third order": lambda f: jacfwd(jacrev(jacfwd(f))),
    "vmap over the last axis": lambda f: vmap(grad(f), in_dims=1),
    "grad of vmap": lambda f: grad(lambda x: vmap(vmap(f))(x).sum()),
    "vectorized jacobian": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)
    ),
    "vectorized hessian": lambda f: (
        lambda x: torch.autograd.functional.hessian(f, x, vectorize=True)
    ),
    "vectorized forward jacobian": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True, strategy="forward-mode")
    ),
    "vjp used after its transform": lambda f: lambda x: torch.func.vjp(f, x)[1](x.sum()),
    "linearize": lambda f: lambda x: torch.func.linearize(f, x)[1](x),
}


@pytest.mark.filterwarnings("ignore:Attempted to insert")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    x = doubles((2, 3))[0].detach()
    got, want = (
        TRANSFORMS[name](lambda x, op=op: op(x, x.cos()).square().sum())(x)
        for op in (wave, torch_wave)
    )
    torch.testing.assert_close(got, want)


def test_forward_mode_under_no_grad_with_an_integer_output():
    x, tangent = randn(3).detach(), randn(3).detach()
    with torch.no_grad(), forward_ad.dual_level():
        top, y = lg.from_jax(lambda x: (x.argmax(), x * x))(forward_ad.make_dual(x, tangent))
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, 2 * x * tangent)
    assert top == x.argmax()


def test_the_graph_is_freed_unless_retained():
    x = randn(3)
    y = wave(x, x).sum()
    y.backward(retain_graph=True)
    once = x.grad.clone()
    y.backward()
    torch.testing.assert_close(x.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_an_unused_output_is_not_differentiated():
    def grow(x):
        return jax.lax.while_loop(lambda c: c.sum() < 9, lambda c: 2 * c + 1, x)

    x = torch.zeros(3, requires_grad=True)
    doubled, _, grown = lg.from_jax(lambda x: (2 * x, jnp.sqrt(x), grow(x)))(x)
    doubled.sum().backward(retain_graph=True)
    assert x.grad.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="while_loop"):
        grown.sum().backward()


def test_an_input_that_only_a_custom_backward_reads():
    @jax.custom_vjp
    def reverse(x, by):
        return x

    reverse.defvjp(lambda x, by: (x, by), lambda by, g: (-by * g, None))
    x, by = randn(3), randn().detach()
    lg.from_jax(reverse)(x, by).sum().backward()
    torch.testing.assert_close(x.grad, -by.expand(3))


def test_backward_belongs_to_the_values_that_forward_used():
    factor = [2.0]
    x = randn(3)
    y = lg.from_jax(lambda x: factor[0] * x)(x)
    factor[0] = 5.0
    assert (torch.autograd.grad(y.sum(), x)[0] == 2).all()


def test_only_what_backward_reads_is_saved():
    matmul, x, w = lg.from_jax(jnp.matmul), randn(8, 4), randn(4, 3)
    assert saved_by(matmul, x, w) == [(8, 4), (4, 3)]
    assert saved_by(matmul, x, w.detach()) == [(4, 3)]
    for name in ("depth_to_space", "space_to_depth", "expand_patches"):
        op, (shape,), *_ = OPS[name]
        assert saved_by(op, randn(*shape)) == []


def test_an_unread_input_is_released():
    hidden = randn(64) * 1
    storage = weakref.ref(hidden.untyped_storage())
    y = lg.from_jax(jnp.negative)(hidden)
    del hidden
    deadline = time.monotonic() + 5  # XLA may let go of it on another thread.
    while storage() is not None and time.monotonic() < deadline:
        gc.collect()
    assert storage() is None
    assert y.grad_fn is not None


@pytest.mark.parametrize("leaf", [True, False])
def test_only_the_gradients_asked_for_are_computed(leaf):
    computed = []

    @jax.custom_vjp
    def noted(w):
        return w

    def note(g):
        computed.append(1)
        return g

    noted.defvjp(lambda w: (w, None), lambda _, g: (jax.pure_callback(note, jax.typeof(g), g),))
    x, w = (t if leaf else t * 1 for t in (randn(3), randn(3)))
    y = lg.from_jax(lambda x, w: x * noted(w))(x, w).sum()
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], w)
    y.backward(inputs=[x], retain_graph=True)
    assert not computed
    torch.testing.assert_close(torch.autograd.grad(y, w)[0], x)
    assert computed


def test_changing_a_saved_input_is_detected():
    x = randn(4) * 1
    y = wave(x, randn(4))
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant):
    x, w = randn(5), randn(5)
    checkpoint(
        lambda *args: wave(wave(*args), args[1]), x, w, use_reentrant=reentrant
    ).sum().backward()
    want = torch.autograd.grad(torch_wave(torch_wave(x, w), w).sum(), (x, w))
    torch.testing.assert_close((x.grad, w.grad), want)


@pytest.mark.skipif(bool(STAND_IN), reason="the stand-in has no sparse tensors")
def test_a_sparse_cotangent():
    def lookup(op):
        return lambda x, w: torch.nn.functional.embedding(
            x.new_ones(2).long(), op(x, w), sparse=True
        )

    assert_same(lookup(wave), lambda x, w: torch_wave(x, w)[[1, 1]], randn(3, 2), randn(2))
