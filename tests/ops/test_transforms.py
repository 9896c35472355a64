"""Every op under JAX's transformations."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from checks import randn, run_python
from op_cases import OPS

every_op = pytest.mark.parametrize("name", OPS)


def case(name):
    op, shapes, *_ = OPS[name]
    tensors = [randn(*shape) for shape in shapes]
    return op, tensors, [jnp.asarray(t.detach().cpu().numpy()) for t in tensors]


def squared(op):
    return lambda args: jnp.square(op(*args)).sum()


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), got, want)


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.slow
@every_op
def test_gradients_agree_with_torch(name):
    op, tensors, arrays = case(name)
    want = [g.cpu().numpy() for g in torch.autograd.grad(op(*tensors).square().sum(), tensors)]
    assert_close(jax.grad(squared(op))(arrays), want)
    assert_close(jax.jit(jax.jacfwd(squared(op)))(arrays), want)


@pytest.mark.slow
@every_op
def test_vmap_over_any_one_argument_and_its_gradient(name):
    op, _, arrays = case(name)
    for i, x in enumerate(arrays):
        axes = [x.ndim if j == i else None for j in range(len(arrays))]
        args = [*arrays[:i], jnp.stack([x, 2 * x + 1], -1), *arrays[i + 1 :]]

        def one_by_one(*args, i=i):
            return jnp.stack([op(*args[:i], args[i][..., n], *args[i + 1 :]) for n in range(2)])

        got, want = (
            jax.jit(jax.value_and_grad(squared(f)))(args) for f in (jax.vmap(op, axes), one_by_one)
        )
        assert_close(got, want)


@pytest.mark.slow
@every_op
def test_works_with_jit_disabled(name):
    op, _, arrays = case(name)
    with jax.disable_jit():
        got = op(*arrays)
    assert_close(got, op(*arrays))


@every_op
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_both_directions_export_for_cuda_and_stay_on_the_card(name, dtype):
    op, shapes, *_ = OPS[name]
    step = jax.jit(jax.value_and_grad(squared(op)))
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    module = jax.export.export(step, platforms=["cuda"])(args).mlir_module()
    assert "stablehlo.multiply" in module
    assert not re.search(r"stablehlo\.(custom_call|send|recv|infeed|outfeed)", module)
    assert ("stablehlo.scatter" in module) == OPS[name].scatters


@pytest.mark.slow
@every_op
def test_exports_with_a_symbolic_batch(name):
    op, _, arrays = case(name)
    (batch,) = jax.export.symbolic_shape("batch")
    batched = OPS[name].batched
    abstract = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]) if i < batched else x.shape, x.dtype)
        for i, x in enumerate(arrays)
    ]
    assert_close(jax.export.export(jax.jit(op))(*abstract).call(*arrays), op(*arrays))


@pytest.mark.slow
def test_a_sharded_batch_stays_where_it_is():
    script = Path(__file__).with_name("sharded.py")
    printed = run_python(script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert printed.split() == list(OPS)
