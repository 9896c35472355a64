"""Torch's side of a call. A JAX function and tensors come in, and tensors with gradients go out."""

from loopgrad.interop.bridge.op import from_jax as from_jax  # Released pickles name it here.
