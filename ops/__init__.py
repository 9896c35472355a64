"""Index-remap and tiling kernels as plain JAX functions. The public names are in `loopgrad`."""
