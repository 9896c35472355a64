"""A JAX function and its inputs' shapes come in. A `Kernel` goes out, to be run or derived."""
