import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import checks
import loopgrad as lg

pytestmark = pytest.mark.usefixtures("jax_on_the_cpu")  # Parameters start where JAX has them.


def batched(model, x):
    return jax.vmap(model)(x)


def mlp():
    return eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))


def normed(model, x, training):
    x = model.norm(model.linear(x), use_running_average=not training)
    return model.dropout(x, deterministic=not training)


def test_values_gradients_and_names_are_the_models():
    model, x = mlp(), torch.randn(5, 3)
    module = lg.nn.JaxModule(batched, model)
    assert [*module.state_dict()] == [f"layers.{i}.{n}" for i in "01" for n in ("weight", "bias")]
    module(x).square().sum().backward()
    want = eqx.filter_grad(lambda m: jnp.square(batched(m, x.numpy())).sum())(model)
    for parameter, gradient in zip(module.parameters(), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(parameter.grad, gradient, rtol=1e-4, atol=1e-5)


def test_no_memory_is_shared_with_jax():
    model = {"w": jnp.ones(64)}
    module = lg.nn.JaxModule(lambda model, x: model["w"] * x, model)
    before = module.to_jax()
    module.w.data.zero_()
    assert model["w"].all() and before["w"].all() and not module.to_jax()["w"].any()


def test_statistics_and_random_streams_advance_as_in_flax_and_are_not_trained():
    nnx = checks.import_or_skip("flax.nnx")

    class Normed(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

    model, module = Normed(), lg.nn.JaxModule(normed, Normed())
    optimiser = torch.optim.AdamW(module.parameters(), 0.0)
    for training in (True, True, False):
        x = torch.randn(6, 3)
        y = module.train(training)(x)
        y.sum().backward()
        optimiser.step()
        np.testing.assert_allclose(y.detach(), normed(model, x.numpy(), training), atol=1e-5)
    frozen = [name for name, p in module.named_parameters() if not p.requires_grad]
    assert [name.split(".")[1] for name in frozen] == ["mean", "var"]
    x = jnp.ones((2, 3)).at[0].set(3)
    np.testing.assert_allclose(normed(module.to_jax(), x, True), normed(model, x, True), atol=1e-4)


def test_copies_checkpoints_dtypes_and_torch_compile():
    module, x = lg.nn.JaxModule(batched, mlp()), torch.randn(5, 3)
    other = copy.deepcopy(module)
    other.layers.get_submodule("0").bias.data += 1
    assert not torch.allclose(other(x), module(x))
    other.load_state_dict(module.state_dict())
    torch.compiler.reset()
    fast = torch.compile(module, fullgraph=True, backend="aot_eager")
    for twin in (other, fast, torch.export.export(module, (x,)).module()):
        torch.testing.assert_close(twin(x), module(x))
    assert other.double()(x.double()).dtype == torch.float64
    linear = lg.nn.JaxModule(batched, eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    torch.testing.assert_close(pickle.loads(pickle.dumps(linear))(x), linear(x))


def test_names_that_torch_would_refuse():
    model = {"type": np.ones(1), "a.b": jnp.ones(1), "a_b": jnp.ones(1), "steps": jnp.arange(2)}
    module = lg.nn.JaxModule(lambda model: model["type"], model)
    assert sorted(module.state_dict()) == ["a_b", "a_b_", "steps", "type_"]
    assert module.to_jax().keys() == model.keys()
    assert [*lg.nn.JaxModule(jnp.multiply, jnp.ones(2)).state_dict()] == ["weight"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="`apply` is a dict"):
        lg.nn.JaxModule({"w": jnp.ones(1)}, batched)
    with pytest.raises(ValueError, match="finds no array"):
        lg.nn.JaxModule(batched, object())
    with pytest.raises(ValueError, match="added, removed or resized"):
        lg.nn.JaxModule(lambda model: model.update(b=model["a"]), {"a": jnp.ones(1)})()
