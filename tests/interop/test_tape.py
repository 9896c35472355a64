import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
from checks import assert_same, randn
from loopgrad.interop import tape


@pytest.fixture
def critic():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "tanh")])


def in_torch(critic, x):
    kernel, bias = (torch.tensor(w, device=x.device) for w in critic.get_weights())
    return torch.tanh(x @ kernel + bias)


@given(
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from(
        [
            lambda x: x,
            lambda x: x.transpose(0, -1),
            lambda x: x.flatten()[1:],
            lambda x: x.flatten()[::2],
            lambda x: x.expand(2, *x.shape),
        ]
    ),
)
def test_any_shape_dtype_and_layout(shape, dtype, view):
    op, x = lg.from_tensorflow(tf.sin), randn(*shape, dtype=dtype)
    tol = 3e-2 if dtype.itemsize == 2 else None
    assert_same(lambda x: op(view(x)), lambda x: view(x).sin(), x, tol=tol)


def test_weights_are_those_of_each_forward_pass(critic):
    op, x = lg.from_tensorflow(critic), randn(4, 6)
    got, want = op(x), in_torch(critic, x)
    for weight in critic.weights:
        weight.assign_add(tf.ones_like(weight))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    assert_same(op, lambda x: in_torch(critic, x), x)


def test_backward_sees_the_dropout_mask_of_forward():
    x = randn(200)
    y = lg.from_tensorflow(keras.layers.Dropout(0.5))(x, training=True)
    y.sum().backward()
    assert 50 < (y == 0).sum() < 150
    assert torch.equal(x.grad, 2.0 * (y != 0))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_containers_indices_and_sparse_gradients(wrap):
    def model(parts, index):
        picked = tf.gather(parts["table"], index)
        return {"picked": picked * parts["gain"], "best": tf.argmax(picked), "gain": parts["gain"]}

    op, table, gain = lg.from_tensorflow(wrap(model)), randn(4, 6), randn()
    index = torch.tensor([0, 2, 2], device=table.device)
    assert_same(
        lambda table, gain: op({"table": table, "gain": gain}, index)["picked"],
        lambda table, gain: table[index] * gain,
        *(table, gain),
    )
    result = op({"table": table, "gain": gain}, index)
    assert not result["best"].requires_grad
    assert torch.autograd.grad(result["gain"], (table, gain))[0].count_nonzero() == 0


def test_every_cotangent_is_kept_until_a_gradient_has_been_read(monkeypatch):
    """On a GPU, that read is the first wait for TensorFlow's kernels."""
    x, copies, kept = randn(3), [], []
    outputs = lg.from_tensorflow(lambda x: (2 * x, 3 * x))(x)
    to_tensorflow, to_torch = tape._to_tensorflow, tape._to_torch

    def copy_in(tensor):
        copies.append(weakref.ref(copy := to_tensorflow(tensor)))
        return copy

    def read(*args):
        kept.extend(copy() is not None for copy in copies)
        return to_torch(*args)

    monkeypatch.setattr(tape, "_to_tensorflow", copy_in)
    monkeypatch.setattr(tape, "_to_torch", read)
    sum(outputs).sum().backward()
    assert kept == [True, True] and x.grad.tolist() == [5, 5, 5]


def test_no_memory_is_shared():
    variable, x = tf.Variable([1.0, 2.0]), randn(2)
    hidden = x.clone()
    square, same, weight = lg.from_tensorflow(lambda x: (x * x, x, variable))(hidden)
    for tensor in (hidden, same, weight):
        tensor.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(square.sum(), x)[0], 2 * x)
    assert variable.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    "cut",
    [
        lambda critic, x: critic.predict(x, verbose=0),
        lambda critic, x: tf.constant(critic.predict(x, verbose=0)),
        lambda critic, x: critic(x.numpy()),
        lambda critic, x: critic(tf.stop_gradient(x)),
        lambda critic, x: (critic(x), tf.constant(x.numpy())),
    ],
)
def test_a_cut_gradient_is_an_error(critic, cut):
    with pytest.raises(ValueError, match="no gradient"):
        result = lg.from_tensorflow(lambda x: cut(critic, x))(randn(4, 6))
        sum(y.sum() for y in tf.nest.flatten(result)).backward()


def test_an_argument_that_is_cut_is_named():
    op = lg.from_tensorflow(lambda x, style: x * style.numpy())
    with pytest.raises(ValueError, match="no gradient for `style`"):
        op(randn(3), randn(3)).sum().backward()
    assert_same(op, torch.mul, randn(3), randn(3).detach())


def test_transforms_and_a_second_derivative():
    op, x = lg.from_tensorflow(tf.sin), randn(3, 2)
    torch.testing.assert_close(torch.vmap(torch.func.grad(lambda row: op(row).sum()))(x), x.cos())
    assert_same(torch.compile(lambda x: 2 * op(x), backend="aot_eager"), lambda x: 2 * x.sin(), x)
    (gradient,) = torch.autograd.grad(op(x).sum() + (x**3).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()


def test_a_loss_that_is_kept_holds_no_tape():
    seen = []

    def model(x):
        seen.append(weakref.ref(x))
        return tf.sin(x)

    loss = lg.from_tensorflow(model)(randn(3)).sum()
    loss.backward()
    gc.collect()
    assert seen[0]() is None


def test_numpy_arguments_pass_through(critic):
    assert_same(
        lambda x: lg.from_tensorflow(tf.add)(x, np.float32([1, 1])), lambda x: x + 1, randn(2)
    )
