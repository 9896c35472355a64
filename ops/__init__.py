"""Index-remap and tiling ops in plain JAX. JAX arrays come in, and JAX arrays go out."""
