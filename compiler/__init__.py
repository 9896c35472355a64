"""A user's loop as a JAX function. The public names are in `loopgrad`."""
